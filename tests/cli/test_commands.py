import dataclasses
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from cann_ops_tilelang.cli import app
from cann_ops_tilelang.evaluation import cases
from cann_ops_tilelang.evaluation.case import Case, everywhere

ONE_CASE = "expand_to_mhc_forward", "--case", "tokens=1,"


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture
def wrap(monkeypatch):
    """Puts `wrapper(function, **arguments)` in the place of an operator."""

    def wrap(name, wrapper, **fields):
        operator = cases.OPERATORS[name]
        function = functools.wraps(operator.function)(lambda **arguments: wrapper(operator.function, **arguments))
        monkeypatch.setitem(cases.OPERATORS, name, dataclasses.replace(operator, function=function, **fields))

    return wrap


def copy_expected_to_results(directory):
    for path in directory.rglob("*.expected.bin"):
        shutil.copy(path, path.with_name(path.name.replace("expected", "result")))


@pytest.mark.level(1)
def test_the_documented_commands_start(python):
    script = Path(sys.executable).with_name("ops-tilelang")
    assert "golden" in subprocess.run([script, "--help"], check=True, capture_output=True, text=True).stdout
    result = python("-m", "cann_ops_tilelang", "check", *ONE_CASE)
    assert (result.returncode, result.stdout) == (0, "1 passed, 0 failed\n")


@pytest.mark.level(1)
def test_a_failure_reaches_the_status_of_the_process(python, tmp_path):
    run("golden", "generate", *ONE_CASE, "--directory", tmp_path)
    result = python("-m", "cann_ops_tilelang", "golden", "compare", "--directory", tmp_path)
    assert result.returncode == 1
    assert "output.result.bin" in result.stdout


def test_info_describes_the_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("OPS_TILELANG_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OPS_TILELANG_CPU_ISA", "portable")
    output = run("info").stdout
    assert "portable kernels" in output
    assert f"{tmp_path}: 0 entries, 0.0 MiB of at most 1024" in output
    monkeypatch.setenv("CXX", "/no/such/compiler")
    assert "unavailable: kernels need a C++ compiler" in run("info").stdout


def test_every_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert run("golden", "generate", *ONE_CASE, "--directory=~/g").exit_code == 0
    copy_expected_to_results(tmp_path / "g")
    assert run("golden", "compare", "--directory=~/g").exit_code == 0
    shutil.copy(Path(__file__).parents[1] / "stored/data/bench.json", tmp_path)
    assert run("bench", "--from-json=~/bench.json", "--plot=~/chart.svg").exit_code == 0
    assert f"{tmp_path}/w is not a readable" in run("bench", "cast_back", "--input=~/w").stderr
    assert {"bench.json", "chart.svg", "g", "~"} & set(os.listdir()) == {"bench.json", "chart.svg", "g"}


def test_a_command_learns_how_its_children_end():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    run("golden", "--help")
    assert signal.signal(signal.SIGCHLD, before) == signal.SIG_DFL


class TestCheck:
    def test_a_later_success_does_not_hide_the_first_failure(self, wrap):
        calls = []

        def fail_first(function, **arguments):
            calls.append(1)
            if len(calls) == 1:
                raise RuntimeError("it did not build")
            function(**arguments)

        wrap("expand_to_mhc_forward", fail_first, checks=[everywhere(tokens=n, hidden=128) for n in range(1, 7)])
        result = run("check", "expand_to_mhc_forward")
        assert result.exit_code == 1
        assert "RuntimeError: it did not build" in result.stdout
        assert result.stdout.endswith(
            "The first failure is expand_to_mhc_forward[tokens=1,hidden=128]\n5 passed, 1 failed\n"
        )

    def test_a_run_that_compared_nothing_fails(self):
        result = run("check", "--case", "no such label")
        assert (result.exit_code, result.stdout) == (1, "Nothing was compared.\n0 passed, 0 failed\n")

    @pytest.mark.level(1)
    def test_only_the_dtype_asked_for_is_launched(self, wrap):
        seen = set()
        wrap("dynamic_mx_quant", lambda function, **arguments: seen.add(arguments["x"].dtype) or function(**arguments))
        assert run("check", "dynamic_mx_quant", "--dtype", "bf16", "--case", "fmt=e1m2").exit_code == 0
        assert seen == {torch.bfloat16}

    def test_the_seed_reaches_the_inputs(self, wrap):
        seen = []
        wrap("expand_to_mhc_forward", lambda function, **given: seen.append(given["x"].tolist()) or function(**given))
        for seed in (1, 1, -2):
            assert run("check", *ONE_CASE, "--seed", seed).exit_code == 0
        assert seen[0] == seen[1] != seen[2]

    def test_a_back_end_may_refuse_only_beyond_its_limits(self, wrap, monkeypatch):
        def refuse(function, **arguments):
            raise NotImplementedError

        monkeypatch.setattr(Case, "is_refused_on", lambda case, on: (on, case.parameters["tokens"]) == ("ascend", 3))
        wrap("expand_to_mhc_forward", refuse, checks=[everywhere(tokens=n, hidden=128) for n in (1, 2, 3)])
        assert "2 failed, 1 skipped" in run("check", "expand_to_mhc_forward", "--backend", "ascend-sim").stdout
        assert "3 failed\n" in run("check", "expand_to_mhc_forward").stdout

    @pytest.mark.parametrize(
        ("variable", "message"),
        [
            ("CXX", "C++ compiler"),
            ("OPS_TILELANG_CPU_ISA", "OPS_TILELANG_CPU_ISA"),
            ("OPS_TILELANG_CACHE_DIR", "kernel cache"),
        ],
    )
    @pytest.mark.level(1)
    def test_a_setting_that_points_nowhere_fails_the_run(self, variable, message, python):
        result = python("-m", "cann_ops_tilelang", "check", *ONE_CASE, **{variable: "/dev/null/nowhere"})
        assert result.returncode != 0
        assert message in result.stdout + result.stderr

    def test_a_missing_device_fails_the_run(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "torch_npu", None)
        result = run("check", "--backend", "ascend")
        assert (result.exit_code, "needs torch_npu" in result.stderr) == (2, True)

    @pytest.mark.parametrize("command", [["check"], ["bench"], ["golden", "generate"]])
    def test_an_unknown_operator_is_named(self, command):
        result = run(*command, "per_blok_cast")
        assert (result.exit_code, "no operator 'per_blok_cast'" in result.stderr) == (2, True)


