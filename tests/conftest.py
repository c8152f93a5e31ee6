import os
import subprocess
import sys

import hypothesis
import pytest
import torch

from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.evaluation import compare, targets
from cann_ops_tilelang.testing.params import for_backend

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

ISAS = ("avx512", "avx2", "portable")


@pytest.fixture
def use_isa(monkeypatch):
    def use_isa(name):
        if name not in [instructions.name for instructions in isa.supported()]:
            pytest.skip(f"this processor does not run {name}")
        monkeypatch.setenv("OPS_TILELANG_CPU_ISA", name)
        assert isa.current().name == name

    return use_isa


@pytest.fixture(params=ISAS)
def each_isa(request, use_isa):
    use_isa(request.param)
    return request.param


@pytest.fixture(params=[*ISAS, *(for_backend(target) for target in targets.TARGETS if target != "cpu")])
def encoder_device(request, use_isa):
    """Like `device`, with the CPU once for each instruction set."""
    if request.param in ISAS:
        use_isa(request.param)
    with targets.running_on("cpu" if request.param in ISAS else request.param) as device:
        yield device


@pytest.fixture(scope="session")
def assert_same():
    """Asserts equal dtypes, shapes, strides and bytes, of two tensors or two tuples of them."""

    def assert_same(actual, expected, **options):
        if isinstance(expected, torch.Tensor):
            assert compare.mismatch(actual.cpu(), expected.cpu(), **options) is None
        elif expected is None:
            assert actual is None
        else:
            for pair in zip(actual, expected, strict=True):
                assert_same(*pair, **options)

    return assert_same


@pytest.fixture(scope="session")
def python():
    """Runs a new interpreter with these arguments and further environment variables."""

    def python(*arguments, cwd=None, **environment):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)

    return python
