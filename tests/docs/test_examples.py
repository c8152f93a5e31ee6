"""The examples of the README and the docs run."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import cann_ops_tilelang
from cann_ops_tilelang.cli import app
from cann_ops_tilelang.evaluation import benchmark, cases, targets

from ..checkpoint import models
from ..cli.test_commands import copy_expected_to_results
from .pages import PAGES, ROOT, blocks, tokens

TUTORIAL = "docs/adding-an-operator.md"
# The blocks of the reference are signatures, and those of the tutorial have a test of their own.
PLAIN_PAGES = [page for page in PAGES if page not in (TUTORIAL, "docs/reference.md")]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND_LINE = ("ops-tilelang", "scripts/run.sh")
PYTEST = ("pytest", "scripts/run_test.sh")


def commands(page):
    """Yield the variables, the words and the output file of each shell command. `[OPTIONAL]` parts are left out."""
    for code, _ in blocks(page, "sh"):
        for line in re.split(r"\n|&&", re.sub(r" \[.*?\]", "", code.replace("\\\n", " "))):
            words, variables = shlex.split(line, comments=True), {}
            while words and re.match(r"\w+=", words[0]):
                variables.update([words.pop(0).split("=", 1)])
            words, output = (words[:-2], words[-1]) if ">" in words else (words, None)
            if words:
                yield variables, [words[0].removeprefix(".venv/bin/"), *words[1:]], output


def has_command_line(page):
    return any(words[0] in COMMAND_LINE for _, words, _ in commands(page))


@pytest.fixture
def user_folder(tmp_path, monkeypatch):
    """A working folder with the files that the examples name. One stands in for the hub's model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("model", "SOURCE", SMALL_MODEL):
        models.save(tmp_path / name, models.layers())
    shutil.copy(tmp_path / "model" / models.shard_name(0), "model.safetensors")
    return tmp_path


def save_tokenizer(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(160)}, "0"))
    template = "{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)


def test_the_readme_restores_its_weight():
    (code, _), names = blocks("README.md", "python")[-1], {}
    exec(code, names)
    restored, weight = names["restored"][:256].float(), names["weight"][:256].float()
    assert (restored - weight).norm() < 0.04 * weight.norm()


@pytest.mark.level(1)
@pytest.mark.parametrize("page", [page for page in PLAIN_PAGES if blocks(page, "python")])
def test_python(page, user_folder, python):
    """A page's blocks are one program, in a process of its own, since they may change settings."""
    code = "\n".join(code for code, _ in blocks(page, "python"))
    if "from_pretrained" in code:
        from ..integrations import twins  # which skips without transformers

        twins.twins()[1].save_pretrained("deepseek-v4")
    if "import load" in code:
        pytest.importorskip("peft")
        pytest.importorskip("transformers", minversion="5.27")
        from ..checkpoint import architectures

        shutil.rmtree(SMALL_MODEL)
        architectures.tiny("llama").bfloat16().save_pretrained(SMALL_MODEL)
        save_tokenizer(SMALL_MODEL)
    Path("example.py").write_text(code)
    result = python("example.py")
    assert result.returncode == 0, result.stderr


@pytest.fixture
def one_case(monkeypatch):
    """Cuts each run of `check`, `golden` and `bench` to one case, which is timed once and without Inductor."""
    checks, select, time_case = cases.checks, benchmark.select, benchmark.time_case

    def first_cast(*arguments):
        return sorted(select(*arguments), key=lambda case: case.operator.family != "quant")[:1]

    monkeypatch.setattr(cases, "checks", lambda *arguments: checks(*arguments)[:1])
    monkeypatch.setattr(benchmark, "select", first_cast)
    monkeypatch.setattr(benchmark, "time_case", lambda case, device, **_: time_case(case, device, 1, False))


