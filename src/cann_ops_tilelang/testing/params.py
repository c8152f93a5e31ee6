"""The case list as pytest parameters, with the markers by which the plugins select tests."""

from collections.abc import Mapping
from typing import Any

import pytest

from cann_ops_tilelang.evaluation.case import Case, Operator, fields

# The CPU's kernels take these at run time, as they do every float.
_SIZES_AND_VALUES = "tokens", "hidden", "width", "vocabulary", "shape", "fill", "layout"


def is_like_a_smoke_test(case: Case) -> bool:
    """Tell whether a case differs from a smoke test only in sizes and values, and so needs no further CPU kernel."""

    def options(own: Case) -> list[str]:
        chosen = {name: value for name, value in own.parameters.items() if not isinstance(value, float)}
        return sorted(fields(chosen | dict.fromkeys(_SIZES_AND_VALUES)))

    smoke = (Case(case.operator, variant) for variant in case.operator.checks if variant.is_smoke_test)
    return options(case) in map(options, smoke)


def param_id(params: Mapping[str, Any]) -> str:
    """Return `name=value,` for each value but `None`. The last comma lets `-K hidden=128,` leave out 1280."""
    return "".join(f"{field}," for field in fields(params))


def for_operator(operator: Operator, level: int = 0) -> Any:
    """Return an operator as a parameter, for a test from `level` up."""
    return pytest.param(
        operator, id=operator.name, marks=[pytest.mark.family(operator.family), pytest.mark.level(level)]
    )


def for_case(case: Case, backend: str = "cpu", level: int = 0, **settings: Any) -> Any:
    """Return the parameters `case`, `device` (indirect) and each of `settings`, for a test from `level` up."""
    marks = [pytest.mark.family(case.operator.family), pytest.mark.backend(backend), pytest.mark.level(level)]
    name = f"{backend}-{case.operator.name}-{param_id(case.parameters | settings)}"
    return pytest.param(case, backend, *settings.values(), id=name, marks=marks)


def for_backend(backend: str) -> Any:
    """Return a back end as the parameter of the fixture `device`."""
    return pytest.param(backend, marks=pytest.mark.backend(backend))
