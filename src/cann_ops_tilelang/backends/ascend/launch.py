"""Kernels as callables: on an NPU through TileLang's JIT, on the CPU in the simulator."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends.ascend import lowering
from cann_ops_tilelang.backends.ascend.simulator.program import Program
from cann_ops_tilelang.backends.definition import Definition


class Kernel:
    """One of the library's kernels. It is lowered and built at its first call."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._lowered: dict[str, lowering.Lowered] = {}
        self._compiled: dict[str, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any, indirect: Sequence[torch.Tensor] = ()) -> None:
        """Run the kernel on the device of its tensors.

        Args:
            arguments: Tensors (outputs too), `None` for unused tensors, and scalars, in the order of the parameters.
            indirect: The tensors that the kernel reaches through a table of pointers. The simulator treats every other
                address as out of bounds.
        """
        device = next((argument.device for argument in arguments if isinstance(argument, torch.Tensor)), None)
        if device is None:
            raise TypeError(f"{self.definition.function} needs at least one tensor argument")
        if device.type == "npu":
            self._launch(device, arguments)
        else:
            self._program.run(arguments, indirect)

    def lower(self, target: str = "ascend") -> lowering.Lowered:
        """Return the source and UB use for `"ascend"` or `"pto"`. Raises `NotImplementedError` if UB overflows."""
        if target not in self._lowered:
            key = self.definition.key(Path(__file__).parent, "*.py")  # no kernel draws on the simulator below
            self._lowered[target] = lowering.fetch(self.definition.function, key, self.definition.trace, target)
        return self._lowered[target]

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self.lower("ascend"))

    def _launch(self, device: torch.device, arguments: Sequence[Any]) -> None:
        # TileLang's own "auto" would choose CUDA on a host that also has a GPU.
        target = "pto" if os.environ.get("TILELANG_DEFAULT_TARGET") == "pto" else "ascend"
        lowered = self.lower(target)
        if config.should_print_kernel_source():
            print(lowered.source)
        # TileLang makes the tensors' device current and does not switch back. At each launch it asks torch_npu for the
        # current stream. That waits for the host's queue of submissions and not for the device, so capture allows it.
        with torch.get_device_module("npu").device(device):
            if target not in self._compiled:
                import tilelang

                # TileLang looks for an NPU once, when it is imported, which may be before torch_npu is.
                with lowering.keep_assertions():
                    prim_func = self.definition.trace()
                self._compiled[target] = tilelang.compile(prim_func, target=target)
            self._compiled[target](*arguments)


@functools.lru_cache(maxsize=None, typed=True)
def kernel(module: str, function: str, *parameters: Any) -> Kernel:
    """Return the kernel whose `T.prim_func` is `module.function(*parameters)`."""
    return Kernel(Definition(module, function, parameters))


def simulate_kernel(prim_func: Any, out_idx: int | Sequence[int] | None = None) -> Callable[..., Any]:
    """Return a callable that runs a kernel written in `tilelang.ascend.language` on CPU tensors, in the simulator.

    As with `tilelang.compile`, the parameters that `out_idx` lists (by default, those that the kernel returns) are
    allocated and returned instead of passed: one as a tensor, several as a list. The callable's keyword `indirect`
    lists tensors that the kernel reaches through a table of pointers.
    """
    name = str(prim_func.attrs["global_symbol"])
    program = Program(lowering.fetch(name, {"script": prim_func.script(show_meta=True)}, lambda: prim_func, "ascend"))
    return program.as_function(prim_func, out_idx)
