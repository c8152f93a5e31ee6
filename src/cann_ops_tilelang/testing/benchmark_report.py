"""The tables that end a benchmark run."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from cann_ops_tilelang.testing import baselines
from cann_ops_tilelang.testing.baselines import Record, Verdict

_FORMS = {"time_us": "{:,.2f} µs", "bandwidth_gbs": "{:.1f} GB/s", "share_of_copy": "{:.0%} of copy"}


def figures(record: Record) -> str:
    """Return what was measured."""
    if "counts" in record:
        return ", ".join(f"{count:,} {name}" for name, count in record["counts"].items())
    return ", ".join(form.format(record[name]) for name, form in _FORMS.items() if name in record)


def verdict_lines(verdicts: Sequence[Verdict], with_extras: bool) -> Iterator[str]:
    """Yield a line for each result, then the geometric means on each kind of device, then the totals."""
    for record, mark, ratio in sorted(verdicts, key=lambda verdict: baselines.key(verdict.record)):
        extras = "".join(f", {name}={value}" for name, value in record.get("extras", {}).items() if with_extras)
        yield f"{mark:3} {f'{ratio:.3f}×' if ratio else '':7} {baselines.key(record)}: {figures(record)}{extras}"
    for cluster in sorted({verdict.record["cluster"] for verdict in verdicts}):
        own = [verdict for verdict in verdicts if verdict.record["cluster"] == cluster]
        means = _means([verdict.record | {"ratio": verdict.ratio} for verdict in own], ratio="{:.3f}× the baselines")
        yield f"geometric means on {cluster}: {means or 'no baselines'}"
    marks = Counter(verdict.mark for verdict in verdicts)
    yield (
        f"{marks[baselines.REGRESSION]} regressed, {marks[baselines.IMPROVEMENT]} improved, "
        f"{marks[baselines.SAME]} unchanged, {marks[baselines.MISSING]} without a baseline"
    )


def kernel_lines(records: Sequence[Record]) -> Iterator[str]:
    """Yield the geometric means of each kernel that was timed."""
    timed = [record | {"speedup": record.get("extras", {}).get("speedup")} for record in records if "time_us" in record]
    for cluster, kernel in sorted({(record["cluster"], record["kernel"]) for record in timed}):
        own = [record for record in timed if (record["cluster"], record["kernel"]) == (cluster, kernel)]
        yield f"{cluster}/{kernel}: {_means(own, speedup='{:.2f}× speed-up')}"


def _means(records: Sequence[Record], **further: str) -> str:
    forms = further | _FORMS
    columns = {name: [record[name] for record in records if record.get(name)] for name in forms}
    return ", ".join(
        forms[name].format(statistics.geometric_mean(values)) for name, values in columns.items() if values
    )
