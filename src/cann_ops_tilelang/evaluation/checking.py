"""Running a case against its reference."""

import dataclasses
from contextlib import suppress

import torch
from torch import Tensor

from cann_ops_tilelang.backends.allocation import allocating_with
from cann_ops_tilelang.evaluation import compare
from cann_ops_tilelang.evaluation.case import Arguments, Case, Layout, Operator, map_tensors, tensors
from cann_ops_tilelang.evaluation.fences import Fences
from cann_ops_tilelang.runtime.call import choose_backend

Outputs = dict[str, Tensor | None]

_MATMUL_TOLERANCE = 1e-6


class WrongResult(Exception):
    """An operator disagreed with its reference."""


def expected_outputs(operator: Operator, arguments: Arguments) -> Outputs:
    """Run the reference. `arguments` stay as they are."""
    own = map_tensors(lambda name, tensor: tensor.clone() if operator.changes(name) else tensor, arguments)
    return operator.outputs(own, operator.reference(**own))


def case_faults(case: Case, device: torch.device, seed: int = 0) -> list[str]:
    """Return all that the operator got wrong in one case. It must refuse exactly what the case list declares."""
    if not case.is_refused_on(_backend_of(device)):
        return result_faults(case, device, seed)
    with suppress(NotImplementedError):
        _call(case.operator, case.arguments(seed), device, case.variant.layout, Fences())
        return ["the call is beyond a declared limit, but was not refused"]
    return []


def result_faults(case: Case, device: torch.device, seed: int = 0) -> list[str]:
    """Return what is wrong with a case's results: on the CPU also when the call is replayed, on this and other data."""
    operator, layout, arguments = case.operator, case.variant.layout, case.arguments(seed)
    expected = expected_outputs(operator, arguments)
    found = faults(operator, arguments, device, layout, expected)
    if found or _backend_of(device) != "cpu":
        return found
    # The CPU records this second call, and replays it from the third on.
    _call(operator, arguments, device, layout, Fences())
    repeated = faults(operator, case.arguments(seed + 1), device, layout)
    repeated += faults(operator, arguments, device, layout, expected)
    return [f"when the call is repeated, {fault}" for fault in repeated]


def _backend_of(device: torch.device) -> str:
    return choose_backend(torch.empty(0, device=device), needs_cores=False)[0]


def _call(
    operator: Operator, arguments: Arguments, device: torch.device, layout: Layout, fences: Fences
) -> tuple[Arguments, Outputs]:
    """Return the copies that the operator was called on, and its outputs."""

    def place(name: str, tensor: Tensor) -> Tensor:
        if operator.overwrites(name):
            return fences.empty(tensor.shape, tensor.dtype, device)
        return fences.place(tensor, device, "dense" if operator.changes(name) else layout)

    placed = map_tensors(place, arguments)
    with allocating_with(fences.empty):
        return placed, operator.outputs(placed, operator.function(**placed))


def faults(
    operator: Operator,
    arguments: Arguments,
    device: torch.device,
    layout: Layout = "dense",
    expected: Outputs | None = None,
) -> list[str]:
    """Run an operator on fenced copies of CPU arguments, with dirty outputs, and return all that it got wrong."""
    is_bf16 = any(each.dtype == torch.bfloat16 for _, each in tensors(arguments))
    if device.type != "cpu" and (operator.multiplies or (operator.truncates_sums and is_bf16)):
        operator = dataclasses.replace(operator, tolerance=_MATMUL_TOLERANCE)
    if _backend_of(device) != "cpu":
        operator = operator.on_matrix_unit(is_bf16)
    fences = Fences()
    placed, outputs = _call(operator, arguments, device, layout, fences)
    actual = {name: compare.on_cpu(output) for name, output in outputs.items() if output is not None}
    found = [
        compare.judge(operator, arguments, name, actual.get(name), wanted)
        for name, wanted in (expected or expected_outputs(operator, arguments)).items()
    ]
    for (name, before), (_, after) in zip(tensors(arguments), tensors(placed), strict=True):
        if not operator.changes(name) and not torch.equal(compare.bits(before), compare.bits(after).cpu()):
            found.append(f"the input {name} was changed")
    if not fences.are_intact():
        found.append("bytes outside a tensor were written")
    return [fault for fault in found if fault]
