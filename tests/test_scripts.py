"""The scripts' control flow, with stand-ins for the tools that they call."""

import os
import subprocess
from pathlib import Path

import pytest

from cann_ops_tilelang.evaluation import cases

SCRIPTS = Path(__file__).parents[1] / "scripts"

# It logs each call, and exits with the status that STATUSES gives to the first pattern that the call matches.
TOOL = """#!/bin/bash
call="$(basename "$0") $* target=${TILELANG_DEFAULT_TARGET:-}"
echo "$call" >>"$CALLS"
[[ $call =~ --count-large=([^ ]+) ]] && echo "${LARGE_TESTS:-1}" >"${BASH_REMATCH[1]}"
for rule in $STATUSES; do [[ $call =~ ${rule%=*} ]] && exit "${rule##*=}"; done
exit 0
"""

pytestmark = pytest.mark.skipif(os.path.exists("/dev/davinci_manager"), reason="the scripts would ask for devices")


@pytest.fixture
def script(tmp_path):
    for name in ("python", "ruff", "mypy", "git", "clang-format", "twine"):
        (tmp_path / name).write_text(TOOL)
        (tmp_path / name).chmod(0o755)
    calls = tmp_path / "calls"

    def script(name, *arguments, statuses="", **variables):
        calls.write_text("")
        environment = {"PATH": f"{tmp_path}:{os.defpath}", "OPS_TILELANG_NO_VENV": "1", "CALLS": str(calls)}
        command = [SCRIPTS / name, *arguments]
        run = subprocess.run(command, env=environment | variables | {"STATUSES": statuses}, cwd=tmp_path)
        return run.returncode, calls.read_text().splitlines()

    return script


@pytest.mark.parametrize("name", ["run_test.sh", "run_tests.sh"])
@pytest.mark.parametrize(
    ("statuses", "status", "stages"),
    [
        ("", 0, 2),
        ("ordinary=5", 0, 2),
        ("stage.large=5", 0, 2),
        ("stage=5", 5, 2),
        ("ordinary=1", 1, 1),
        ("stage.large=69", 69, 2),
    ],
)
def test_one_stage_may_be_empty_and_none_may_fail(script, name, statuses, status, stages):
    returned, calls = script(name, "-K", "a b", statuses=statuses)
    assert (returned, len(calls)) == (status, stages)
    assert all(" -x " in call and " -K a b " in call for call in calls)


def test_without_large_tests_there_is_no_second_stage(script):
    status, (call,) = script("run_test.sh", LARGE_TESTS="0")
    assert (status, "--stage ordinary" in call) == (0, True)
    assert script("run_test.sh", LARGE_TESTS="0", statuses="ordinary=5")[0] == 5


@pytest.mark.parametrize(
    "failing", ["ruff.check", "ruff.format", "git", "clang-format", "mypy", "ordinary", "stage.large"]
)
@pytest.mark.parametrize("command", [["check.sh"], ["run_ci.sh", "lint", "cpu"], ["../.ci/run"]], ids=" ".join)
def test_any_failing_stage_fails_the_whole(script, command, failing):
    status, calls = script(*command, statuses=f"{failing}=1")
    assert status != 0
    assert not any("--run-benchmark" in call for call in calls)


@pytest.mark.parametrize("task", ["cpu", "simulators"])
def test_the_counts_guard_the_task(task, script):
    assert script("run_ci.sh", task)[0] == 0
    assert script("run_ci.sh", task, statuses="run-benchmark.*ascend-sim=1")[0] == 1


def test_the_npu_task_checks_and_times_the_products_first_and_runs_under_both_targets(script):
    status, (first, bench, rest, pto) = script("run_ci.sh", OPS_TILELANG_CI_TASK="npu", LARGE_TESTS="0")
    assert (status, "-K _linear|" in first, "-K not _linear|" in rest, "-K" in pto) == (0, True, True, False)
    assert "bench --backend ascend quantized_linear " in bench
    assert [call.split()[-1] for call in (first, bench, rest, pto)] == ["target=auto"] * 3 + ["target=pto"]
    assert [script("run_ci.sh", "npu", statuses=f"{stage}=1")[0] for stage in ("auto", "ascend.quant", "pto")] == [
        1
    ] * 3


def test_the_gpu_task_checks_and_times_the_products_first(script):
    status, calls = script("run_ci.sh", "gpu", OPS_TILELANG_NO_VENV="0")
    first, rest = (number for number, call in enumerate(calls) if "pytest" in call)
    assert (status, first, "cuda -K _linear|" in calls[0], "cuda -K not _linear|" in calls[rest]) == (0, 0, True, True)
    (timed,) = (call for call in calls[:rest] if "bench" in call and "quantized_linear " in call and "indexer" in call)
    named = {each.name for each in cases.operators(timed.split()[8:-1]) if "cuda" in each.backends}
    assert named >= {each.name for each in cases.operators() if each.family == "linear" and "cuda" in each.backends}
    assert "bench --backend cuda --tokens 8192" in calls[-1]
    assert [script("run_ci.sh", "gpu", statuses=f"{stage}=1")[0] for stage in ("pytest", "tokens")] == [1, 1]


def test_the_benchmark_task_runs_only_benchmarks(script):
    status, (call,) = script("run_ci.sh", "benchmark", statuses="pytest=1")
    assert (status, "--run-benchmark -m benchmark" in call) == (1, True)


def test_the_lowest_task_installs_and_then_tests(script):
    status, (install, tests) = script("run_ci.sh", "lowest", statuses="pytest=1")
    assert (status, "lowest.txt" in install, "tests/cli" in tests) == (1, True, True)


def test_an_unknown_task_runs_nothing(script):
    assert script("run_ci.sh", "lint", "tpu") == (2, [])
