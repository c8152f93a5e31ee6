"""Runs that are interrupted, that share the work, and that start from the command line."""

import contextlib
import itertools
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from cann_ops_tilelang import checkpoint
from cann_ops_tilelang.cli import app

from .models import contents, edit_json, layers, load, save, shard_name

TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"


def interrupt(source, target, at=1, **options):
    def progress(shard, done, total):
        if shard == shard_name(at):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        checkpoint.quantize(source, target, "mxfp8", progress=progress, **options)


def assert_resumes(source, target, shards):
    """It writes just these shards, and the model and the errors are those of a run that was left alone."""
    written = set()
    report = checkpoint.quantize(source, target, "mxfp8", progress=lambda shard, *_: written.add(shard))
    expected = checkpoint.quantize(source, target.with_name("expected"), "mxfp8")
    assert contents(target) == contents(target.with_name("expected"))
    assert written == set(map(shard_name, shards))
    assert report.errors == pytest.approx(expected.errors)
    assert report.read_bytes == expected.read_bytes * len(shards) // 3


KILLED = """
import signal, sys
from cann_ops_tilelang import checkpoint

def progress(shard, done, total):
    if done > total / 2:
        signal.raise_signal(signal.SIGKILL)

checkpoint.quantize(*sys.argv[1:], "mxfp8", progress=progress)
"""


@pytest.mark.level(1)
def test_a_killed_run_leaves_no_model_and_resumes_to_the_same_bytes(source, target, tmp_path, python):
    assert python("-c", KILLED, source, target).returncode == -signal.SIGKILL
    assert {path.name for path in target.iterdir()} == {".unfinished", shard_name(0)}
    with pytest.raises(ValueError, match="conversion that has not finished"):
        checkpoint.dequantize(target, tmp_path / "back")
    assert_resumes(source, target, [1, 2])


def test_the_config_comes_last(source, target, monkeypatch):
    (source / "tokenizer.json").write_text("{}")
    replace = Path.replace

    def stop_at_the_config(path, new):
        if new.name == "config.json":
            raise KeyboardInterrupt
        return replace(path, new)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stop_at_the_config)
        with pytest.raises(KeyboardInterrupt):
            checkpoint.quantize(source, target, "mxfp8")
    assert set(os.listdir(target)) == {*os.listdir(source), ".unfinished"} - {"config.json"}
    assert_resumes(source, target, [])


class Killed(BaseException):
    pass


def test_a_kill_before_any_change_to_the_folder_resumes(tmp_path, monkeypatch):
    """As after SIGKILL, no later change goes through either."""
    source = save(tmp_path / "source", layers(2, (8, 32)))
    (source / "tokenizer.json").write_text("{}")
    checkpoint.quantize(source, tmp_path / "expected", "mxfp8")

    def mortal(change, budget):
        return lambda *arguments, **options: change(*arguments, **options) if next(budget, False) else throw()

    def throw():
        raise Killed

    for allowed in itertools.count():
        target, budget = tmp_path / str(allowed), itertools.repeat(True, allowed)
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            for owner, name in ((os, "rmdir"), (os, "unlink"), (Path, "unlink"), (Path, "replace"), (Path, "mkdir")):
                patch.setattr(owner, name, mortal(getattr(owner, name), budget))
            checkpoint.quantize(source, target, "mxfp8")
            break
        checkpoint.quantize(source, target, "mxfp8")
        assert contents(target) == contents(tmp_path / "expected"), allowed
    assert allowed > 20


def test_an_unfinished_job_drops_the_files_that_now_stay_behind(source, target):
    (source / ".env").write_text("secret")
    interrupt(source, target)
    edit_json(target / ".unfinished" / "job.json", lambda job: job["files"].append(".env"))
    shutil.copy(source / ".env", target)
    assert_resumes(source, target, [1, 2])


def test_a_shard_whose_source_has_changed_is_written_again(source, target):
    interrupt(source, target, at=2)
    save_file(layers()[0], source / "new")
    (source / "new").replace(source / shard_name(0))
    assert_resumes(source, target, [0, 2])


def test_a_shard_that_was_lost_or_cut_is_written_again(source, target):
    interrupt(source, target, at=2)
    (target / shard_name(0)).unlink()
    (target / shard_name(1)).write_bytes(b"")
    assert_resumes(source, target, [0, 1, 2])


def test_other_options_do_not_resume(source, target):
    interrupt(source, target)
    before = contents(target)
    for options in ({"scheme": "mxfp4"}, {"scheme": "mxfp8", "skip": "layers.0"}):
        with pytest.raises(FileExistsError, match=r"unfinished conversion .* other options"):
            checkpoint.quantize(source, target, **options)
    assert contents(target) == before


