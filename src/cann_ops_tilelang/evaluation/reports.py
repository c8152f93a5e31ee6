"""Reading the reports that `bench --json` prints."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from cann_ops_tilelang.evaluation import benchmark, cases

Report = dict[str, Any]
Shares = dict[str, float]
"""Shares of copy bandwidth: the operator's under `OURS`, and each measured rival's under its name."""

OURS = "ops-tilelang"
_RIVALS = {"over_tile_kernels": "TileKernels", "over_compiled": "compiled PyTorch", "over_eager": "eager PyTorch"}
_FIELDS = {"backend": str, "machine": str, "versions": dict, "results": list, "failures": dict}


def read(paths: Sequence[Path]) -> Report:
    """Return the reports of one machine as one. Of two results for a case, the later counts."""
    reports = [_read_one(path) for path in paths]
    first, rows, failures = reports[0], {}, {}
    for path, report in zip(paths, reports, strict=True):
        if (report["backend"], report["machine"]) != (first["backend"], first["machine"]):
            raise ValueError(f"{path} is from {report['machine']}, but {paths[0]} is from {first['machine']}")
        rows |= {_case_id(row): row for row in report["results"]}
        failures = {case: faults for case, faults in failures.items() if case not in rows} | report["failures"]
    passed = [row for case, row in rows.items() if case not in failures]
    return {name: first[name] for name in _FIELDS} | {"results": passed, "failures": failures}


def shares_by_operator(report: Report) -> dict[str, Shares]:
    """Return the mean shares of each streaming operator at a model's size, in the order of the case list."""
    streaming = [operator for operator in cases.operators() if operator.streaming]
    small = {case.id for case in benchmark.select(streaming, quick=False) if not benchmark.is_headline(case)}
    rows = [row for row in report["results"] if row.get("share_of_copy") and _case_id(row) not in small]
    by_operator = {each.name: [_shares(row) for row in rows if row["operator"] == each.name] for each in streaming}
    return {name: mean_of(shares) for name, shares in by_operator.items() if shares}


def mean_of(measured: Sequence[Shares]) -> Shares:
    """Return geometric means. A rival that ran only some cases keeps the ratio to ours that it had in those."""
    means = {OURS: geometric_mean(shares[OURS] for shares in measured)}
    for rival in _RIVALS.values():
        if ratios := [shares[rival] / shares[OURS] for shares in measured if rival in shares]:
            means[rival] = means[OURS] * geometric_mean(ratios)
    return means


def _shares(row: dict[str, Any]) -> Shares:
    share = row["share_of_copy"]
    return {OURS: share} | {rival: share / row[ratio] for ratio, rival in _RIVALS.items() if row.get(ratio)}


def _case_id(row: dict[str, Any]) -> str:
    return f"{row['operator']}[{row['case']}]"


def _read_one(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())
        for name, kind in _FIELDS.items():
            if not isinstance(report[name], kind):
                raise TypeError(f"{name} is no {kind.__name__}")
        for row in report["results"]:
            case = _case_id(row)
            for name in ("share_of_copy", *_RIVALS):
                if row.get(name) is not None and not 0 < row[name] < math.inf:
                    raise ValueError(f"{name} of {case} is {row[name]}")
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a report of `bench --json`: {error!r}") from error
    return report