class TestGolden:
    def test_the_default_folder_is_the_same_from_anywhere(self, tmp_path, monkeypatch):
        monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path / "data")
        for name in ("here", "there"):
            (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / "here")
        assert run("golden", "generate", *ONE_CASE).exit_code == 0
        copy_expected_to_results(tmp_path / "data")
        monkeypatch.chdir(tmp_path / "there")
        result = run("golden", "compare")
        assert (result.exit_code, result.stdout) == (0, "1 passed, 0 failed\n")

    @pytest.mark.parametrize("text", ["source=e4m3:exact", "scales=packed-col,"])
    def test_compare_selects_what_generate_wrote(self, tmp_path, text):
        options = "per_token_cast", "--directory", tmp_path, "--case", text
        count = int(run("golden", "generate", *options).stdout.split()[0])
        run("golden", "generate", *options[:-1], "shape=1x")
        copy_expected_to_results(tmp_path)
        assert run("golden", "compare", "per_token_cast", *options).stdout == f"{count} passed, 0 failed\n"
        for manifest in tmp_path.rglob("manifest.json"):
            manifest.write_text("{")
        assert run("golden", "compare", *options).stdout.endswith(f"0 passed, {count} failed\n")

    def test_nothing_to_compare_fails(self, tmp_path):
        assert run("golden", "compare", "--directory", tmp_path).exit_code == 1
        assert run("golden", "compare", "--directory", tmp_path / "missing").exit_code == 2
        assert run("golden", "generate", "--directory", tmp_path, "--case", "no such label").exit_code == 2
        run("golden", "generate", *ONE_CASE, "--directory", tmp_path)
        copy_expected_to_results(tmp_path)
        assert run("golden", "compare", "expand_to_mhc_forward", "cast_back", "--directory", tmp_path).exit_code == 2

    def test_a_case_without_its_manifest_fails(self, tmp_path):
        run("golden", "generate", "engram_fused_weight", "--directory", tmp_path)
        copy_expected_to_results(tmp_path)
        (tmp_path / "engram_fused_weight/hidden=64/manifest.json").unlink()
        result = run("golden", "compare", "--directory", tmp_path, "--dtype", "bf16")
        assert (result.exit_code, result.stdout.endswith("3 passed, 1 failed\n")) == (1, True)

    def test_one_dtype_is_judged_without_the_others(self, tmp_path):
        run("golden", "generate", "engram_fused_weight", "--directory", tmp_path)
        copy_expected_to_results(tmp_path / "engram_fused_weight/hidden=1000,dtype=fp32")
        assert run("golden", "compare", "--directory", tmp_path, "--dtype", "fp32").exit_code == 0
        assert run("golden", "compare", "--directory", tmp_path).exit_code == 1


class TestBench:
    @pytest.mark.level(1)
    def test_json_has_consistent_figures(self):
        report = json.loads(run("bench", "engram_fused_weight", "--json").stdout)
        (row,) = report["results"]
        assert row["bytes"] == 4 * 4096 * (2 + 2 + 4)
        assert row["gigabytes_per_second"] == pytest.approx(row["bytes"] / row["microseconds"] / 1e3)
        assert min(row["share_of_copy"], row["over_eager"], row["over_compiled"]) > 0

    def test_a_wrong_result_is_not_timed(self, wrap):
        wrap("engram_fused_weight", lambda function, **arguments: function(**arguments) * 2)
        result = run("bench", "engram_fused_weight", "--quick")
        assert (result.exit_code, result.stdout, "elements differ" in result.stderr) == (1, "", True)

    def test_real_weights(self, tmp_path):
        path = tmp_path / "model.safetensors"
        matrices = {"a": torch.randn(70, 576).bfloat16(), "b": torch.randn(70, 576).bfloat16(), "norm": torch.ones(9)}
        save_file(matrices, path)
        result = run("bench", "per_block_cast", "cast_back", "engram_gate_fwd", "--quick", "--input", path)
        rows = [line.split() for line in result.stdout.splitlines() if "70x576" in line]
        assert (result.exit_code, [row[0] for row in rows]) == (0, ["per_block_cast", "cast_back"])
        assert "geometric mean" in result.stdout

    def test_unusable_weights_are_named(self, tmp_path):
        (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
        save_file({"norm": torch.ones(9)}, tmp_path / "vectors")
        for name, message in [("pointer", "not a readable"), ("missing", "not a readable"), ("vectors", "holds no")]:
            result = run("bench", "--quick", "--input", tmp_path / name)
            assert (result.exit_code, message in result.stderr) == (2, True)

    def test_a_simulator_gives_counts_and_no_times(self):
        result = run("bench", "expand_to_mhc_forward", "--quick", "--backend", "ascend-sim", "--json")
        (row,) = json.loads(result.stdout)["results"]
        assert (row["gm_read_bytes"], row["gm_written_bytes"]) == (256 * 4096 * 2, 256 * 4096 * 8)
        assert "microseconds" not in row
