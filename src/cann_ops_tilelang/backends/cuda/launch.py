"""Kernels as callables: on a GPU through TileLang's JIT, on the CPU in the simulator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import accelerator, locks
from cann_ops_tilelang.backends.cuda import lowering
from cann_ops_tilelang.backends.cuda.simulator.program import SHARED_BYTES, Program
from cann_ops_tilelang.backends.definition import Definition
from cann_ops_tilelang.backends.simulator import signature
from cann_ops_tilelang.backends.simulator.function import Function

LEAST_CAPABILITY = 8, 0
_ALIGNMENT = 16
_simulated_shared_bytes = ContextVar("simulated_shared_bytes", default=SHARED_BYTES)


class Kernel(accelerator.Kernel):
    """A kernel for a GPU. A tensor that is not `is_aligned` reaches it through a copy."""

    device_type = "cuda"

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self._lowered: lowering.Lowered | None = None

    @property
    def lowered(self) -> lowering.Lowered:
        """The source, which is the same for every architecture."""
        if self._lowered is None:
            key = self.definition.key()
            self._lowered = lowering.fetch(self.definition.function, key, self.definition.trace, lowering.PASS_CONFIGS)
        return self._lowered

    def compile(self, capability: tuple[int, int]) -> Callable[..., Any]:
        """Build the kernel with nvcc, or take it from TileLang's cache. That needs no GPU."""
        target = lowering.target(architecture(capability))
        options = {"execution_backend": "tvm_ffi", "pass_configs": dict(lowering.PASS_CONFIGS)}
        return self._jit(self.definition.trace(), target, **options)

    def _run(self, device: torch.device, arguments: Sequence[Any], indirect: Sequence[Tensor]) -> None:
        passed = [aligned(each) if isinstance(each, Tensor) else each for each in arguments]
        super()._run(device, passed, indirect)
        for position in self.lowered.written:
            copy_back(arguments[position], passed[position])

    def _new_program(self) -> Program:
        return Program(self.lowered)

    def _on_device(self, device: torch.device) -> Callable[..., Any]:
        if device in self._compiled:
            return self._compiled[device]
        capability = torch.cuda.get_device_capability(device)
        architecture(capability)
        self.lowered.require_shared_memory(shared_memory_limit(device))
        return self._compile_once(device, lambda: self.compile(capability))

    def _launch(self, device: torch.device, arguments: Sequence[Any]) -> None:
        if config.should_print_kernel_source():
            print(self.lowered.source)
        # TileLang makes the tensors' device current for the call, and takes its current stream from PyTorch.
        self._on_device(device)(*arguments)


kernel = Kernel.of


def architecture(capability: tuple[int, int]) -> str:
    """Return nvcc's name for a compute capability, if it is one that the kernels are for."""
    major, minor = capability
    if capability < LEAST_CAPABILITY:
        raise RuntimeError(f"the CUDA kernels need a GPU of compute capability 8.0 or later, got {major}.{minor}")
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def is_aligned(tensor: Tensor) -> bool:
    """Tell whether a kernel can take a tensor as it lies: contiguous, from a multiple of 16 bytes."""
    offset = tensor.storage_offset() * tensor.itemsize  # an empty tensor's address is 0, but views go by this
    return tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0 and offset % _ALIGNMENT == 0


def aligned(tensor: Tensor) -> Tensor:
    """Return a tensor outside autograd, or a copy of it if it is not `is_aligned`."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def copy_back(tensor: Tensor, written: Tensor) -> None:
    """Complete a write to `aligned(tensor)`."""
    if written is not tensor and written.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(written)


def shared_memory_limit(device: torch.device) -> int:
    """Return the most shared memory that a block can have."""
    if device.type != "cuda":
        return _simulated_shared_bytes.get()
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


@contextmanager
def sized_like(device: torch.device) -> Iterator[None]:
    """Let launchers choose in a simulation the kernels that they would choose on this GPU."""
    token = _simulated_shared_bytes.set(shared_memory_limit(device))
    try:
        yield
    finally:
        _simulated_shared_bytes.reset(token)


def simulate_kernel(prim_func: Any, out_idx: int | Sequence[int] | None = None) -> Callable[..., Any]:
    """Return a callable that runs a kernel written in `tilelang.language` on CPU tensors, in the simulator."""
    return simulated_function(prim_func, out_idx, simulated_target()).build()


simulated_target = lowering.target


def simulated_function(prim_func: Any, out_idx: int | Sequence[int] | None, target: Any) -> Function:
    """Lower a user's function for the architecture of `target`."""
    with locks.tilelang:
        lowered = lowering.lower_function(prim_func, signature.ORIGINS, str(target.attrs["arch"]))
    return Function(prim_func, out_idx, lowered, Program)
