"""The choice of back end, and what a contract may ask of it during one call."""

import functools
import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import cpu

Allocator = Callable[[Sequence[int], torch.dtype, torch.device], torch.Tensor]

# A CPU tensor reaches an accelerator's back end through its simulator.
_DEVICE_TYPES = {"cpu": ("cpu",), "ascend": ("npu", "cpu"), "cuda": ("cuda", "cpu")}


def choose_backend(tensor: torch.Tensor, needs_cores: bool) -> tuple[str, int]:
    """Return the back end for `tensor` and its vector cores or SMs. Dynamo traces this, and guards what it reads."""
    if tensor.is_cpu:
        simulated = config.thread_state.simulated
        if simulated is None:
            return "cpu", 0  # the thread count is read at launch: it shapes no result, so no graph should depend on it
        if simulated == "cuda":
            return simulated, config.get_num_ai_cores()
        return simulated, config.get_num_vector_cores() if needs_cores or tensor.numel() else 1
    if tensor.device.type == "npu":
        return "ascend", config.npu_vector_cores(tensor.device.index) if needs_cores or tensor.numel() else 1
    if tensor.is_cuda and torch.version.hip is None:
        return "cuda", config.gpu_cores(tensor.device.index)
    raise ValueError(f"tensors must be on the CPU, an Ascend NPU or an NVIDIA GPU, got device {tensor.device}")


class Call:
    """One call of an operator on real tensors."""

    __slots__ = ("backend", "cores", "device", "kernels")

    is_real = True

    def __init__(self, family: str, backend: str, cores: int, device: torch.device) -> None:
        self.backend, self.cores, self.device = backend, cores, device
        self.kernels = _launchers(family, backend, device)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Allocate a contiguous result."""
        if override.allocator is not None:
            return override.allocator(shape, dtype, self.device)
        if self.backend == "cpu":
            return cpu.empty(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def launch(self, launcher: str, *arguments: Any) -> None:
        """Run the function of this name in the family's package for this back end, such as `engram.cpu`."""
        function = getattr(self.kernels, launcher, None)
        if function is None:
            raise NotImplementedError(f"{self.kernels.__name__} has no kernel for {launcher}")
        function(self, *arguments)


class FakeCall(Call):
    """One call on fake tensors: the contract runs as usual, and launches nothing."""

    __slots__ = ()

    is_real = False

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def launch(self, launcher: str, *arguments: Any) -> None:
        pass


class _Override(threading.local):
    allocator: Allocator | None = None


override = _Override()


@contextmanager
def allocating_with(allocator: Allocator) -> Iterator[None]:
    """Take this thread's results from `allocator`, so that a checker can dirty them and fence them."""
    outer, override.allocator = override.allocator, allocator
    try:
        yield
    finally:
        override.allocator = outer


@functools.cache
def _launchers(family: str, backend: str, device: torch.device) -> ModuleType:
    if device.type not in _DEVICE_TYPES.get(backend, ()):
        raise ValueError(f"backend {backend!r} cannot run tensors on device {device}")
    return importlib.import_module(f"{family}.{backend}")
