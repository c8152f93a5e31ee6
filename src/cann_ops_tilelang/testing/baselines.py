"""Benchmark records: their files, and the verdict on one against its baseline."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cann_ops_tilelang.evaluation import files

Record = dict[str, Any]

REGRESSION, IMPROVEMENT, SAME, MISSING = "--", "++", "=", "new"

# The first two say where a record came from, which its file's path does too.
_NOT_STORED = ("source_file", "baseline_file", "floors")

# Processors differ by tens of percent beside either yardstick, but seldom by this much beside both.
_MARGIN_BETWEEN_PROCESSORS = 1.0


class Margins(NamedTuple):
    """A time has changed when it is off by more than this share and by at least these microseconds."""

    relative: float
    microseconds: float


class Verdict(NamedTuple):
    """A record beside its baseline."""

    record: Record
    mark: str
    ratio: float | None
    """The cost over the baseline's, so that less is better."""


def key(record: Record) -> str:
    """Return what identifies a benchmark: the kind of device, the kernel, the operation and all parameters."""
    return f"{record['cluster']}/{record['kernel']}/{record['operation']}[{record['param_id']}]"


def read(path: Path) -> dict[str, Record]:
    """Return a file's records by key, or none if there is no file. A line that is no record is a `ValueError`."""
    records: dict[str, Record] = {}
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        if line.strip():
            try:
                record = json.loads(line.decode("utf-8-sig"))
                check_figure(record)
                if records.setdefault(key(record), record) != record:
                    raise ValueError(f"an earlier line has other figures for {key(record)}")
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"{path}, line {number}, is not a benchmark record in UTF-8: {error!r}") from error
    return records


def merge(path: Path, records: Iterable[Record]) -> None:
    """Put records in the place of their baselines, and keep all others."""
    new = {key(record): {name: record[name] for name in record if name not in _NOT_STORED} for record in records}
    files.replace(path, "".join(f"{json.dumps(record)}\n" for _, record in sorted((read(path) | new).items())).encode())


def judge_among(record: Record, stored: Mapping[str, Record], margins: Margins) -> Verdict:
    """Judge a record by its own baseline. A CPU's that has none is held to other processors', and to its floors."""
    if key(record) in stored or "share_of_copy" not in record:
        return judge(record, stored.get(key(record)), margins)
    others = [each for each in stored.values() if _is_comparable(each, record)]
    wide = Margins(max(margins.relative, _MARGIN_BETWEEN_PROCESSORS), margins.microseconds)
    verdicts = [judge(record, each, wide) for each in others]
    shortfalls = [floor / _yardsticks(record)[name] for name, floor in record.get("floors", {}).items()]
    if verdicts and all(verdict.mark == REGRESSION for verdict in verdicts):
        shortfalls.append(min(verdict.ratio or 1 for verdict in verdicts))
    worst = max(shortfalls, default=0)
    return Verdict(record, REGRESSION, worst) if worst > 1 else Verdict(record, MISSING, None)


def judge(record: Record, baseline: Record | None, margins: Margins) -> Verdict:
    """Compare counts exactly, and times within the margins."""
    if baseline is None or _figure(baseline) != _figure(record):
        return Verdict(record, MISSING, None)
    if "counts" in record:
        return _judge_counts(record, baseline["counts"])
    time = record["time_us"]
    before = time / _slowdown(record, baseline) if "share_of_copy" in record else baseline["time_us"]
    has_changed = abs(time / before - 1) > margins.relative and abs(time - before) >= margins.microseconds
    return Verdict(record, SAME if not has_changed else REGRESSION if time > before else IMPROVEMENT, time / before)


def _yardsticks(record: Record) -> dict[str, float]:
    """Return a CPU's speed beside a copy and beside PyTorch, in the same run. Its times do not carry between runs."""
    speeds = {"share_of_copy": record["share_of_copy"], "speedup": record.get("extras", {}).get("speedup")}
    return {name: speed for name, speed in speeds.items() if speed}


def _slowdown(record: Record, baseline: Record) -> float:
    """Return the change that the yardsticks agree on. What only one of them shows is its own noise."""
    now, before = _yardsticks(record), _yardsticks(baseline)
    ratios = [before[name] / now[name] for name in now.keys() & before.keys()]
    return min(max(1, min(ratios)), max(ratios))


def _is_comparable(baseline: Record, record: Record) -> bool:
    """Tell whether it is the same benchmark with the same instruction set, which precedes a cluster's thread count."""
    is_same = key(baseline | {"cluster": record["cluster"]}) == key(record) and "share_of_copy" in baseline
    return is_same and baseline["cluster"].split("-")[-2:-1] == record["cluster"].split("-")[-2:-1]


def _judge_counts(record: Record, before: dict[str, int]) -> Verdict:
    """One count that rises is a regression, whatever the others do."""
    counts = record["counts"]
    ratios = [(counts[name] or 0.5) / (before[name] or 0.5) for name in counts if name in before]  # a count may be 0
    if max(ratios, default=1) > 1:
        return Verdict(record, REGRESSION, max(ratios))
    if counts.keys() != before.keys():
        return Verdict(record, MISSING, None)
    return Verdict(record, IMPROVEMENT if min(ratios) < 1 else SAME, min(ratios))


def _figure(record: Record) -> str:
    """Return the field by which a record is judged."""
    return next((name for name in ("counts", "share_of_copy") if name in record), "time_us")


def check_figure(record: Record) -> None:
    """Raise `ValueError` for a figure, such as NaN, that no comparison would find fault with."""
    figure = record[_figure(record)]
    if not (all(count >= 0 for count in figure.values()) if "counts" in record else 0 < figure < math.inf):
        raise ValueError(f"{_figure(record)} is {figure}")
