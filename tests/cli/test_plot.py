import importlib.util
import json
import math
import sys
from xml.etree import ElementTree

import pytest

from cann_ops_tilelang.evaluation import benchmark, cases, reports

from .test_commands import run

needs_matplotlib = pytest.mark.skipif(not importlib.util.find_spec("matplotlib"), reason="needs the extra `plot`")


def row(operator, share, case="tokens=8192", **ratios):
    return {"operator": operator, "case": case, "share_of_copy": share, "over_eager": 10.0, **ratios}


def report(*rows, **changes):
    versions = {"torch": "2.13.0", "tilelang": "0.1.16"}
    return {
        "backend": "cuda",
        "machine": "A & B, $9 $",
        "versions": versions,
        "results": rows,
        "failures": {},
    } | changes


def save(path, *rows, encoding="utf-8", **changes):
    path.write_text(json.dumps(report(*rows, **changes)), encoding=encoding)
    return path


def texts(path):
    return [element.text for element in ElementTree.parse(path).iterfind(".//{*}text")]


@pytest.fixture
def timed(monkeypatch):
    """Gives the cases that were timed, by a clock under which a case's share of copy falls with its label's length."""
    timed = []

    def time_case(case, *_, **__):
        timed.append(case)
        return benchmark.Timing(case, 100, len(case.label), 20.0, 400.0, 90.0)

    monkeypatch.setattr(benchmark, "time_case", time_case)
    return timed


def test_a_rival_that_ran_some_cases_keeps_its_ratio():
    rows = row("cast_back", 0.25, over_tile_kernels=0.5), row("cast_back", 1.0, "tokens=4096", over_tile_kernels=None)
    expected = {"ops-tilelang": 0.5, "TileKernels": 1.0, "eager PyTorch": 0.05}
    assert reports.shares_by_operator(report(*rows)) == {"cast_back": pytest.approx(expected)}


def test_the_means_are_those_of_the_table(timed):
    printed = json.loads(run("bench", "--json").stdout)
    by_operator, means = reports.shares_by_operator(printed), printed["geometric_means"]
    assert list(by_operator) == [operator.name for operator in cases.operators() if operator.streaming]
    unmarked = [{name: each[name] for name in each if name != "headline"} for each in printed["results"]]
    assert reports.shares_by_operator(report(*unmarked)) == by_operator
    drawn = reports.mean_of(list(by_operator.values()))
    assert drawn["ops-tilelang"] == pytest.approx(means["share_of_copy"])
    assert drawn["ops-tilelang"] / drawn["compiled PyTorch"] == pytest.approx(means["over_compiled"])


def test_a_later_report_replaces_results_and_failures(tmp_path):
    first = save(tmp_path / "a", row("cast_back", 0.1), row("per_block_cast", 0.2), failures={"x[tokens=8192]": []})
    failures = {"per_block_cast[tokens=8192]": ["wrong"]}
    second = save(tmp_path / "b", row("cast_back", 0.9), row("x", 0.3), failures=failures, encoding="utf-16")
    merged = reports.read([first, second])
    assert (merged["results"], merged["failures"]) == ([row("cast_back", 0.9), row("x", 0.3)], failures)


@needs_matplotlib
def test_a_saved_report_gives_the_chart_of_its_run(timed, tmp_path):
    result = run("bench", "cast_back", "engram_gate_fwd", "--json", "--plot", tmp_path / "run.svg")
    (tmp_path / "report.json").write_text(result.stdout)
    timed.clear()
    assert run("bench", "--from-json", tmp_path / "report.json", "--plot", tmp_path / "saved.svg").exit_code == 0
    assert ((tmp_path / "run.svg").read_bytes(), timed) == ((tmp_path / "saved.svg").read_bytes(), [])
    shown = texts(tmp_path / "run.svg")
    assert {json.loads(result.stdout)["machine"], "cast_back", "compiled PyTorch"} <= set(shown)
    assert "TileKernels" not in shown


@needs_matplotlib
def test_the_chart_has_the_machine_the_figures_and_the_failures(tmp_path):
    rows = row("cast_back", 0.81, over_tile_kernels=1.1), row("engram_gate_fwd", 0.49), row("engram_hash", 0.07)
    saved = save(tmp_path / "report.json", *rows, failures={"per_block_cast[]": ["wrong"]})
    assert run("bench", "--from-json", saved, "--plot", tmp_path / "chart.svg").exit_code == 0
    shown = texts(tmp_path / "chart.svg")
    assert {"A & B, $9 $", "81%", "49%", "63%", "TileKernels", "eager PyTorch"} <= set(shown)
    assert "engram_hash" not in shown
    assert any("left out: 1" in text for text in shown)


@needs_matplotlib
def test_one_operator_as_png(tmp_path):
    run("bench", "--from-json", save(tmp_path / "report", row("cast_back", 0.8)), "--plot", tmp_path / "chart.PNG")
    assert (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--plot chart.txt", "must end in .svg"),
        ("--plot missing/chart.svg", "cannot write"),
        ("--plot folder.svg", "is a folder"),
        ("--plot chart.svg", "needs matplotlib"),
        ("--plot chart.svg --backend cuda-sim", "needs times"),
        ("--plot chart.svg engram_hash", "needs times"),
        ("--from-json report.json", "needs --plot"),
        ("--from-json report.json --plot chart.svg --quick", "needs --plot"),
    ],
)
def test_a_chart_that_cannot_be_is_refused_before_measuring(arguments, message, timed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    (tmp_path / "folder.svg").mkdir()
    result = run("bench", *arguments.split())
    assert (result.exit_code, message in result.stderr, timed) == (2, True, [])
    assert [path.name for path in tmp_path.iterdir()] == ["folder.svg"]


@needs_matplotlib
@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(None, "No such file", id="missing"),
        pytest.param("", "not a report", id="empty"),
        pytest.param("[]", "not a report", id="list"),
        pytest.param(json.dumps(report(row("cast_back", "0.5"))), "not a report", id="text"),
        pytest.param(json.dumps(report(row("cast_back", math.nan))), "is nan", id="nan"),
        pytest.param(json.dumps(report(machine="another")), "is from another", id="machine"),
        pytest.param(json.dumps(report({"operator": "cast_back", "case": ""})), "nothing to draw", id="counts"),
    ],
)
def test_a_bad_report_leaves_the_old_chart(content, message, tmp_path):
    good, bad, chart = save(tmp_path / "good"), tmp_path / "bad", tmp_path / "chart.svg"
    chart.write_text("old")
    if content is not None:
        bad.write_text(content)
    result = run("bench", "--from-json", good, "--from-json", bad, "--plot", chart)
    assert (result.exit_code, message in result.stderr, chart.read_text()) == (2, True, "old")
