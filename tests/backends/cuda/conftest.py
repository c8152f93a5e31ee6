import functools
import importlib
import os
import shutil
from pathlib import Path

import pytest

from cann_ops_tilelang.backends import cuda


@pytest.fixture
def sample(monkeypatch):
    """Return a function that gives a kernel of kernels/cuda_samples.py by name."""
    monkeypatch.syspath_prepend(Path(__file__).parent / "kernels")
    samples = importlib.import_module("cuda_samples")
    kernel = functools.cache(cuda.kernel)
    return lambda name, *parameters: kernel(getattr(samples, name))(*parameters)


@pytest.fixture(scope="session")
def nvcc():
    """The toolkit's compiler. Where `CI` is set, its absence is a failure."""
    home = os.environ.get("CUDA_HOME")
    found = shutil.which("nvcc", path=home and f"{home}/bin")
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the CUDA toolkit: nvcc, in CUDA_HOME or the PATH")
    return found
