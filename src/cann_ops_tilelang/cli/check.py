"""`ops-tilelang check`."""

from functools import partial

from cann_ops_tilelang.cli import common
from cann_ops_tilelang.evaluation import cases, checking, targets


def check(
    operators: common.Operators = None,
    backend: common.BackendOption = common.Backend.CPU,
    seed: common.SeedOption = 0,
    dtype: common.DtypeOption = None,
    matching: common.CaseOption = "",
) -> None:
    """Run the case list against the references.

    A case that lies beyond a back end's documented limits, and that it refuses, is skipped.
    """
    verdict = common.Verdict()
    with common.clear_errors(), targets.running_on(backend.value) as device:
        for case in common.in_progress(cases.checks(operators or (), dtype and dtype.value, matching), lambda c: c.id):
            may_refuse = case.is_refused_on(targets.backend_of(backend.value))
            verdict.add(case.id, partial(checking.result_faults, case, device, seed), may_refuse)
    verdict.conclude()
