"""Memory profiles and stages, through runs of pytest."""

import json
import signal
import sys
import time

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")

SIZES = """
import mmap, pathlib, pytest
def touch(mebibytes):
    with mmap.mmap(-1, mebibytes << 20) as memory:
        for page in range(0, len(memory), 4096):
            memory[page] = 1
def test_big():
    touch(int(pathlib.Path("size").read_text()))
def test_small():
    touch(1)
"""
FAILING = """
@pytest.fixture
def broken():
    yield
    raise RuntimeError
def test_fails():
    assert False
def test_fails_at_the_end(broken): pass
"""
BIG, SMALL = "quant/test_it.py::test_big", "quant/test_it.py::test_small"


@pytest.fixture
def peaks(project):
    """Gives the stored peaks of two tests, of which the first takes as many MiB as the file `size` says."""
    project.write("tests/quant/test_it.py", SIZES)
    project.write("size", "200")
    path = project.path / "tests/quant/cpu_mem_profiles/test_it.json"

    def peaks():
        return {test: entry["peak_cpu_mb"] for test, entry in json.loads(path.read_bytes()).items()}

    peaks.path = path
    return peaks


@pytest.mark.level(1)
def test_a_refresh_measures_each_test_and_never_lowers_a_peak(project, peaks):
    project.run("--refresh-mem")
    first = peaks()
    assert 190 < first[BIG] < 230
    assert first[SMALL] < 30  # although it ran after the big one
    project.write("size", "1")
    project.run("--refresh-mem", "-k", "big")
    assert peaks() == first
    project.write("size", "300")
    project.run("--refresh-mem", "-n1")
    assert peaks()[BIG] > 290


def test_failed_tests_are_not_recorded(project, peaks):
    project.write("tests/quant/test_it.py", SIZES + FAILING)
    assert project.run("--refresh-mem").ret == 1
    assert list(peaks()) == [BIG, SMALL]


def test_only_tests_that_are_known_to_be_large_come_in_the_second_stage(project, peaks):
    count = project.path / "count"
    assert project.ran("--stage=ordinary", "--count-large=count") == ["big", "small"]
    assert count.read_text() == "0"
    project.run("--refresh-mem")
    project.write("tests/quant/test_it.py", SIZES + "def test_new(): pass")
    assert project.ran("--stage=ordinary") == ["big", "new", "small"]
    assert project.ran("--stage=ordinary", "--npu-mem-threshold=100", "--count-large=count") == ["new", "small"]
    assert count.read_text() == "1"
    assert project.ran("-m", "large_npu_mem", "--npu-mem-threshold=100") == ["big"]
    assert project.ran("--refresh-mem", "--refresh-mem-missing-only") == ["new"]
    assert project.ran("--stage=large") == []
    assert project.run("--refresh-mem-missing-only").ret == pytest.ExitCode.USAGE_ERROR


def test_raw_lines_alone_change_no_profile(project, peaks):
    project.run("--npu-mem-output=raw.jsonl")
    lines = [json.loads(line) for line in (project.path / "raw.jsonl").read_text().splitlines()]
    assert [(line["test"], line["peak_cpu_mb"] > 190) for line in lines] == [(BIG, True), (SMALL, False)]
    assert not peaks.path.exists()


def test_an_npu_has_profiles_of_its_own(project, monkeypatch):
    class Npu:
        reset_peak_memory_stats, memory_allocated, max_memory_allocated = lambda: None, lambda: 2**20, lambda: 2**23

    monkeypatch.setattr("cann_ops_tilelang.testing.devices.faults", lambda backend: [])
    monkeypatch.setattr("torch.get_device_module", lambda name: Npu)
    project.write("tests/test_it.py", "import pytest\n@pytest.mark.npu\n@pytest.mark.family('mhc')\ndef test_a(): pass")
    assert project.ran("--stage=large", "--backend=ascend") == ["a"]
    project.run("--refresh-mem", "--backend=ascend")
    assert project.ran("--stage=ordinary", "--backend=ascend") == ["a"]
    stored = json.loads((project.path / "tests/mhc/npu_mem_profiles/test_it.json").read_bytes())
    assert stored == {"test_it.py::test_a": {"peak_npu_mb": 7.0}}


def test_a_profile_that_an_editor_saved_is_read_and_a_damaged_one_is_named(project, peaks):
    project.run("--refresh-mem")
    text = peaks.path.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        peaks.path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert project.ran("--stage=large", "--npu-mem-threshold=100") == ["big"]
    peaks.path.write_text(text[:-9])
    result = project.run("--refresh-mem")
    result.stderr.fnmatch_lines(["*test_it.json is not a memory profile*"])
    assert peaks.path.read_text() == text[:-9]


@pytest.mark.parametrize(("interval", "is_saved"), [("0.000001", True), ("0", False)])
def test_peaks_are_saved_while_the_run_goes_on(project, peaks, interval, is_saved):
    check = f"def test_saved(): assert pathlib.Path({str(peaks.path)!r}).exists() == {is_saved}"
    project.write("tests/quant/test_it.py", SIZES + check)
    assert project.run("--refresh-mem", f"--npu-mem-flush-interval={interval}").ret == 0


@pytest.mark.level(1)
def test_peaks_are_saved_when_the_run_is_terminated(project, peaks):
    project.write(
        "tests/quant/test_it.py", SIZES + "def test_waits(): open('waiting', 'w'); __import__('time').sleep(600)"
    )
    with project.start("--refresh-mem") as run:
        while run.poll() is None and not (project.path / "waiting").exists():
            time.sleep(0.05)
        run.terminate()
    assert (run.returncode, list(peaks())) == (-signal.SIGTERM, [BIG, SMALL])
