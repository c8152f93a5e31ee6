"""A user's TileLang function, with any number of kernels, as a callable on CPU tensors."""

import linecache
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cann_ops_tilelang.backends.simulator import addresses, host, signature
from cann_ops_tilelang.backends.simulator.driver import Program
from cann_ops_tilelang.backends.simulator.fault import SimulatorFault

_ASSERTED_AT = re.compile(r"\n  at (.+):(\d+) in .*")  # as TileLang ends the message of a device assertion


class Function:
    """It allocates and returns the parameters in `out_idx`, as TileLang's own callable does."""

    def __init__(
        self,
        prim_func: Any,
        out_idx: int | Sequence[int] | None,
        lowering: signature.Lowering[Any],
        new_program: Callable[[Any], Program[Any]],
    ) -> None:
        self.lowering = lowering
        self._kernels = {kernel.entry: kernel for kernel in lowering.kernels}
        self._new_program = new_program
        self._programs: dict[str, Program[Any]] = {}
        # What TileLang adds itself has the line of the `def`.
        definition = getattr(prim_func.span, "line", None)
        first = min(lowering.origins, default=0)
        self._origins = {line: at for line, at in lowering.origins.items() if at[1] != definition or line == first}
        self._makes_pointers = addresses.makes_pointers(prim_func)
        self._body = host.body_of(lowering.artifact.host_mod)

        parameters = signature.describe_parameters(prim_func)
        if out_idx is None:
            out_idx = [int(index) for index in prim_func.attrs.get("tilelang_out_idx", ())]
        indices = [out_idx] if isinstance(out_idx, int) else [int(index) for index in out_idx]
        count = len(parameters)
        if any(not -count <= index < count or parameters[index].shape is None for index in indices):
            raise ValueError(f"out_idx must point to tensors among the {count} parameters, got {out_idx}")
        self.out_idx = [index % count for index in indices]
        self._outputs = [parameters[index] for index in indices]
        self._inputs = [parameter for parameter in parameters if parameter not in self._outputs]

    def build(self) -> "Function":
        """Build every kernel now. Otherwise each is built at its first launch."""
        try:
            for entry in self._kernels:
                self._program(entry)
        except SimulatorFault as fault:
            raise self._located(fault) from None
        return self

    def __call__(self, *arguments: Any, indirect: Sequence[torch.Tensor] = ()) -> Any:
        values = signature.bind(self._inputs, addresses.as_tensors(self._inputs, arguments))
        if self._makes_pointers and not indirect:
            indirect = addresses.pointed_to(arguments)
        values.update({output.name: signature.allocate(output, values) for output in self._outputs})

        def launch(entry: str, passed: Sequence[Any]) -> None:
            if entry not in self._kernels:
                raise NotImplementedError(f"the simulator does not model the host's function {entry}")
            names = (parameter.name for parameter in self._kernels[entry].entry_parameters)
            self._program(entry).launch(values | dict(zip(names, passed, strict=False)), indirect)  # the grid follows

        try:
            host.Host(values, launch).run(self._body)
        except SimulatorFault as fault:
            raise self._located(fault) from None
        results = [values[output.name] for output in self._outputs]
        return results[0] if len(results) == 1 else results or None

    def _program(self, entry: str) -> Program[Any]:
        if entry not in self._programs:
            self._programs[entry] = self._new_program(self._kernels[entry])
        return self._programs[entry]

    def _located(self, fault: SimulatorFault) -> SimulatorFault:
        """Add the line of the user's file, and drop the frames of the simulator, which say nothing about the kernel."""
        origins = self._origins
        # A line that TileLang adds, such as a flag, has no origin.
        if known := max((line for line in origins if line <= fault.line), default=0):
            fault.origin = ("" if known == fault.line else "after ") + _quoted(*origins[known])
        if place := _ASSERTED_AT.search(fault.detail):
            fault.detail, fault.origin = fault.detail.replace(place[0], ""), _quoted(place[1], int(place[2]))

        def other_access(line: re.Match[str]) -> str:
            return "at {}:{}".format(*origins[int(line[1])]) if int(line[1]) in origins else line[0]

        fault.detail = re.sub(r"in line (\d+)", other_access, fault.detail)
        return fault.with_traceback(None)


def _quoted(file: str, line: int) -> str:
    return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")
