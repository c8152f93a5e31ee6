"""Baselines and verdicts, through runs of pytest. Only one test reads a clock, and there the kernel sleeps."""

import json
import re

import pytest

from cann_ops_tilelang.evaluation import benchmark, cases
from cann_ops_tilelang.evaluation.case import Case, everywhere

RUN = "--run-benchmark"
REFRESH = RUN, "--refresh-baseline"

GIVEN = """
import json, pathlib, pytest
pytestmark = [pytest.mark.benchmark, pytest.mark.family("quant"), pytest.mark.backend("{backend}")]
@pytest.mark.parametrize("size", [2, 1])
def test_it(size, benchmark_record):
    figures = json.loads(pathlib.Path("figures").read_text())
    assert figures.pop("passes", True) or size == 2
    benchmark_record(kernel="cast", operation="call", params={{"size": size, "fmt": "e4m3"}}, **figures)
"""


@pytest.fixture
def measured(project, monkeypatch):
    """Runs two benchmarks that report the figures given."""
    monkeypatch.setattr("cann_ops_tilelang.testing.devices.faults", lambda backend: [])

    def measured(backend, *arguments, **figures):
        project.write("tests/test_speed.py", GIVEN.format(backend=backend))
        project.write("figures", json.dumps(figures))
        return project.run(f"--backend={backend}", *arguments)

    return measured


@pytest.fixture
def baseline(project):
    return project.path / "tests/quant/benchmark/test_speed.jsonl"


def marks(result):
    return [line.split()[0] for line in result.stdout.lines if "/cast/call[" in line]


def test_benchmarks_are_skipped_unless_asked_for(measured):
    measured("cpu").assert_outcomes(skipped=2)
    assert measured("cpu", "--refresh-baseline").ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize(
    ("before", "now", "options", "mark"),
    [
        (100, 104.9, [], "="),
        (100, 105.1, [], "--"),
        (100, 94.9, [], "++"),
        (2, 2.7, [], "="),  # far in proportion, but under the absolute margin
        (2, 2.9, [], "--"),
        (2, 2.7, ["--benchmark-min-delta-us=0.5"], "--"),
        (100, 109, ["--benchmark-regression-threshold=0.1"], "="),
    ],
)
def test_a_device_is_judged_by_time(measured, before, now, options, mark):
    assert marks(measured("ascend", *REFRESH, time_us=before)) == ["new"] * 2
    result = measured("ascend", RUN, *options, time_us=now)
    assert (marks(result), result.ret) == ([mark] * 2, int(mark == "--"))
    result.stdout.fnmatch_lines([f"geometric means on a5: {now / before:.3f}× the baselines*"])


@pytest.mark.parametrize(("time", "share", "mark"), [(3000, 0.8, "="), (500, 0.7, "--"), (3000, 0.9, "++")])
def test_the_cpu_is_judged_by_its_share_of_copy(measured, time, share, mark):
    measured("cpu", *REFRESH, time_us=1000, share_of_copy=0.8)
    result = measured("cpu", RUN, time_us=time, share_of_copy=share)
    assert (marks(result), result.ret) == ([mark] * 2, int(mark == "--"))


@pytest.mark.parametrize(("share", "speedup", "mark"), [(0.4, 10, "="), (0.8, 5, "="), (0.4, 20, "="), (0.6, 5, "--")])
def test_one_noisy_yardstick_is_no_regression(measured, share, speedup, mark):
    measured("cpu", *REFRESH, time_us=1000, share_of_copy=0.8, extras={"speedup": 10})
    assert marks(measured("cpu", RUN, time_us=1000, share_of_copy=share, extras={"speedup": speedup})) == [mark] * 2


@pytest.mark.parametrize(
    ("other", "share", "mark"), [("portable-99t", 0.5, "new"), ("portable-99t", 0.3, "--"), ("avx2-99t", 0.3, "new")]
)
def test_a_new_processor_is_held_to_the_baselines_of_others(measured, baseline, monkeypatch, other, share, mark):
    monkeypatch.setenv("OPS_TILELANG_CPU_ISA", "portable")
    measured("cpu", *REFRESH, time_us=1000, share_of_copy=0.8)
    baseline.write_text(re.sub(r"cpu-[^\"]*", f"cpu-other-{other}", baseline.read_text()))
    result = measured("cpu", RUN, time_us=1000, share_of_copy=share)
    assert (marks(result), result.ret) == ([mark] * 2, int(mark == "--"))


