"""A build leaves the process as it was, and works in whatever state that is."""

import importlib.util
import os
import select
import shlex
import signal
import threading
from pathlib import Path

import pytest

import cann_ops_tilelang
from cann_ops_tilelang.backends import compiler, locks, signals, toolchain

PROGRAM = Path(__file__).with_name("first_build.py")
ODD = os.fsdecode(b"a $LIB ${ORIGIN} ~ \xff")


@pytest.mark.level(1)
def test_ctrl_c_at_each_step_with_odd_names_for_all_folders(python, tmp_path):
    folders = {name: tmp_path / ODD / name for name in ("HOME", "TMPDIR", "OPS_TILELANG_CACHE_DIR", "PYTHONPATH")}
    for folder in folders.values():
        folder.mkdir(parents=True)
    (folders["PYTHONPATH"] / "cann_ops_tilelang").symlink_to(Path(cann_ops_tilelang.__file__).parent)
    result = python(PROGRAM, "interrupted", cwd=folders["HOME"], **{name: str(path) for name, path in folders.items()})
    assert result.stdout == "[]\n", result.stderr
    assert len(list(folders["OPS_TILELANG_CACHE_DIR"].iterdir())) == 1


@pytest.mark.level(2)  # Python compiles all of PyTorch again for -OO
def test_on_a_thread_with_no_docstrings_and_no_home(python, tmp_path):
    (tmp_path / ODD).mkdir()
    unset = dict.fromkeys(("OPS_TILELANG_CACHE_DIR", "XDG_CACHE_HOME"), "")
    environment = unset | {"HOME": "/dev/null/home", "TMPDIR": str(tmp_path / ODD)}
    result = python("-OO", PROGRAM, "threaded", cwd=tmp_path, **environment)
    assert result.stdout == "[]\n", result.stderr
    result = python("-OO", "-m", "cann_ops_tilelang", "info", PYTHONIOENCODING="utf-8:strict", **environment)
    assert "\\udcff/ops-tilelang-" in result.stdout, result.stderr


def test_tilelangs_extensions_are_still_found():
    toolchain.load()
    assert importlib.util.find_spec("tilelang_pto_wrapper") is not None


@pytest.fixture
def handle():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGCHLD)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


def test_signals_wait_for_tilelang_and_none_is_lost(handle):
    steps = []
    handle(signal.SIGUSR1, lambda *_: steps.append("handled"))

    def lower():
        with locks.tilelang:
            with locks.tilelang:
                for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGINT):
                    signal.raise_signal(number)
            steps.append("lowered")

    with pytest.raises(KeyboardInterrupt):
        lower()
    assert steps == ["lowered", "handled"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_block_that_hangs_can_be_left(handle, monkeypatch):
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", -1)
    with signals.postponed(), pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def stand_in(script):
    """Return a compiler that runs this shell script, with its output file in `$out`."""
    return compiler.Compiler(("/bin/sh", "-c", f"for out; do :; done; {script}", "sh"), "")


@pytest.mark.parametrize("children", [signal.SIG_DFL, signal.SIG_IGN], ids=["waited for", "ignored"])
@pytest.mark.parametrize("script", ['echo half >"$out"; exit 1', 'echo half >"$out"; kill -9 $$', ': >"$out"', ":"])
def test_a_compiler_that_fails_is_noticed(handle, children, script, tmp_path):
    handle(signal.SIGCHLD, children)
    with pytest.raises(RuntimeError, match=r"the C\+\+ compiler failed"):
        stand_in(script).build_library([], tmp_path / "library", [])
    stand_in('echo code >"$out"').build_library([], tmp_path / "library", [])


@pytest.mark.parametrize("name", ["/no/such/compiler", "false"])
def test_a_compiler_that_does_not_run_is_named(handle, monkeypatch, name):
    handle(signal.SIGCHLD, signal.SIG_IGN)
    monkeypatch.setenv("CXX", name)
    with pytest.raises(RuntimeError, match=rf"{name}.*install g\+\+"):
        compiler.find()


def test_ctrl_c_ends_the_compilers_own_children(handle, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)

    def press_once_it_runs():
        select.select([reader], [], [], 60)
        os.read(reader, 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press_once_it_runs).start()
    with pytest.raises(KeyboardInterrupt):
        stand_in(f"(sleep 0.2; echo; sleep 600) >{shlex.quote(str(pipe))} & wait").build_library([], tmp_path / "x", [])
    assert select.select([reader], [], [], 60)[0]  # the pipe has no writer left
    assert os.read(reader, 1) == b""
    os.close(reader)
