"""The choice of back end, and what a contract may ask of it during one call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Concatenate, Generic, NoReturn, ParamSpec

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.allocation import override

_Arguments = ParamSpec("_Arguments")

BACKENDS = {"cpu": "the CPU", "ascend": "Ascend", "cuda": "CUDA"}
"""With their names in a message."""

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
    kind = ", an AMD GPU under ROCm, for which there are no kernels" if tensor.is_cuda else ""
    raise ValueError(f"tensors must be on the CPU, an Ascend NPU or an NVIDIA GPU, got device {tensor.device}{kind}")


class Call:
    """One call of an operator on real tensors."""

    __slots__ = ("backend", "cores", "device", "operator")

    is_real = True

    def __init__(self, operator: str, backend: str, cores: int, device: torch.device) -> None:
        if device.type not in _DEVICE_TYPES.get(backend, ()):
            raise ValueError(f"backend {backend!r} cannot run tensors on device {device}")
        self.operator, self.backend, self.cores, self.device = operator, backend, cores, device

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Allocate a contiguous result or scratch tensor."""
        if self.backend == "cpu":
            return cpu.empty(shape, dtype)
        if override.allocator is not None:
            return override.allocator(shape, dtype, self.device)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Allocate a contiguous tensor for kernels to add to. Unlike `zero_`, this lets the CPU replay the call."""
        tensor = self.empty(shape, dtype)
        if self.is_real and self.backend == "cpu":
            cpu.clear(tensor)
        else:
            tensor.zero_()
        return tensor

    def require_at_most(self, what: str, value: int, most: int, condition: str = "") -> None:
        """Refuse a valid call whose `what`, such as `"stream count"`, is beyond this back end's kernel."""
        if value > most:
            self.refuse(f"takes a {what} of at most {most}{condition and f' for {condition}'}, got {value}")

    def refuse(self, reason: str) -> NoReturn:
        """Refuse a valid call. The reason follows the names of the operator and the back end."""
        raise NotImplementedError(f"{self.operator} on {BACKENDS[self.backend]} {reason}")


class FakeCall(Call):
    """One call on fake tensors: the contract runs as usual, and launches nothing."""

    __slots__ = ()

    is_real = False

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


class Launchers(Generic[_Arguments]):
    """One step's launcher for each back end. They have the same parameters: the call, then keywords."""

    def __init__(
        self,
        *,
        cpu: Callable[Concatenate[Call, _Arguments], None],
        ascend: Callable[Concatenate[Call, _Arguments], None] | None = None,
        cuda: Callable[Concatenate[Call, _Arguments], None] | None = None,
    ) -> None:
        self._by_backend = {"cpu": cpu, "ascend": ascend, "cuda": cuda}

    def __call__(self, call: Call, /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> None:
        """Run the launcher of the call's back end, unless the tensors are fake."""
        launcher = self._by_backend[call.backend]
        if launcher is None:
            call.refuse("has no kernel")
        if call.is_real:
            launcher(call, *arguments, **keywords)


@dataclass(frozen=True)
class Limit:
    """The largest value of a count that each back end's kernels take."""

    what: str
    cpu: int
    ascend: int
    cuda: int

    @property
    def everywhere(self) -> int:
        """The largest value that all back ends take."""
        return min(self.cpu, self.ascend, self.cuda)

    def on(self, backend: str) -> int:
        """Return the limit of one back end."""
        return self.cpu if backend == "cpu" else self.ascend if backend == "ascend" else self.cuda

    def require(self, call: Call, value: int) -> None:
        """Refuse a larger value. A contract does so before its first launch, so that nothing is built in vain."""
        call.require_at_most(self.what, value, self.on(call.backend))

    def require_for(self, tensor: torch.Tensor, function: str, value: int) -> None:
        """Do the same in a `function` of several operators, before the first of them runs on `tensor`."""
        if value > self.everywhere:
            self.require(Call(function, *choose_backend(tensor, needs_cores=False), tensor.device), value)
