"""Benchmarks as tests: fixtures that measure, and a verdict on the run against stored baselines."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest
import torch

from cann_ops_tilelang import config as settings
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.evaluation import benchmark, targets, timing
from cann_ops_tilelang.evaluation.case import Case
from cann_ops_tilelang.testing import baselines, benchmark_report
from cann_ops_tilelang.testing.items import backend_of, is_worker, stored_beside
from cann_ops_tilelang.testing.params import param_id

_PROPERTY = "benchmark_record"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ops-tilelang").addoption
    add("--run-benchmark", action="store_true", help="Do not skip the benchmarks. With -m benchmark, run only them.")
    add("--refresh-baseline", action="store_true", help="Store the results as baselines, if the run succeeds.")
    add("--benchmark-output", type=Path, metavar="PATH", help="Append a JSON line for each result to this file.")
    add("--benchmark-regression-threshold", type=float, default=0.05, help="The relative margin of a time (0.05).")
    add("--benchmark-min-delta-us", type=float, default=0.8, help="The absolute margin of a time, in µs (0.8).")
    add("--benchmark-verbose", action="store_true", help="Show each result's extras.")
    add("--legacy-table", action="store_true", help="Also show the geometric means of each kernel.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "benchmark: measures speed, and is skipped without --run-benchmark")
    if config.option.refresh_baseline and not config.option.run_benchmark:
        raise pytest.UsageError("--refresh-baseline needs --run-benchmark")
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
    item, backend = request.node, backend_of(request.node)
    if backend == "cpu" and getattr(request.config, "workerinput", {}).get("workercount", 1) > 1:
        pytest.fail("workers would compete for the cores; time the CPU without -n", pytrace=False)

    def benchmark_record(
        *,
        kernel: str,
        operation: str,
        params: Mapping[str, Any],
        time_us: float | None = None,
        bandwidth_gbs: float | None = None,
        extras: Mapping[str, Any] | None = None,
        share_of_copy: float | None = None,
        counts: Mapping[str, int] | None = None,
    ) -> None:
        params = dict(sorted(params.items()))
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
        print(f"{baselines.key(record)}: {benchmark_report.figures(record)}")
        item.user_properties.append((_PROPERTY, json.dumps(record, default=str)))

    return benchmark_record


@pytest.fixture
def benchmark_case(request: pytest.FixtureRequest, benchmark_record: Callable[..., None]) -> Callable[..., None]:
    """Give a function that checks a case of the list on a device, measures it as `bench` does, and records it."""
    backend = backend_of(request.node)

    def benchmark_case(case: Case, device: torch.device) -> None:
        if simulator := targets.simulator_of(backend):
            (case,) = benchmark.for_simulator([case])
            counts = benchmark.count_case(case, simulator)
            figures: dict[str, Any] = {"extras": {"bytes": counts.pop("bytes")}, "counts": counts}
        else:
            timed = benchmark.time_case(case, device, timing.ROUNDS, compiled=False).figures()
            figures = {
                "time_us": timed["microseconds"],
                "bandwidth_gbs": timed["gigabytes_per_second"],
                "share_of_copy": timed["share_of_copy"],
                "extras": {"speedup": round(timed["over_eager"], 2)},
            }
        benchmark_record(kernel=case.operator.name, operation="call", params=case.parameters, **figures)

    return benchmark_case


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
        self.records: dict[str, baselines.Record] = {}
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
        by_file: dict[Path, list[baselines.Record]] = {}
        for record in self.records.values():
            by_file.setdefault(self.root / record["baseline_file"], []).append(record)
        margins = baselines.Margins(self.option.benchmark_regression_threshold, self.option.benchmark_min_delta_us)
        for path, records in by_file.items():
            try:
                stored = baselines.read(path)
            except (ValueError, OSError) as error:
                self.errors.append(str(error))
            else:
                self.verdicts += [
                    baselines.judge(record, stored.get(baselines.key(record)), margins) for record in records
                ]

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
