"""Kernels as callables: on an NPU through TileLang's JIT, on the CPU in the simulator."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import accelerator, locks
from cann_ops_tilelang.backends.ascend import lowering
from cann_ops_tilelang.backends.ascend.simulator import origins
from cann_ops_tilelang.backends.ascend.simulator.program import Program
from cann_ops_tilelang.backends.definition import Definition
from cann_ops_tilelang.backends.simulator import signature
from cann_ops_tilelang.backends.simulator.function import Function

_Factory = TypeVar("_Factory", bound=Callable[..., Any])
_without_pto: set[Callable[..., Any]] = set()


class Kernel(accelerator.Kernel):
    """A kernel for an NPU."""

    device_type = "npu"

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self._lowered: dict[str, lowering.Lowered] = {}

    def lower(self, target: str = "ascend") -> lowering.Lowered:
        """Return the source and UB use for `"ascend"` or `"pto"`. Raises `NotImplementedError` if UB overflows."""
        if target not in self._lowered:
            key = self.definition.key()
            self._lowered[target] = lowering.fetch(self.definition.function, key, self.definition.trace, target)
        return self._lowered[target]

    @functools.cached_property
    def takes_pto(self) -> bool:
        """Whether it follows a request for that target."""
        return self.definition.factory() not in _without_pto

    def _target(self) -> str:
        # TileLang's own "auto" would choose CUDA on a host that also has a GPU.
        return "pto" if os.environ.get("TILELANG_DEFAULT_TARGET") == "pto" and self.takes_pto else "ascend"

    def _new_program(self) -> Program:
        return Program(self.lower("ascend"))

    def _on_device(self, device: torch.device) -> Callable[..., Any]:
        with torch.get_device_module("npu").device(device):
            return self._for_target(self._target())

    def _launch(self, device: torch.device, arguments: Sequence[Any]) -> None:
        target = self._target()
        lowered = self.lower(target)
        if config.should_print_kernel_source():
            print(lowered.source)
        # TileLang makes the tensors' device current and does not switch back. At each launch it asks torch_npu for the
        # current stream. That waits for the host's queue of submissions and not for the device, so capture allows it.
        with torch.get_device_module("npu").device(device):
            self._for_target(target)(*arguments)

    def _for_target(self, target: str) -> Callable[..., Any]:
        if target in self._compiled:
            return self._compiled[target]
        self.lower(target)  # it checks that the kernel fits UB, which the JIT does not
        return self._compile_once(target, lambda: self._compile(target))

    def _compile(self, target: str) -> Callable[..., Any]:
        # TileLang looks for an NPU once, when it is imported, which may be before torch_npu is.
        with lowering.keep_assertions():
            prim_func = self.definition.trace()
        return self._jit(prim_func, target)


kernel = Kernel.of


def without_pto(factory: _Factory) -> _Factory:
    """Mark a kernel, under `@kernel`, that TileLang cannot lower for PTO. It is always built as AscendC."""
    _without_pto.add(factory)
    return factory


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's elements in one row: as a view if it is contiguous, else as a copy."""
    return tensor.contiguous().view(-1)


def simulate_kernel(prim_func: Any, out_idx: int | Sequence[int] | None = None) -> Callable[..., Any]:
    """Return a callable that runs a kernel written in `tilelang.ascend.language` on CPU tensors, in the simulator.

    As with `tilelang.compile`, the parameters that `out_idx` lists (by default, those that the kernel returns) are
    allocated and returned instead of passed: one as a tensor, several as a list. The callable's keyword `indirect`
    lists tensors that the kernel reaches through a table of pointers.
    """
    return simulated_function(prim_func, out_idx, simulated_target()).build()


simulated_target = lowering.target


def simulated_function(prim_func: Any, out_idx: int | Sequence[int] | None, target: Any) -> Function:
    """Lower a user's function to AscendC, also if `target` asks for PTO."""
    with locks.tilelang:
        lowered = lowering.lower_function(prim_func, "ascend", signature.ORIGINS, origins.restorer())
    for each in lowered.kernels:
        each.require_buffers_fit()
    return Function(prim_func, out_idx, lowered, Program)
