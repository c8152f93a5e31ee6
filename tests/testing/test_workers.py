"""Devices, workers and the closing summary, through runs of pytest."""

import os
import signal
import time

import psutil
import pytest

from cann_ops_tilelang.testing import devices
from cann_ops_tilelang.testing.backends import MACHINE_FAULT

# Each worker takes a test. The first fails only once the second is running, which then has ten minutes to go.
TWO = """
import os, pathlib, time, pytest
def wait_for_the_other():
    while not pathlib.Path("pid").exists():
        time.sleep(0.02)
@pytest.fixture
def broken():
    wait_for_the_other()
    raise RuntimeError("in the set-up")
{first}
def test_slow():
    pathlib.Path("pid.new").write_text(str(os.getpid()))
    os.rename("pid.new", "pid")
    time.sleep(600)
    pathlib.Path("finished").touch()
"""


def assert_the_slow_test_was_stopped(project):
    assert not (project.path / "finished").exists()
    pid = int((project.path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    "first",
    [
        pytest.param("def test_bad(): wait_for_the_other(); assert False", id="call"),
        pytest.param("def test_bad(broken): pass", id="setup", marks=pytest.mark.level(2)),
        pytest.param("def test_bad(): wait_for_the_other(); os._exit(3)", id="crash"),
    ],
)
@pytest.mark.level(1)
def test_a_failure_on_one_worker_stops_the_others(project, first):
    project.write("test_it.py", TWO.format(first=first))
    result = project.run("-n2", "-x")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*short test summary*", "* test_it.py::test_bad*"])
    assert_the_slow_test_was_stopped(project)


@pytest.mark.level(2)
def test_workers_leave_an_interrupt_to_the_controller(project):
    first = "def test_ignores(): import signal; assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN"
    project.write("test_it.py", TWO.format(first=first))
    # Started from a worker, the controller would inherit that worker's deafness.
    listen = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with project.start("-n1", start_new_session=True, **listen) as run:
        while run.poll() is None and not (project.path / "pid").exists():
            time.sleep(0.05)
        os.killpg(run.pid, signal.SIGINT)
        output = run.communicate()[0]
    assert (run.returncode, "crashed" in output, " failed" in output) == (pytest.ExitCode.INTERRUPTED, False, False)
    assert_the_slow_test_was_stopped(project)


@pytest.mark.level(2)
def test_workers_take_the_devices_in_turn(project, monkeypatch):
    monkeypatch.setattr(devices, "faults", lambda backend: [])
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "5, 7")
    # A conftest is read before any test module, and so before TileLang.
    record = "os.environ['ASCEND_RT_VISIBLE_DEVICES'], file=open(os.environ.get('PYTEST_XDIST_WORKER', 'main'), 'w')"
    project.write("conftest.py", f"import os; print({record}, end='', flush=True)")
    project.write("test_it.py", "import pytest\n@pytest.mark.npu\ndef test_it(): pass")
    assert project.ran("-n3", "--backend=ascend") == ["it"]
    assert [(project.path / f"gw{index}").read_text() for index in range(3)] == ["5", "7", "5"]


def test_the_devices_come_from_the_variable_or_npu_smi(tmp_path, monkeypatch):
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices.npus() == ["0"]
    tool = tmp_path / "npu-smi"
    tool.write_text("#!/bin/sh\nprintf '\\tTotal Count : 2\\n\\tNPU ID : 1\\n\\tChip Count : 1\\n\\tNPU ID : 12\\n'\n")
    tool.chmod(0o755)
    assert devices.npus() == ["1", "12"]
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "3")
    assert devices.npus() == ["3"]


@pytest.mark.level(1)
def test_a_device_that_does_not_start_is_reported_once_before_any_test(project, monkeypatch):
    project.write("driver/torch_npu.py", "raise RuntimeError('the device is out of order')")
    monkeypatch.setenv("PYTHONPATH", str(project.path / "driver"), prepend=os.pathsep)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4")
    project.write("test_it.py", "def test_a(device): open('ran', 'w')\ndef test_b(device): open('ran', 'w')")
    result = project.run("-n2", "--backend=ascend")
    output = result.stdout.str() + result.stderr.str()
    assert (result.ret, output.count("out of order"), (project.path / "ran").exists()) == (MACHINE_FAULT, 1, False)
    assert "A fault of the machine:\n  NPU 4 does not start" in output


def test_a_missing_compiler_is_a_fault_of_the_machine_too(project, monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    result = project.run("--backend=cpu", "--backend=ascend-sim")
    assert (result.ret, result.stderr.str().count("need a C++ compiler")) == (MACHINE_FAULT, 1)


NOISY = """
import sys, pytest
@pytest.fixture
def noisy():
    print("a.cc:1: Warning: in the set-up")
def test_a(noisy):
    for second in (1, 2):
        print(f"2026-01-01 00:00:0{second}  [TileLang:tilelang.jit:WARNING] (jit.py:3): slow path")
        print(f"[00:00:0{second}] layout.cc:9: Warning: padded", file=sys.stderr)
    print("2026-01-01 00:00:00  [TileLang:tilelang.jit:INFO] (jit.py:3): no warning here")
def test_b():
    print("kernel.cc:3:1: warning: unused")
def test_quiet(): pass
"""


def test_compiler_warnings_are_listed_once_and_fail_nothing(project, capsys):
    project.write("test_it.py", NOISY)
    result = project.run()
    capsys.readouterr()  # or this run's own summary would list them
    assert result.ret == 0
    expected = [
        "*= compiler warnings =*",
        "test_it.py::test_a",
        "  [[]TileLang:tilelang.jit:WARNING] (jit.py:3): slow path",
        "  layout.cc:9: Warning: padded",
        "test_it.py::test_b",
        "  kernel.cc:3:1: warning: unused",
        "3 warning(s) in 2 test(s)",
    ]
    result.stdout.fnmatch_lines(expected, consecutive=True)
