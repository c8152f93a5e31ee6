"""The calls of the case list that stand for all that a model makes, and the kernels that they need."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from cann_ops_tilelang.backends import dry_run
from cann_ops_tilelang.backends.definition import Definition
from cann_ops_tilelang.evaluation import cases
from cann_ops_tilelang.evaluation.case import Case, Model, Operator, Variant, map_tensors

DEFAULT_CASTS = (
    "token",
    "block",
    "channel",
    "lossless",
    "mx",
    "mx:fmt=e4m3",
    "nvfp4",
    "mx:fmt=e4m3,scale_alg=1",
    "mx:scale_alg=2,dst_type_max=7",
)


class Needs(NamedTuple):
    """The outcome of a dry run."""

    kernels: dict[Definition, Case]
    """Each with the first case that launches it."""
    refusals: list[str]
    """Why the back end takes no kernel for some cases."""


def select(names: Iterable[str] = (), backward: bool = True, backend: str = "cpu") -> list[Operator]:
    """Return the operators that are named or whose family is, else all for which the back end has kernels."""
    chosen: list[str] = []
    for name in names:
        if name not in cases.OPERATORS and name not in cases.families():
            choices = ", ".join((*sorted(cases.families()), *cases.OPERATORS))
            raise ValueError(f"there is no operator or family {name!r}; choose from {choices}")
        chosen += [each.name for each in cases.operators() if name in (each.name, each.family)]
    operators = [operator for operator in cases.operators(chosen) if chosen or backend in operator.backends]
    return [operator for operator in operators if backward or not operator.backward_of]


def calls(operators: Iterable[Operator], model: Model) -> list[Case]:
    """Return cases that between them launch every kernel that these operators need for `model`, at any token count."""
    found = (Case(operator, Variant(parameters)) for operator in operators for parameters in operator.warmup(model))
    return list({case.id: case for case in found}.values())


def needs(wanted: Iterable[Case], device: torch.device) -> Needs:
    """Make the calls on `device`, but build and launch nothing."""
    kernels: dict[Definition, Case] = {}
    refusals = []
    for case in wanted:
        try:
            launched = kernels_of(case, device)
        except NotImplementedError as error:
            refusals.append(f"{case.operator.name}: {error}")
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{case.id} is not a valid call: {error}") from error
        else:
            kernels |= {definition: case for definition in launched if definition not in kernels}
    return Needs(kernels, list(dict.fromkeys(refusals)))


def kernels_of(case: Case, device: torch.device) -> list[Definition]:
    """Return the kernels that one call would launch."""

    def on_device(_: str, tensor: torch.Tensor) -> torch.Tensor:
        if device.type == "cpu":
            return tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    arguments = map_tensors(on_device, case.arguments())
    with dry_run.listing() as launched:
        case.operator.function(**arguments)
    return launched