@pytest.mark.level(1)
@pytest.mark.usefixtures("one_case")
@pytest.mark.parametrize("page", list(filter(has_command_line, PLAIN_PAGES)))
def test_command_line(page, user_folder):
    """A device's simulator takes its place, and `warmup` only lists its kernels."""
    for variables, (program, *arguments), output in commands(page):
        if program not in COMMAND_LINE:
            continue
        arguments = [f"{word}-sim" if word in targets.DEVICE_TYPES else word for word in arguments]
        arguments = arguments or ["bench", "--quick"]
        arguments += ["--dry-run"] * (arguments[0] == "warmup")
        if "--model" in arguments:
            from ..integrations import twins  # which skips without transformers

            twins.v4_config().save_pretrained(arguments[arguments.index("--model") + 1])
        if "--plot" in arguments:
            pytest.importorskip("matplotlib")
        if arguments[:2] == ["golden", "compare"]:
            copy_expected_to_results(user_folder)
        variables.pop("OPS_TILELANG_CACHE_DIR", None)  # it may name a folder of the system
        result = CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)
        assert result.exit_code == 0, f"{arguments}: {result.output}"
        if output:
            Path(output).write_text(result.stdout)


@pytest.mark.level(2)
def test_torchrun(user_folder, python):
    (arguments,) = (words[1:] for _, words, _ in commands("docs/checkpoints.md") if words[0] == "torchrun")
    result = python("-m", "torch.distributed.run", "--local-addr=127.0.0.1", *arguments, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    assert "quantization_config" in models.read_json(user_folder / "TARGET/config.json")


@pytest.mark.sweep
def test_selections_of_tests_are_not_empty(python):
    selections = {
        (*["--run-benchmark", "-m", "benchmark"] * ("OPS_TILELANG_RUN_BENCHMARK" in variables), *arguments)
        for page in PLAIN_PAGES
        for variables, (program, *arguments), _ in commands(page)
        if program in PYTEST and arguments and "--changed-since" not in arguments
    }
    statuses = {each: python("-m", "pytest", "--collect-only", *each, cwd=ROOT).returncode for each in selections}
    assert set(statuses.values()) == {0}, statuses


def test_no_example_hides_under_another_name_of_its_language():
    languages = {token.info for page in PAGES for token in tokens(page) if token.type == "fence"}
    assert languages.isdisjoint({"py", "python3", "pycon", "bash", "shell", "console"})


def test_commands_name_files_tasks_and_options_that_exist():
    """This is all that is tried of those that install, or that run the tests or a long benchmark."""
    tasks = re.findall(r"^task_(\w+)\(", (ROOT / "scripts/run_ci.sh").read_text(), re.MULTILINE)
    for page in PAGES:
        for _, words, _ in commands(page):
            paths = [word for word in words if re.match(r"(scripts|tests|benchmarks|examples)/", word)]
            assert all((ROOT / path).exists() for path in paths), f"{page}: {words}"
            if words[0] == "scripts/run_ci.sh":
                assert set(words[1:]) <= set(tasks), f"{page}: {words}"
            elif words[0] in COMMAND_LINE and words[1:]:
                command = typer.main.get_command(app).commands[words[1]]
                command.make_context(words[1], words[2:]).close()


@pytest.mark.parametrize(
    "skipped",
    [pytest.param(PYTEST, marks=pytest.mark.level(1)), pytest.param((), marks=pytest.mark.level(2))],
    ids=["commands", "tests too"],
)
def test_the_tutorial_adds_an_operator_in_six_files(skipped, tmp_path, python):
    pytest.importorskip("griffe")
    package = shutil.copytree(Path(cann_ops_tilelang.__file__).parent, tmp_path / "src/cann_ops_tilelang")
    for name in ("docs", "examples", "scripts", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("README.md", "CONTRIBUTING.md", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    edits = {
        re.findall(r"(?:a\snew|end\sof)\s`(\S+\.py)`", text)[-1]: code for code, text in blocks(TUTORIAL, "python")
    }
    assert len(edits) == 6
    for name, code in edits.items():
        with (package / name).open("a") as file:
            file.write(f"\n\n{code}")
    for _, (program, *arguments), _ in commands(TUTORIAL):
        if program in skipped:
            continue
        module = ["-m", "cann_ops_tilelang"] if program in COMMAND_LINE else ["-m", "pytest"] * (program in PYTEST)
        options = ["--quick"] if arguments[0] == "bench" else ["--backend", "cpu"] * (program in PYTEST)
        result = python(
            *module, *arguments, *options, cwd=tmp_path, PYTHONPATH=str(package.parent), OPS_TILELANG_TEST_LEVEL="0"
        )
        assert result.returncode == 0, result.stdout + result.stderr
    assert "### `square_backward`" in (tmp_path / "docs/reference.md").read_text()
    assert '"square_forward",' in (package / "__init__.py").read_text()