def test_baselines_may_be_required_and_must_have_the_same_counts(measured):
    required = RUN, "--require-baselines"
    assert measured("cuda-sim", *required, counts={"read": 1, "written": 1}).ret == 1
    assert measured("cuda-sim", *required, "--refresh-baseline", counts={"read": 1, "written": 1}).ret == 0
    assert measured("cuda-sim", *required, counts={"read": 1, "written": 1}).ret == 0
    assert measured("cuda-sim", *required, counts={"read": 1}).ret == 1


def test_nan_passes_neither_as_a_figure_nor_as_a_margin(measured):
    measured("ascend", RUN, time_us=float("nan")).assert_outcomes(failed=2)
    measured("cpu", RUN, time_us=1, share_of_copy=float("nan")).assert_outcomes(failed=2)
    assert measured("ascend", RUN, "--benchmark-min-delta-us=nan", time_us=1).ret == pytest.ExitCode.USAGE_ERROR


def test_a_path_may_start_at_home(measured, project):
    measured("ascend", RUN, "--benchmark-output=~/results", "--npu-mem-output=~/peaks", "-k", "nothing")
    assert {"results", "peaks"} <= {path.name for path in project.path.iterdir()}  # it is pytester's home


@pytest.mark.parametrize(("read", "issued", "mark"), [(10**6, 0, "="), (10**6 - 1, 0, "++"), (10, 1, "--")])
def test_a_simulator_is_judged_by_exact_counts(measured, read, issued, mark):
    measured("ascend-sim", *REFRESH, counts={"read": 10**6, "issued": 0})
    result = measured("ascend-sim", RUN, counts={"read": read, "issued": issued})
    assert (marks(result), result.ret) == ([mark] * 2, int(mark == "--"))


@pytest.mark.parametrize("backend", ["cpu", "ascend-sim"])
def test_a_time_alone_is_refused_where_it_means_nothing(measured, backend):
    result = measured(backend, RUN, time_us=5)
    assert result.ret == 1
    result.stdout.fnmatch_lines([f"*a result on {backend} needs*"])


def test_a_refresh_accepts_a_regression_and_keeps_other_devices(measured, baseline):
    measured("ascend-sim", *REFRESH, counts={"read": 1})
    measured("ascend", *REFRESH, time_us=1)
    assert measured("ascend", *REFRESH, time_us=50.126, extras={"speedup": 2}).ret == 0
    records = [json.loads(line) for line in baseline.read_text().splitlines()]
    assert [(record["cluster"], record["param_id"]) for record in records] == [
        (cluster, f"fmt=e4m3,size={size},") for cluster in ("a5", "ascend-sim") for size in (1, 2)
    ]
    assert records[0] == {
        "cluster": "a5",
        "kernel": "cast",
        "operation": "call",
        "params": {"fmt": "e4m3", "size": 1},
        "param_id": "fmt=e4m3,size=1,",
        "time_us": 50.13,
        "extras": {"speedup": 2},
    }


def test_each_instruction_set_has_its_own_baseline(measured, monkeypatch):
    monkeypatch.setenv("OPS_TILELANG_NUM_VECTOR_CORES", "1")
    monkeypatch.setenv("OPS_TILELANG_CPU_ISA", "portable")
    result = measured("cpu", RUN, time_us=1, share_of_copy=1)
    result.stdout.fnmatch_lines(["new *cpu-*-portable-1t/cast/call*"])


def test_a_refresh_after_a_failed_run_changes_nothing(measured, baseline):
    assert measured("ascend", *REFRESH, time_us=9, passes=False).ret == 1
    assert not baseline.exists()
    measured("ascend", *REFRESH, time_us=10)
    before = baseline.read_bytes()
    result = measured("ascend", *REFRESH, time_us=1, passes=False)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["refreshed nothing, since the run failed"])
    assert baseline.read_bytes() == before


def test_a_baseline_that_an_editor_saved_is_read(measured, baseline):
    measured("ascend", *REFRESH, time_us=10)
    baseline.write_bytes(f"{baseline.read_text()}\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert marks(measured("ascend", RUN, time_us=10)) == ["="] * 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: f"<<<<<<< HEAD\n{text}".encode(),
        lambda text: text.replace("10", "0").encode(),
        lambda text: (text + text.replace("10", "11")).encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["conflict", "zero", "twice", "utf-16"],
)
def test_a_damaged_baseline_fails_the_run_and_is_kept(measured, baseline, damage):
    measured("ascend", *REFRESH, time_us=10)
    baseline.write_bytes(damaged := damage(baseline.read_text()))
    result = measured("ascend", *REFRESH, time_us=10)
    result.stdout.fnmatch_lines(["error: *test_speed.jsonl, line ?, is not a benchmark record in UTF-8*"])
    assert (result.ret, baseline.read_bytes()) == (1, damaged)


