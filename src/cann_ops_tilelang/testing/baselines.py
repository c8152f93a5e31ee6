"""Benchmark records: their files, and the verdict on one against its baseline."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from cann_ops_tilelang.evaluation import files

Record = dict[str, Any]

REGRESSION, IMPROVEMENT, SAME, MISSING = "--", "++", "=", "new"

# They say where a record came from, which its file's path does too.
_NOT_STORED = ("source_file", "baseline_file")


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
                _check_figure(record)
                if records.setdefault(key(record), record) != record:
                    raise ValueError(f"an earlier line has other figures for {key(record)}")
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"{path}, line {number}, is not a benchmark record in UTF-8: {error!r}") from error
    return records


def merge(path: Path, records: Iterable[Record]) -> None:
    """Put records in the place of their baselines, and keep all others."""
    new = {key(record): {name: record[name] for name in record if name not in _NOT_STORED} for record in records}
    files.replace(path, "".join(f"{json.dumps(record)}\n" for _, record in sorted((read(path) | new).items())).encode())


def judge(record: Record, baseline: Record | None, margins: Margins) -> Verdict:
    """Compare counts exactly, and times within the margins."""
    if baseline is None or _figure(baseline) != _figure(record):
        return Verdict(record, MISSING, None)
    if "counts" in record:
        return _judge_counts(record, baseline["counts"])
    time = record["time_us"]
    # A CPU's times do not carry between runs. This is the time that would give the baseline's share in this one.
    before = (
        time * record["share_of_copy"] / baseline["share_of_copy"] if "share_of_copy" in record else baseline["time_us"]
    )
    has_changed = abs(time / before - 1) > margins.relative and abs(time - before) >= margins.microseconds
    return Verdict(record, SAME if not has_changed else REGRESSION if time > before else IMPROVEMENT, time / before)


def _judge_counts(record: Record, before: dict[str, int]) -> Verdict:
    """One count that rises is a regression, whatever the others do."""
    counts = record["counts"]
    ratios = [(counts[name] or 0.5) / (before[name] or 0.5) for name in counts if name in before]  # a count may be 0
    if not ratios:
        return Verdict(record, MISSING, None)
    if max(ratios) > 1:
        return Verdict(record, REGRESSION, max(ratios))
    return Verdict(record, IMPROVEMENT if min(ratios) < 1 else SAME, min(ratios))


def _figure(record: Record) -> str:
    """Return the field by which a record is judged."""
    return next((name for name in ("counts", "share_of_copy") if name in record), "time_us")


def _check_figure(record: Record) -> None:
    figure = record[_figure(record)]
    if not (all(count >= 0 for count in figure.values()) if "counts" in record else 0 < figure < math.inf):
        raise ValueError(f"{_figure(record)} is {figure}")
