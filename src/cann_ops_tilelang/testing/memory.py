"""Memory profiles, and the stage of a run that takes the tests that need much memory."""

import functools
import json
import os
import signal
import sys
import time
from collections.abc import Generator
from typing import Any

import pytest

from cann_ops_tilelang.evaluation.targets import DEVICE_TYPES
from cann_ops_tilelang.testing import memory_profiles
from cann_ops_tilelang.testing.items import backend_of, is_worker, path_option, select, stored_beside

_PROPERTY = "peak_memory"
_LARGE = "large_npu_mem"
_THRESHOLDS = {"npu": 15000, "cuda": 15000, "cpu": 2000}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ops-tilelang").addoption
    add("--refresh-mem", action="store_true", help="Measure the selected tests' memory, and update their profiles.")
    add("--refresh-mem-missing-only", action="store_true", help="With --refresh-mem: only tests with no profile.")
    add(
        "--npu-mem-threshold",
        type=float,
        metavar="MIB",
        help="A test above this is large: by default {npu} on a device and {cpu} on the host.".format(**_THRESHOLDS),
    )
    add(
        "--npu-mem-output", type=path_option, metavar="PATH", help="Measure, and append a JSON line for each test here."
    )
    add(
        "--npu-mem-flush-interval",
        type=float,
        default=300,
        metavar="SECONDS",
        help="How often --refresh-mem saves while it runs (300); 0 for never.",
    )
    add("--stage", choices=("ordinary", "large"), help=f"Only the tests without, or with, the marker {_LARGE}.")
    add(
        "--count-large",
        type=path_option,
        metavar="PATH",
        help="Write the number of tests with that marker to this file.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_LARGE}: needs much memory, or has no profile on a device; set by itself")
    if config.option.refresh_mem_missing_only and not config.option.refresh_mem:
        raise pytest.UsageError("--refresh-mem-missing-only needs --refresh-mem")
    if _is_measuring(config) and not is_worker(config):
        if sys.platform != "linux":
            raise pytest.UsageError("measuring memory needs Linux")
        config.pluginmanager.register(_Refresh(config))


@pytest.hookimpl(tryfirst=True)  # so that -m sees the marker
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    read = functools.cache(lambda file, kind: memory_profiles.read(config.rootpath / file, kind))
    option, peaks = config.option, {}
    for item in items:
        kind, file, test = _place(item)
        try:
            peaks[item] = peak = read(file, kind).get(test)
        except ValueError as error:
            raise pytest.UsageError(error) from error
        threshold = _THRESHOLDS[kind] if option.npu_mem_threshold is None else option.npu_mem_threshold
        # Running out of a device's memory fails the other workers' tests too, so an unknown need counts as large there.
        is_large = kind != "cpu" if peak is None else peak > threshold
        if is_large and not item.get_closest_marker("skip"):
            item.add_marker(_LARGE)
    if option.count_large:
        option.count_large.write_text(str(sum(bool(item.get_closest_marker(_LARGE)) for item in items)))
    if option.refresh_mem_missing_only:
        select(config, items, lambda item: peaks[item] is None)
    if option.stage:
        select(config, items, lambda item: bool(item.get_closest_marker(_LARGE)) == (option.stage == "large"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    if not _is_measuring(item.config):
        return (yield)
    kind, file, test = _place(item)
    peak = memory_profiles.start_measuring(kind)
    try:
        return (yield)
    finally:
        item.user_properties.append(
            (_PROPERTY, json.dumps({"test": test, f"peak_{kind}_mb": peak(), "kind": kind, "file": file}))
        )


def _is_measuring(config: pytest.Config) -> bool:
    return config.option.refresh_mem or config.option.npu_mem_output is not None


def _place(item: pytest.Item) -> tuple[str, str, str]:
    """Return the kind of memory that a test uses, its profile's file, and its name there."""
    kind = DEVICE_TYPES.get(backend_of(item), "cpu")
    return kind, stored_beside(item, f"{kind}_mem_profiles", ".json"), item.nodeid.removeprefix("tests/")


class _Refresh:
    """Gathers the peaks, which reach the controller inside each test's report."""

    def __init__(self, config: pytest.Config) -> None:
        self.option, self.root = config.option, config.rootpath
        self.failed: set[str] = set()
        self.unsaved: dict[tuple[str, str], dict[str, float]] = {}
        self.saved_at = time.monotonic()
        # With a file of raw lines, nothing is lost when the run is cut short.
        self.saves_early = self.option.npu_mem_output is None
        if self.saves_early:
            self.outer_handler = signal.signal(signal.SIGTERM, self._save_and_end)
        else:
            try:
                self.option.npu_mem_output.touch()
            except OSError as error:
                raise pytest.UsageError(f"--npu-mem-output: {error}") from error

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.failed.add(report.nodeid)
        if report.when != "teardown" or report.nodeid in self.failed:
            return
        for line in (str(value) for name, value in report.user_properties if name == _PROPERTY):
            record = json.loads(line)
            if self.option.refresh_mem:
                peaks = self.unsaved.setdefault((record["file"], record["kind"]), {})
                peaks[record["test"]] = record[f"peak_{record['kind']}_mb"]
            if self.option.npu_mem_output:
                with self.option.npu_mem_output.open("a", encoding="utf-8") as output:
                    print(line, file=output)
        if self.saves_early and 0 < self.option.npu_mem_flush_interval <= time.monotonic() - self.saved_at:
            self._save()

    def pytest_sessionfinish(self) -> None:
        self._save()

    def pytest_unconfigure(self) -> None:
        if self.saves_early:
            signal.signal(signal.SIGTERM, self.outer_handler)

    def _save(self) -> None:
        for (file, kind), peaks in list(self.unsaved.items()):
            memory_profiles.merge(self.root / file, kind, peaks)
        self.unsaved, self.saved_at = {}, time.monotonic()

    def _save_and_end(self, number: int, frame: object) -> None:
        self._save()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
