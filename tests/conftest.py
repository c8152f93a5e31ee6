import os
import runpy
import subprocess
import sys
from pathlib import Path

import hypothesis
import platformdirs
import pytest
import torch

from cann_ops_tilelang.backends import toolchain
from cann_ops_tilelang.backends.cpu import isa, launch
from cann_ops_tilelang.backends.simulation import SIMULATED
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

OTHER_ISAS = ("avx2", "portable")


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    """The tests of an accelerator's own files are its simulator's, unless they say otherwise."""
    for backend in SIMULATED:
        is_its_own = item.path.parent.name == backend or item.path.stem.endswith(f"_{backend}")
        if is_its_own and not (item.get_closest_marker("backend") or item.get_closest_marker("npu")):
            item.add_marker(pytest.mark.backend(f"{backend}-sim"))


@pytest.fixture(autouse=True)
def _no_batches(request, monkeypatch):
    """A test pays only for the kernels that it calls, and not for all that its model could."""
    if request.path.name != "test_batches.py":
        monkeypatch.setattr(launch, "_is_awaited", lambda *_: False)


@pytest.fixture
def use_isa(monkeypatch):
    def use_isa(name):
        if name not in [instructions.name for instructions in isa.supported()]:
            pytest.skip(f"this processor does not run {name}")
        monkeypatch.setenv("OPS_TILELANG_CPU_ISA", name)
        assert isa.current().name == name

    return use_isa


@pytest.fixture(params=["cpu", *OTHER_ISAS])
def each_isa(request, use_isa):
    """Runs the test with the fastest instruction set, and with each of the others."""
    if request.param != "cpu":
        use_isa(request.param)


@pytest.fixture(
    params=[
        *map(for_backend, targets.TARGETS),
        *(pytest.param(name, marks=pytest.mark.level(1)) for name in OTHER_ISAS),
    ]
)
def encoder_device(request, use_isa):
    """Like `device`, and from level 1 up with the CPU's other instruction sets."""
    if request.param in OTHER_ISAS:
        use_isa(request.param)
    with targets.running_on("cpu" if request.param in OTHER_ISAS else request.param) as device:
        yield device


@pytest.fixture(scope="session")
def assert_same():
    """Asserts equal dtypes, shapes, strides and bytes, of two tensors or two tuples of them."""

    def assert_same(actual, expected, **options):
        if isinstance(expected, torch.Tensor):
            assert compare.mismatch(compare.on_cpu(actual), compare.on_cpu(expected), **options) is None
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


@pytest.fixture(scope="session")
def tilelang_sources():
    """The folder with TileLang's tests and examples. `OPS_TILELANG_TILELANG_TESTS` names the one to fetch it into."""
    toolchain.load()  # TileLang adds to `sys.path`, which the end of a patch would undo
    scripts = Path(__file__).parents[1] / "scripts"
    folder = Path(os.environ.get("OPS_TILELANG_TILELANG_TESTS") or platformdirs.user_cache_path("ops-tilelang-tests"))
    folder.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(scripts)
        return runpy.run_path(str(scripts / "run_tilelang_tests.py"))["fetch"](folder.absolute())


@pytest.fixture
def example(tilelang_sources, monkeypatch):
    """Returns the names of a file among TileLang's examples. Its kernels use `mma.sync`, as ours do, and no `wgmma`."""

    def load(path):
        file = tilelang_sources / "examples" / path
        monkeypatch.syspath_prepend(tilelang_sources)
        monkeypatch.syspath_prepend(file.parent)
        names = runpy.run_path(str(file))
        for value in names.values():
            kernel = getattr(value, "jit_impl", value)  # an autotuner holds one
            if isinstance(kernel, sys.modules["tilelang.jit"].JITImpl):
                kernel.pass_configs = {**(kernel.pass_configs or {}), "tl.disable_wgmma": True}
        return names

    return load
