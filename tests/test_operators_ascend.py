"""What every operator must do on Ascend, beyond matching its reference."""

import pytest

from cann_ops_tilelang import simulate
from cann_ops_tilelang.backends import ascend, dry_run
from cann_ops_tilelang.evaluation import benchmark, cases
from cann_ops_tilelang.testing.params import for_operator

OPERATORS = [operator for operator in cases.operators() if "ascend" in operator.backends]


@pytest.mark.sweep
@pytest.mark.parametrize("operator", list(map(for_operator, OPERATORS)))
def test_the_kernels_of_every_case_lower_for_pto(operator):
    """The simulator runs only the other target's source."""
    benchmarks = benchmark.for_simulator(benchmark.select([operator], quick=False), "ascend")
    with simulate("ascend"), dry_run.listing() as wanted:
        for case in (*cases.checks([operator.name]), *benchmarks):
            if not case.is_refused_on("ascend"):
                operator.function(**case.arguments())
    assert wanted
    for kernel in map(ascend.Kernel, dict.fromkeys(wanted)):
        if kernel.takes_pto:
            lowered = kernel.lower("pto")
            assert lowered.entry in lowered.source, kernel.definition
