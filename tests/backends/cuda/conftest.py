import dataclasses
import functools
import importlib
import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda.simulator.program import Program


@pytest.fixture
def sample(monkeypatch):
    """Return a function that gives a kernel of kernels/cuda_samples.py by name."""
    monkeypatch.syspath_prepend(Path(__file__).parent / "kernels")
    samples = importlib.import_module("cuda_samples")
    kernel = functools.cache(cuda.kernel)
    return lambda name, *parameters: kernel(getattr(samples, name))(*parameters)


@pytest.fixture
def run(sample):
    """Return a function that runs `reverse_packs` on so many rows, after replacing a pattern in its source."""
    lowered = sample("reverse_packs").lowered

    def run(pattern, replacement, rows=1):
        source, count = re.subn(pattern, replacement, lowered.source)
        assert count == 1, lowered.source
        x, y = torch.arange(rows * 256.0).view(rows, 256), torch.zeros(rows, 256)
        Program(dataclasses.replace(lowered, source=source)).run([x, y, torch.zeros(rows, 2)])
        return y

    return run


@pytest.fixture
def run_body(run):
    """The same with a body of one's own, for 64 threads. It has `x` and `y` in rows of 256, `sums` and `staged`."""
    return lambda body, rows=1: run(
        r"(?s)float pack\[4\];.*\n}", f"extern __shared__ float staged[];\n{body}\n}}", rows
    )


@pytest.fixture(scope="session")
def nvcc():
    """The toolkit's compiler. Where `CI` is set, its absence is a failure."""
    home = os.environ.get("CUDA_HOME")
    found = shutil.which("nvcc", path=home and f"{home}/bin")
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the CUDA toolkit: nvcc, in CUDA_HOME or the PATH")
    return found
