"""The case list: for each operator, how to call it, judge it and time it. Tests and the command line all read it."""

import functools
from collections.abc import Iterable

from cann_ops_tilelang.attention import cases as attention
from cann_ops_tilelang.engram import cases as engram
from cann_ops_tilelang.evaluation.case import Case, Operator
from cann_ops_tilelang.linear import cases as linear
from cann_ops_tilelang.loss import cases as loss
from cann_ops_tilelang.mhc import cases as mhc
from cann_ops_tilelang.moe import cases as moe
from cann_ops_tilelang.normalization import cases as normalization
from cann_ops_tilelang.quant import cases as quant
from cann_ops_tilelang.tensor import cases as tensor

_FAMILIES = engram, mhc, quant, normalization, linear, moe, attention, loss, tensor

OPERATORS = {operator.name: operator for family in _FAMILIES for operator in family.OPERATORS}


def operators(names: Iterable[str] = ()) -> list[Operator]:
    """Return the operators named, or all of them."""
    for name in (names := list(dict.fromkeys(names))):
        if name not in OPERATORS:
            raise ValueError(f"there is no operator {name!r}; choose from {', '.join(OPERATORS)}")
    return [OPERATORS[name] for name in names or OPERATORS]


@functools.cache
def families() -> frozenset[str]:
    """Return the names of the packages that hold operators."""
    return frozenset(operator.family for operator in OPERATORS.values())


def checks(names: Iterable[str] = (), dtype: str | None = None, matching: str = "") -> list[Case]:
    """Return the cases that check these operators, limited to one dtype and to labels that hold `matching`."""
    cases = [Case(operator, variant) for operator in operators(names) for variant in operator.checks]
    return [case for case in cases if dtype in (None, case.dtype) and matching in f"{case.label},"]
