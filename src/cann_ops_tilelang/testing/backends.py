"""`--backend`: where tests run their kernels, and whether this machine can."""

import sys
from collections.abc import Iterator

import pytest
import torch

from cann_ops_tilelang import config as settings
from cann_ops_tilelang.evaluation import targets
from cann_ops_tilelang.testing import devices
from cann_ops_tilelang.testing.items import backend_of, is_worker, select
from cann_ops_tilelang.testing.params import for_backend

MACHINE_FAULT = 69
"""The exit status when a back end does not start. It is `EX_UNAVAILABLE`, and none of pytest's own."""


def usable_backends(config: pytest.Config) -> list[str]:
    """Return the back ends that were asked for, else all that this machine is meant to have."""
    return config.option.backend or [name for name in targets.TARGETS if not devices.lack(name)]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ops-tilelang").addoption(
        "--backend", action="append", choices=targets.TARGETS, help="Only the tests of this back end. May be repeated."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "backend(name): where the test runs its kernels; cpu, if it is not marked")
    config.addinivalue_line("markers", "family(name): the operators that the test is about, where its folder is not")
    config.addinivalue_line("markers", "npu: needs an Ascend device; the same as backend('ascend')")


@pytest.hookimpl(tryfirst=True)  # before xdist starts its workers
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if is_worker(config) or config.option.collectonly:
        return
    faults = dict.fromkeys(fault for backend in usable_backends(config) for fault in devices.faults(backend))
    if faults:
        print("A fault of the machine:", *faults, sep="\n  ", file=sys.stderr)  # pytest would print a reason twice
        pytest.exit("no test ran", MACHINE_FAULT)


def pytest_itemcollected(item: pytest.Item) -> None:
    backend = backend_of(item)
    if backend == "ascend":
        item.add_marker(pytest.mark.npu)
    if backend not in (item.config.option.backend or ()) and (reason := devices.lack(backend)):
        item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        if backend_of(item) not in targets.TARGETS:  # no --backend would ever select it
            raise pytest.UsageError(f"{item.nodeid} is marked for the unknown back end {backend_of(item)!r}")
    if config.option.backend:
        select(config, items, lambda item: backend_of(item) in config.option.backend)


@pytest.fixture(params=[for_backend(backend) for backend in targets.TARGETS])
def device(request: pytest.FixtureRequest) -> Iterator[torch.device]:
    """Run the test on each back end: send operators there, and give the device on which their tensors belong."""
    with targets.running_on(request.param) as device:
        yield device


@pytest.fixture(autouse=True)
def _default_settings() -> Iterator[None]:
    threads = torch.get_num_threads()
    settings.reset_runtime_config()
    yield
    settings.reset_runtime_config()
    torch.set_num_threads(threads)
