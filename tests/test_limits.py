"""What the case list declares about each back end's limits is what the operators do."""

from contextlib import nullcontext

import pytest

from cann_ops_tilelang.backends import dry_run
from cann_ops_tilelang.evaluation import cases, checking, targets
from cann_ops_tilelang.evaluation.case import Case, Model, within_limits
from cann_ops_tilelang.evaluation.cast_options import parse_cast
from cann_ops_tilelang.evaluation.coverage import DEFAULT_CASTS
from cann_ops_tilelang.testing.params import for_case, for_operator

TARGETS = {"cpu": "cpu", "ascend": "ascend-sim", "cuda": "cuda-sim"}

EDGES = [
    (bound.backend, *(Case(operator, within_limits(**parameters)) for parameters in bound.edge))
    for operator in cases.operators()
    for bound in operator.limits
    if bound.edge
]

# Each side of a vector, a warp's packs and a block's, odd sizes, and the widths of published models.
WIDTHS = 2, 6, 40, 126, 264, 768, 1026, 1536, 2056, 2560, 3072, 4104, 5120, 6144
STREAMS = 1, 2, 3, 5, 8


@pytest.mark.parametrize("operator", list(map(for_operator, cases.operators())))
@pytest.mark.parametrize("backend", TARGETS)
def test_a_case_is_refused_exactly_where_that_is_declared(operator, backend):
    """A dry run builds nothing, so it can afford every case. A refusal must come before any kernel is wanted."""
    edges = [case for own, *pair in EDGES for case in pair if own == backend and case.operator is operator]
    for case in (*cases.checks([operator.name]), *edges):
        arguments, is_refused = case.arguments(), case.is_refused_on(backend)
        with (
            targets.running_on(TARGETS[backend]),
            dry_run.listing() as wanted,
            pytest.raises(NotImplementedError) if is_refused else nullcontext(),
        ):
            operator.function(**arguments)
        if is_refused:
            assert not wanted, case.id
            assert not (case.variant.portable and backend in operator.backends), case.id


def test_an_edge_has_a_call_on_each_side():
    assert EDGES
    for backend, last, first in EDGES:
        assert (last.is_refused_on(backend), first.is_refused_on(backend)) == (False, True), (backend, last.id)


@pytest.mark.parametrize(
    ("case", "device"), [for_case(last, TARGETS[backend], level=2) for backend, last, _ in EDGES], indirect=["device"]
)
def test_the_last_call_within_a_limit_is_right(case, device, seed):
    assert checking.case_faults(case, device, seed) == []


def swept(operator):
    """Return for each width and stream count the declared call, or else the first of a warm-up with several tokens."""
    if operator.at_width:
        return [Case(operator, within_limits(**operator.at_width(width))) for width in WIDTHS]
    casts = list(map(parse_cast, DEFAULT_CASTS))
    sizes = [*((width, 4) for width in WIDTHS), *((264, streams) for streams in STREAMS)]
    found = {}
    for width, streams in sizes:
        for parameters in operator.warmup(Model([width], [streams], casts=casts)):
            if parameters.get("tokens") != 1 and parameters.get("shape", (0,))[0] != 1:
                case = Case(operator, within_limits(**parameters))
                found[case.id] = case
                break
    return found.values()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("case", "device"),
    [
        for_case(case, target)
        for target in (*TARGETS.values(), "ascend", "cuda")
        for operator in cases.operators()
        for case in swept(operator)
    ],
    indirect=["device"],
)
def test_widths_and_stream_counts(case, device, seed):
    assert checking.case_faults(case, device, seed) == []
