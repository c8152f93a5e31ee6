"""Reading the reports that `bench --json` prints."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from cann_ops_tilelang.evaluation import benchmark, cases
from cann_ops_tilelang.evaluation.case import Case, everywhere

Report = dict[str, Any]
Shares = dict[str, float]
"""Shares of copy bandwidth: the operator's under `OURS`, and each measured rival's under its name."""

OURS = "ops-tilelang"
_RIVALS = {"over_tile_kernels": "TileKernels", "over_compiled": "compiled PyTorch", "over_eager": "eager PyTorch"}
_FIELDS = {"backend": str, "machine": str, "versions": dict, "results": list, "failures": dict}


def read(paths: Sequence[Path]) -> Report:
    """Return the reports of one machine as one. Of two results for a case, the later counts."""
    reports = [_read_one(path) for path in paths]
    first = reports[0]
    rows: dict[str, dict[str, Any]] = {}
    failures: dict[str, list[str]] = {}
    for path, report in zip(paths, reports, strict=True):
        if (report["backend"], report["machine"]) != (first["backend"], first["machine"]):
            raise ValueError(f"{path} is from {report['machine']}, but {paths[0]} is from {first['machine']}")
        rows |= {_case_id(row): row for row in report["results"]}
        failures = {case: faults for case, faults in failures.items() if case not in rows} | report["failures"]
    passed = [row for case, row in rows.items() if case not in failures]
    return {name: first[name] for name in _FIELDS} | {"results": passed, "failures": failures}


def shares_by_operator(report: Report) -> dict[str, Shares]:
    """Return the mean shares of each streaming operator at a model's size, in the order of the case list."""
    rows = [row for row in report["results"] if row.get("share_of_copy") and _is_headline(row)]
    by_operator = {name: [_shares(row) for row in rows if row["operator"] == name] for name in cases.OPERATORS}
    return {name: mean_of(shares) for name, shares in by_operator.items() if shares}


def mean_of(measured: Sequence[Shares]) -> Shares:
    """Return geometric means. A rival that ran only some cases keeps the ratio to ours that it had in those."""
    means = {OURS: geometric_mean(shares[OURS] for shares in measured)}
    for rival in _RIVALS.values():
        if ratios := [shares[rival] / shares[OURS] for shares in measured if rival in shares]:
            means[rival] = means[OURS] * geometric_mean(ratios)
    return means


def _is_headline(row: dict[str, Any]) -> bool:
    """Where a report does not say, the case's label has its token count."""
    if "headline" in row:
        return bool(row["headline"])
    operator, tokens = cases.OPERATORS.get(row["operator"]), re.search(r"\b(?:tokens|shape)=(\d+)", row["case"])
    return bool(operator and tokens and benchmark.is_headline(Case(operator, everywhere(tokens=int(tokens[1])))))


def _shares(row: dict[str, Any]) -> Shares:
    share = row["share_of_copy"]
    return {OURS: share} | {rival: share / row[ratio] for ratio, rival in _RIVALS.items() if row.get(ratio)}


def _case_id(row: dict[str, Any]) -> str:
    return row["operator"] + "[" + row["case"] + "]"  # which, unlike formatting, refuses what is no text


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
