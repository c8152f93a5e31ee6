"""Levels, seeds and filters, each through a run of pytest."""

import hashlib
import json
import subprocess

import pytest

USAGE_ERROR = pytest.ExitCode.USAGE_ERROR

LEVELS = """
import pytest
def test_core(): pass
@pytest.mark.level(1)
def test_more(): pass
@pytest.mark.level(2)
def test_full(): pass
@pytest.mark.level(1, backend="ascend-sim")
def test_each(device): pass
"""


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        (None, ["core", "each[cpu]"]),
        ("1", ["core", "each[ascend-sim]", "each[cpu]", "more"]),
        ("2", ["core", "each[ascend-sim]", "each[cpu]", "full", "more"]),
    ],
)
def test_levels_add_tests(project, monkeypatch, level, expected):
    project.write("test_it.py", LEVELS)
    if level:
        monkeypatch.setenv("OPS_TILELANG_TEST_LEVEL", level)
    assert project.ran("--backend=cpu", "--backend=ascend-sim") == expected


def test_the_tests_of_lower_levels_can_be_left_out(project, monkeypatch):
    project.write("test_it.py", LEVELS)
    monkeypatch.setenv("OPS_TILELANG_TEST_LEVEL", "1")
    assert project.ran("--from-level=1", "--backend=cpu", "--backend=ascend-sim") == ["each[ascend-sim]", "more"]


@pytest.mark.parametrize("level", ["3", "", "full", "-1"])
def test_another_level_is_refused(project, monkeypatch, level):
    monkeypatch.setenv("OPS_TILELANG_TEST_LEVEL", level)
    result = project.run()
    assert result.ret == USAGE_ERROR
    result.stderr.fnmatch_lines(["*OPS_TILELANG_TEST_LEVEL must be 0, 1 or 2*"])


SEEDED = """
import json, pathlib, random, pytest, torch
@pytest.mark.parametrize("name", "abcdef")
def test_draw(name, seed, worker_id):
    pathlib.Path(name).write_text(json.dumps([seed, random.random(), torch.rand(3).tolist()]))
    pathlib.Path(worker_id).touch()
"""


@pytest.mark.level(1)
def test_a_seed_gives_the_same_data_on_any_worker_and_in_any_order(project):
    project.write("test_it.py", SEEDED)

    def draws(*arguments):
        assert len(project.ran(*arguments)) == 6
        return [json.loads((project.path / name).read_text()) for name in "abcdef"]

    first = draws("--seed=7")
    assert len({str(draw[1:]) for draw in first}) == 6
    assert first[0][0] == 7 + int(hashlib.sha256(b"test_it.py::test_draw[a]").hexdigest(), 16) % 2**31
    assert draws("--seed=7", *(f"test_it.py::test_draw[{name}]" for name in "fedcba")) == first
    assert draws("--seed=7", "-n2") == first
    assert {"gw0", "gw1"} <= {path.name for path in project.path.iterdir()}
    assert all(one[2] != other[2] for one, other in zip(first, draws(), strict=True))
    assert draws(f"--seed={2**64 + 7}") == first


SHAPES = """
import pytest
from cann_ops_tilelang.testing.params import param_id
@pytest.mark.parametrize("name", [param_id({"fmt": fmt, "n": n, "unset": None}) for fmt in "ab" for n in (12, 128)])
def test_it(name): pass
def test_or(): pass
"""


@pytest.mark.parametrize(
    ("expressions", "expected"),
    [
        (["n=12,"], ["a12", "b12"]),
        (["fmt=a n=128"], ["a128"]),
        (["fmt=a and not n=128"], ["a12"]),
        (["fmt=a or fmt=b n=128"], ["a12", "a128", "b128"]),  # `and` binds tighter than `or`
        (["not not fmt=b"], ["b12", "b128"]),
        ([r"fmt=(a|b),n=\d{3}"], ["a128", "b128"]),
        ([r"'n=\d\d,| never' fmt=b"], ["b12"]),
        (['"or"'], ["or"]),
        (["fmt=a n=12,", "fmt=b n=128"], ["a12", "b128"]),
    ],
)
def test_the_key_filter(project, expressions, expected):
    project.write("test_it.py", SHAPES)
    names = [name if name == "or" else f"it[fmt={name[0]},n={name[1:]},]" for name in expected]
    assert project.ran(*(f"--key-filter={expression}" for expression in expressions)) == names