def test_two_results_may_not_share_a_key(project):
    project.write("test_it.py", GIVEN.format(backend="ascend-sim").replace('"size": size, ', ""))
    project.write("figures", '{"counts": {"read": 1}}')
    result = project.run(*REFRESH)
    result.stdout.fnmatch_lines(["error: two results share the key*"])
    assert (result.ret, list(project.path.rglob("*.jsonl"))) == (1, [])


def test_the_further_tables(measured):
    options = "--legacy-table", "--benchmark-verbose"
    result = measured("ascend", RUN, *options, time_us=4, bandwidth_gbs=8, extras={"speedup": 3})
    result.stdout.fnmatch_lines(["new *8.0 GB/s, speedup=3", "a5/cast: 3.00× speed-up, 4.00 µs, 8.0 GB/s"])


@pytest.mark.level(2)
def test_workers_share_the_output_but_may_not_time_the_cpu(project, measured):
    project.write("tests/test_cpu.py", GIVEN.format(backend="cpu"))
    output = project.write("results.jsonl", "{}\n")
    result = measured("ascend-sim", RUN, "--backend=cpu", "-n2", f"--benchmark-output={output}", counts={"read": 1})
    result.assert_outcomes(passed=2, errors=2)
    result.stdout.fnmatch_lines(["*time the CPU without -n*"])
    sources = [json.loads(line).get("source_file") for line in output.read_text().splitlines()]
    assert sources == [None, "tests/test_speed.py", "tests/test_speed.py"]


TIMED = """
import pytest
from cann_ops_tilelang.evaluation import benchmark, cases
from cann_ops_tilelang.testing.params import for_case

@pytest.mark.benchmark
@pytest.mark.parametrize(
    ("case", "device"), [for_case(*benchmark.select(cases.operators(["engram_gate_fwd"]), True))], indirect=["device"]
)
def test_it(case, device, benchmark_case):
    benchmark_case(case, device)
"""


@pytest.mark.parametrize(
    ("stored", "times", "status"),
    [([1, 1, 1], [3, 3, 1], 0), ([1, 1, 1], [1.2, 3, 1.2], 1), ([1, 1.5, 1], [1.5], 0), ([], [3], 0), ([], [9] * 3, 1)],
    ids=["a slow spell", "a slower kernel", "a noisy baseline", "above the floor", "below the floor"],
)
def test_the_cpu_is_timed_again_before_it_fails(project, monkeypatch, stored, times, status):
    """A copy takes 1 s, and eager PyTorch 50."""
    left = [*stored, *times]
    monkeypatch.setattr(benchmark, "time_case", lambda case, *_, **__: benchmark.Timing(case, 8, left.pop(0), 1, 50))
    project.write("tests/test_speed.py", TIMED)
    if stored:
        project.run(*REFRESH)
    result = project.run(RUN)
    result.assert_outcomes(passed=1)
    assert (result.ret, left) == (status, [])


SLOWED = """
import os, time, pytest
from cann_ops_tilelang.backends.cpu.replay import _Plan
from cann_ops_tilelang.evaluation import cases
from cann_ops_tilelang.evaluation.case import Case, everywhere
from cann_ops_tilelang.testing.params import for_case

CASE = Case(cases.OPERATORS["expand_to_mhc_forward"], everywhere(tokens=1, hidden=128))

@pytest.mark.benchmark
@pytest.mark.parametrize(("case", "device"), [for_case(CASE)], indirect=["device"])
def test_it(case, device, benchmark_case, benchmark_timer, monkeypatch):
    assert benchmark_timer(lambda: time.sleep(0.002), rounds=1) >= 2000
    if os.path.exists("slow"):
        run = _Plan.run
        monkeypatch.setattr(_Plan, "run", lambda *arguments: time.sleep(0.02) or run(*arguments))
    benchmark_case(case, device)
"""


@pytest.fixture(scope="module")
def _built():
    """pytester forgets the modules that its runs import, and TileLang cannot be imported twice."""
    case = Case(cases.OPERATORS["expand_to_mhc_forward"], everywhere(tokens=1, hidden=128))
    case.operator.function(**case.arguments())


@pytest.mark.usefixtures("_built")
@pytest.mark.parametrize("has_baseline", [False, pytest.param(True, marks=pytest.mark.level(1))])
def test_a_slowed_kernel_fails_the_run(project, has_baseline):
    project.write("tests/test_speed.py", SLOWED)
    if has_baseline:
        assert project.run(*REFRESH).ret == 0
    project.write("slow", "")
    result = project.run(RUN)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["-- *cpu-*/expand_to_mhc_forward/call[[]hidden=128,tokens=1,]*", "1 regressed*"])
    assert result.ret == 1