def test_a_second_run_on_the_same_target_is_refused(source, target):
    def start_another(*_):
        with pytest.raises(FileExistsError, match="another conversion is writing"):
            checkpoint.quantize(source, target, "mxfp8")

    checkpoint.quantize(source, target, "mxfp8", progress=start_another)
    assert len(load(target)) == 9


def test_the_thread_count_changes_no_byte_and_is_restored(source, tmp_path):
    for threads in (1, 3):
        torch.set_num_threads(threads)
        checkpoint.quantize(source, tmp_path / str(threads), "fp8-block")
        assert torch.get_num_threads() == threads
    assert contents(tmp_path / "1") == contents(tmp_path / "3")


TWO_RANKS = """
import datetime, os, pathlib, time, warnings
from cann_ops_tilelang import checkpoint
from cann_ops_tilelang.cli import app

shards = set()
checkpoint.quantize("source", "fp8", "fp8-block", progress=lambda shard, *_: shards.add(shard))
try:
    checkpoint.quantize("broken", "nothing", "mxfp8")
except (ValueError, RuntimeError) as error:
    pathlib.Path("rank" + os.environ["RANK"]).write_text(f"{len(shards)} {error}")

checkpoint.ranks._LATE = datetime.timedelta(milliseconds=50)
warnings.showwarning = lambda message, *_: pathlib.Path("late").write_text(str(message))
while os.environ["RANK"] == "1" and not os.path.exists("late"):
    time.sleep(0.01)
checkpoint.quantize("source", "after a wait", "fp8-block")
app(["dequantize", "fp8", "back"])
"""


@pytest.mark.level(1)
def test_two_ranks_write_the_bytes_of_one_and_fail_together(source, tmp_path, python):
    checkpoint.quantize(source, tmp_path / "one fp8", "fp8-block")
    checkpoint.dequantize(tmp_path / "one fp8", tmp_path / "one back")
    shards = layers(2)
    shards[1]["layers.1.up.weight"][0, 0] = torch.nan
    save(tmp_path / "broken", shards)
    (tmp_path / "convert.py").write_text(TWO_RANKS)
    result = python(*TORCHRUN, "convert.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for name in ("fp8", "back"):
        assert contents(tmp_path / name) == contents(tmp_path / f"one {name}")
    assert "pass distributed=False" in (tmp_path / "late").read_text()
    assert contents(tmp_path / "after a wait") == contents(tmp_path / "one fp8")
    assert result.stdout.count("3 weights converted") == 1
    assert (tmp_path / "rank0").read_text().startswith("2 rank 1 failed: layers.1.up.weight")
    assert (tmp_path / "rank1").read_text().startswith("1 layers.1.up.weight")


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_the_commands(source, target, tmp_path):
    result = run("quantize", source, target, "--scheme", "fp8-block", "--block", 32, "--skip", "0", "--skip", "1")
    assert result.exit_code == 0
    assert shard_name(2) in result.stderr
    first, sizes, bits, _, block, _, _, error = result.stdout.splitlines()
    assert first == f"{target}: 1 weights converted, and 6 modules skipped"
    assert sizes.startswith("196.7 kB -> 164.1 kB in ")
    assert (bits, block) == ("A quantized weight takes 8.03 bits.", "note: the blocks are 32 x 32")
    assert re.fullmatch(r" +2\.\d\d%  layers\.2\.up\.weight", error)

    assert run("dequantize", target, tmp_path / "back", "--dtype", "fp32").exit_code == 0
    assert load(tmp_path / "back")["layers.2.up.weight"].dtype == torch.float32

    shutil.rmtree(tmp_path / "back")
    (target / shard_name(1)).unlink()
    result = run("dequantize", target, tmp_path / "back")
    assert (result.exit_code, result.stderr) == (2, f"error: the shard {target / shard_name(1)} is missing\n")


@pytest.mark.parametrize(
    ("name", "charset", "shown"), [("run:100:[b]", "utf-8", "run:100:[b]"), ("出", "latin-1", r"\u51fa")]
)
def test_names_are_printed_as_they_are(name, charset, shown, source, tmp_path):
    result = CliRunner(charset).invoke(app, ["quantize", str(source), str(tmp_path / name), "--scheme", "mxfp8"])
    assert result.exit_code == 0
    assert result.stdout.startswith(f"{tmp_path}/{shown}: 3 weights")