@pytest.mark.parametrize("expression", ["", " ", "or a", "a and", "a not", "a and or b", "(a or b)", "'a"])
def test_a_malformed_filter_is_a_usage_error(project, expression):
    result = project.run("-K", expression)
    assert result.ret == USAGE_ERROR
    result.stderr.fnmatch_lines(["*-K*"])


BACKENDS = """
import pytest, torch
from cann_ops_tilelang import config
def test_plain():
    config.set_token_alignment(3)
def test_each(device, request):
    assert config.get_token_alignment() == 128
    assert (config.thread_state.simulated == "ascend") == ("ascend-sim" in request.node.name)
@pytest.mark.npu
def test_device(): pass
"""


def test_a_back_end_selects_its_tests(project):
    project.write("test_it.py", BACKENDS)
    assert project.ran("--backend=ascend-sim") == ["each[ascend-sim]"]
    assert project.ran("--backend=cpu") == ["each[cpu]", "plain"]
    assert project.ran("--backend=cpu", "--backend=ascend-sim") == ["each[ascend-sim]", "each[cpu]", "plain"]
    assert project.run("--backend=tpu").ret == USAGE_ERROR


def test_without_a_driver_npu_tests_skip_with_the_reason(project, monkeypatch):
    monkeypatch.setattr("cann_ops_tilelang.testing.devices.has_npu_driver", lambda: False)
    project.write("test_it.py", BACKENDS)
    result = project.run("-m", "npu", "-rs")
    result.assert_outcomes(skipped=2, deselected=5)
    result.stdout.fnmatch_lines(["*needs an Ascend device*"])


class TestChangedSince:
    @pytest.fixture
    def git(self, project):
        def git(*arguments):
            identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
            subprocess.run(["git", *identity, *arguments], cwd=project.path, check=True, capture_output=True)

        project.write(".gitignore", "__pycache__/\n.hypothesis/\n")
        project.write("tests/quant/test_casts.py", "def test_quant(): pass")
        project.write(
            "tests/test_all.py", "import pytest\n@pytest.mark.family('mhc')\ndef test_mhc(): pass\ndef test_cli(): pass"
        )
        for name in ("src/ops/quant/cpu/cast.py", "src/ops/cases/mhc.py", "src/ops/runtime.py", "README.md"):
            project.write(name, name)
        git("init")
        git("add", ".")
        git("commit", "-m", "Start")
        return git

    @pytest.mark.parametrize(
        ("name", "expected"),
        [
            ("src/ops/quant/cpu/cast.py", ["quant"]),
            ("src/ops/quant/né w.py", ["quant"]),
            ("src/ops/cases/mhc.py", ["mhc"]),
            ("src/ops/runtime.py", ["cli", "mhc", "quant"]),
        ],
    )
    def test_a_change_selects_its_family_or_everything(self, project, git, name, expected):
        project.write(name, "changed")
        assert project.ran("--changed-since=HEAD") == expected
        git("add", ".")
        git("commit", "-m", "Change")
        assert project.ran("--changed-since=HEAD~") == expected

    def test_moving_shared_code_into_a_family_runs_everything(self, project, git):
        git("mv", "src/ops/runtime.py", "src/ops/quant/runtime.py")
        assert project.ran("--changed-since=HEAD") == ["cli", "mhc", "quant"]

    def test_a_change_to_the_docs_runs_nothing_and_passes(self, project, git):
        project.write("README.md", "changed")
        result = project.run("--changed-since=HEAD")
        assert (result.ret, result.parseoutcomes()) == (0, {"deselected": 3})

    def test_an_unknown_revision_is_named(self, project, git):
        result = project.run("--changed-since=no-such-branch")
        assert result.ret == USAGE_ERROR
        result.stderr.fnmatch_lines(["*--changed-since*no-such-branch*"])


@pytest.mark.parametrize("marker", ["level(3)", "backend('cuda_sim')"])
def test_a_marker_under_which_a_test_would_never_run_is_refused(project, marker):
    project.write("test_it.py", f"import pytest\n@pytest.mark.{marker}\ndef test_a(): pass")
    assert project.run("--backend=cpu").ret == pytest.ExitCode.USAGE_ERROR
