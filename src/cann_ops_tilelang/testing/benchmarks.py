"""Benchmarks as tests: fixtures that measure, and a verdict on the run against stored baselines."""

import json
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch

from cann_ops_tilelang import config as settings
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.evaluation import benchmark, targets, timing
from cann_ops_tilelang.evaluation.case import Case
from cann_ops_tilelang.testing import baselines, benchmark_report
from cann_ops_tilelang.testing.baselines import Record
from cann_ops_tilelang.testing.items import backend_of, is_worker, path_option, stored_beside
from cann_ops_tilelang.testing.params import param_id

_PROPERTY = "benchmark_record"

# A CPU is timed up to this often. A baseline takes the slowest, and a regression must show in all.
_CPU_ATTEMPTS = 3
# What any processor should reach: beside eager PyTorch, and for a streaming operator at a model's size beside a copy.
_LEAST_SPEEDUP = 0.5
_LEAST_SHARE_OF_COPY = 0.15


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ops-tilelang").addoption
    add("--run-benchmark", action="store_true", help="Do not skip the benchmarks. With -m benchmark, run only them.")
    add("--refresh-baseline", action="store_true", help="Store the results as baselines, if the run succeeds.")
    add("--require-baselines", action="store_true", help="Also fail for a result that has no baseline of its own.")
    add("--benchmark-output", type=path_option, metavar="PATH", help="Append a JSON line for each result to this file.")
    add("--benchmark-regression-threshold", type=float, default=0.05, help="The relative margin of a time (0.05).")
    add("--benchmark-min-delta-us", type=float, default=0.8, help="The absolute margin of a time, in µs (0.8).")
    add("--benchmark-verbose", action="store_true", help="Show each result's extras.")
    add("--legacy-table", action="store_true", help="Also show the geometric means of each kernel.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "benchmark: measures speed, and is skipped without --run-benchmark")
    if config.option.refresh_baseline and not config.option.run_benchmark:
        raise pytest.UsageError("--refresh-baseline needs --run-benchmark")
    if not all(0 <= margin < math.inf for margin in _margins(config)):
        raise pytest.UsageError("the benchmarks' margins must be finite and not negative")
    if not is_worker(config):
        config.pluginmanager.register(_Run(config))


def pytest_itemcollected(item: pytest.Item) -> None:
    if item.get_closest_marker("benchmark") and not item.config.option.run_benchmark:
        item.add_marker(pytest.mark.skip(reason="benchmarks need --run-benchmark"))


@pytest.fixture
def benchmark_timer(request: pytest.FixtureRequest) -> Callable[..., float]:
    """Give a function that returns a call's time in µs, by the timer of `bench`."""
    backend = backend_of(request.node)

    def benchmark_timer(call: Callable[[], object], rounds: int = timing.ROUNDS) -> float:
        if targets.simulator_of(backend):
            raise ValueError("a simulator has no times; record its counts")
        return timing.time_in_turns({"call": call}, rounds, targets.DEVICE_TYPES.get(backend, "cpu"))["call"] * 1e6

    return benchmark_timer


@pytest.fixture
def benchmark_record(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Give a function that prints and stores one result: a time, with its share of copy on the CPU, or counts."""
    _require_the_cores(request)
    return lambda **fields: _report(request.node, _record(request.node, **fields))


@pytest.fixture
def benchmark_case(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Give a function that checks a case of the list on a device, measures it as `bench` does, and records it."""
    _require_the_cores(request)
    item, backend = request.node, backend_of(request.node)

    def benchmark_case(case: Case, device: torch.device) -> None:
        if simulator := targets.simulator_of(backend):
            _report(item, _counted(item, case, simulator))
        else:
            measure = partial(_timed, item, case, device)
            _report(item, _despite_noise(item.config, measure) if backend == "cpu" else measure())

    return benchmark_case


def _require_the_cores(request: pytest.FixtureRequest) -> None:
    if backend_of(request.node) == "cpu" and getattr(request.config, "workerinput", {}).get("workercount", 1) > 1:
        pytest.fail("workers would compete for the cores; time the CPU without -n", pytrace=False)


def _counted(item: pytest.Item, case: Case, simulator: str) -> Record:
    (case,) = benchmark.for_simulator([case], simulator)
    counts = benchmark.count_case(case, simulator)
    extras = {"bytes": counts.pop("bytes")}
    return _record(
        item, kernel=case.operator.name, operation="call", params=case.parameters, extras=extras, counts=counts
    )


def _timed(item: pytest.Item, case: Case, device: torch.device) -> Record:
    timed = benchmark.time_case(case, device, timing.ROUNDS, compiled=False).figures()
    record = _record(
        item,
        kernel=case.operator.name,
        operation="call",
        params=case.parameters,
        time_us=timed["microseconds"],
        bandwidth_gbs=timed["gigabytes_per_second"],
        share_of_copy=timed["share_of_copy"],
        extras={"speedup": float(f"{timed['over_eager']:.4g}")},
    )
    if device.type == "cpu":
        record["floors"] = {"speedup": _LEAST_SPEEDUP}
        if benchmark.is_headline(case):
            record["floors"]["share_of_copy"] = _LEAST_SHARE_OF_COPY
    return record


def _despite_noise(config: pytest.Config, measure: Callable[[], Record]) -> Record:
    """Noise comes and goes, and a slower kernel stays."""
    if config.option.refresh_baseline:
        return min((measure() for _ in range(_CPU_ATTEMPTS)), key=lambda record: record["share_of_copy"])
    for _ in range(_CPU_ATTEMPTS):
        record = measure()
        stored = baselines.read(config.rootpath / record["baseline_file"])
        if baselines.judge_among(record, stored, _margins(config)).mark != baselines.REGRESSION:
            break
    return record


def _record(
    item: pytest.Item,
    *,
    kernel: str,
    operation: str,
    params: Mapping[str, Any],
    time_us: float | None = None,
    bandwidth_gbs: float | None = None,
    extras: Mapping[str, Any] | None = None,
    share_of_copy: float | None = None,
    counts: Mapping[str, int] | None = None,
) -> Record:
    backend, params = backend_of(item), dict(sorted(params.items()))
    if time_us is not None and not 0 <= time_us < math.inf:
        raise ValueError(f"time_us is {time_us}")
    figures = {
        "time_us": time_us and max(round(time_us, 2), 0.01),
        "bandwidth_gbs": bandwidth_gbs and round(bandwidth_gbs, 2),
        "share_of_copy": float(f"{share_of_copy:.4g}") if share_of_copy and backend == "cpu" else None,
        "counts": counts and dict(counts),
        "extras": extras and dict(extras),
    }
    needed = ["counts"] if targets.simulator_of(backend) else ["time_us", *["share_of_copy"] * (backend == "cpu")]
    if not all(figures[name] for name in needed):
        raise ValueError(f"a result on {backend} needs {' and '.join(needed)}")
    record = {
        "cluster": _kind_of_device(backend),
        "kernel": kernel,
        "operation": operation,
        "params": params,
        "param_id": param_id(params),
        **{name: figure for name, figure in figures.items() if figure},
        "source_file": item.nodeid.partition("::")[0],
        "baseline_file": stored_beside(item, "benchmark", ".jsonl"),
    }
    baselines.check_figure(record)
    return record


def _report(item: pytest.Item, record: Record) -> None:
    print(f"{baselines.key(record)}: {benchmark_report.figures(record)}")
    item.user_properties.append((_PROPERTY, json.dumps(record, default=str)))


def _margins(config: pytest.Config) -> baselines.Margins:
    return baselines.Margins(config.option.benchmark_regression_threshold, config.option.benchmark_min_delta_us)


def _kind_of_device(backend: str) -> str:
    if backend == "cuda":
        return f"cuda-{_as_key(torch.cuda.get_device_name())}"
    if backend != "cpu":
        return {"ascend": "a5"}.get(backend, backend)
    return f"cpu-{_as_key(targets.processor_name())}-{isa.current().name}-{settings.cpu_threads()}t"


def _as_key(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9.]+", name.lower()))


class _Run:
    """Gathers the records, which reach the controller inside each test's report."""

    def __init__(self, config: pytest.Config) -> None:
        self.option, self.root = config.option, config.rootpath
        self.records: dict[str, Record] = {}
        self.verdicts: list[baselines.Verdict] = []
        self.errors: list[str] = []
        self.refreshed: list[Path] = []
        if self.option.benchmark_output:
            try:
                self.option.benchmark_output.touch()
            except OSError as error:
                raise pytest.UsageError(f"--benchmark-output: {error}") from error

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "call" or not report.passed:
            return
        for line in (str(value) for name, value in report.user_properties if name == _PROPERTY):
            record = json.loads(line)
            if self.records.setdefault(baselines.key(record), record) is not record:
                self.errors.append(f"two results share the key {baselines.key(record)}; tell them apart in params")
            if self.option.benchmark_output:
                with self.option.benchmark_output.open("a", encoding="utf-8") as output:
                    print(line, file=output)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        by_file: dict[Path, list[Record]] = {}
        for record in self.records.values():
            by_file.setdefault(self.root / record["baseline_file"], []).append(record)
        margins = _margins(session.config)
        for path, records in by_file.items():
            try:
                stored = baselines.read(path)
            except (ValueError, OSError) as error:
                self.errors.append(str(error))
            else:
                self.verdicts += [baselines.judge_among(record, stored, margins) for record in records]
        unjudged = sum(verdict.mark == baselines.MISSING for verdict in self.verdicts)
        if unjudged and self.option.require_baselines and not self.option.refresh_baseline:
            self.errors.append(f"results without a baseline: {unjudged}; --refresh-baseline stores them")

        has_regressed = any(verdict.mark == baselines.REGRESSION for verdict in self.verdicts)
        if session.exitstatus != pytest.ExitCode.OK:
            return
        if self.errors or (has_regressed and not self.option.refresh_baseline):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif self.option.refresh_baseline:
            for path, records in by_file.items():
                baselines.merge(path, records)
                self.refreshed.append(path.relative_to(self.root))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self.records:
            return
        terminalreporter.section("benchmarks")
        for line in benchmark_report.verdict_lines(self.verdicts, self.option.benchmark_verbose):
            terminalreporter.line(line, red=line.startswith(baselines.REGRESSION))
        if self.option.legacy_table:
            for line in benchmark_report.kernel_lines(list(self.records.values())):
                terminalreporter.line(line)
        for error in self.errors:
            terminalreporter.line(f"error: {error}", red=True)
        if self.option.refresh_baseline:
            changed = ", ".join(map(str, self.refreshed)) or "nothing, since the run failed"
            terminalreporter.line(f"refreshed {changed}")
        elif any(verdict.mark == baselines.REGRESSION for verdict in self.verdicts):
            terminalreporter.line("warning: a regression fails the run; --refresh-baseline accepts it", red=True)
