"""What xdist leaves to do: a device for each worker, and stopping all of them at a failure."""

import os
import signal
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any

import psutil
import pytest

from cann_ops_tilelang.testing import devices
from cann_ops_tilelang.testing.backends import usable_backends
from cann_ops_tilelang.testing.items import is_worker


class _Controller:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.workers: list[psutil.Process] = []
        self.failed: list[str] = []

    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        # Through the worker's environment, so that it holds before PyTorch and TileLang are imported.
        found = {name: devices.of(name) for name in usable_backends(self.config) if name in devices.VISIBLE}
        for index, spec in enumerate(specs):
            # Workers share the cores, so an idle OpenMP thread must not spin on one.
            spec.env["OMP_WAIT_POLICY"] = os.environ.get("OMP_WAIT_POLICY", "PASSIVE")
            for backend, names in found.items():
                spec.env[devices.VISIBLE[backend]] = names[index % len(names)]

    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        if gateway.spec.popen:  # a process of this machine
            self.workers.append(psutil.Process(gateway.remote_exec("import os; channel.send(os.getpid())").receive()))

    @pytest.hookimpl(wrapper=True)  # so that the terminal has the report, and its summary names the test
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        yield
        if report.failed:
            self.failed.append(report.nodeid)
            # xdist would wait for each worker's running and queued tests, which may take minutes.
            if len(self.failed) == self.config.option.maxfail:
                self._kill_workers()
                pytest.exit(f"stopped all workers at the failure of {report.nodeid}", pytest.ExitCode.TESTS_FAILED)

    def pytest_keyboard_interrupt(self) -> None:
        self._kill_workers()

    def _kill_workers(self) -> None:
        for worker in self.workers:
            with suppress(psutil.NoSuchProcess):
                for process in [worker, *worker.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def pytest_configure(config: pytest.Config) -> None:
    if is_worker(config):
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the controller handles it
    elif config.getoption("dist", "no") != "no":
        config.pluginmanager.register(_Controller(config))
