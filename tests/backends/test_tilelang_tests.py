"""scripts/run_tilelang_tests.py, on a suite of our own in place of TileLang's."""

import importlib.metadata
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/run_tilelang_tests.py"
SUITE = """
import pytest, tilelang, tilelang.testing, torch
import tilelang.language as T

def fill(step):
    @T.prim_func
    def fill(y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            y[T.get_thread_binding() // step] = T.get_thread_binding()
    return tilelang.compile(fill, out_idx=0)

@tilelang.testing.requires_cuda
@pytest.mark.parametrize("step", [pytest.param(0, marks=pytest.mark.skip), 1, 2])
def test_right(step):
    assert torch.equal(fill(step)(), torch.arange(32, device="cuda").int())

def test_race():
    fill(2)()

def test_endless():
    fill(1)
    while True:
        pass

def test_no_kernel():
    pass

@tilelang.testing.requires_cuda_compute_version_ge(10)
def test_newer_device():
    pass
"""


@pytest.mark.level(2)
@pytest.mark.backend("cuda-sim")
def test_the_rate_counts_the_tests_that_build_a_kernel(tmp_path, python):
    root = tmp_path / f"tilelang-{importlib.metadata.version('tilelang')}"
    root.mkdir()
    (root / "test_own.py").write_text(SUITE)
    result = python(str(SCRIPT), "cuda", "test_own.py", "--folder", str(tmp_path), "--seconds", "5")
    assert result.returncode == 0, result.stderr
    for line in [
        "passed test_own.py::test_right[1]",
        "5 test functions: 1 skip themselves",
        "Of those that build a kernel, 1 of 3",
        "Of those that also launch one, 1 of 2",
        "test_race race: thread 1 writes y[0]",
        "test_endless too large: over 5 s",
    ]:
        assert line in result.stdout
