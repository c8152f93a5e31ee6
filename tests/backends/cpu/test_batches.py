"""Building several kernels when a call misses one. Their builds are mocks here."""

import os
import signal
import threading

import pytest

from cann_ops_tilelang.backends import cache, progress, toolchain
from cann_ops_tilelang.backends.cpu import batches, headers, isa, launch
from cann_ops_tilelang.backends.definition import Definition

KERNELS = [Definition("cann_ops_tilelang.engram.cpu.engram_fused_weight", "fused_weight", (n,)) for n in range(40)]


@pytest.fixture(autouse=True)
def _surroundings(monkeypatch):
    monkeypatch.setattr(toolchain, "load", lambda: None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    for name in ("RANK", "OPS_TILELANG_QUIET"):
        monkeypatch.delenv(name, raising=False)


def test_builds_overlap_and_are_counted_instead_of_announced(capfd, monkeypatch):
    monkeypatch.setattr(batches, "_SECONDS_BETWEEN_COUNTS", 3600)
    together = threading.Barrier(3, timeout=60)

    def build_one(kernel):
        progress.announce("it")
        together.wait()

    batches.build(batches.Batch("Net", KERNELS[:6]), lambda: None, build_one)
    out, err = capfd.readouterr()
    first, last = err.splitlines()
    assert (out, first) == ("", "ops-tilelang: building 6 kernels for Net, which are then cached for next time")
    assert last.startswith("ops-tilelang: 6 of 6 kernels built, after ")


def test_a_failure_ends_a_batch_without_an_error():
    started = []

    def build_one(kernel):
        started.append(kernel)
        if kernel == KERNELS[0]:
            raise RuntimeError("no space")
        threading.Event().wait(0.2)

    batches.build(batches.Batch("Net", KERNELS), lambda: None, build_one)
    assert len(started) < len(KERNELS)


def test_ctrl_c_waits_for_no_build_and_starts_no_other():
    threads, is_over = [], threading.Event()

    def build_one(kernel):
        threads.append(threading.current_thread())
        if kernel == KERNELS[2]:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        is_over.wait(60)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            batches.build(batches.Batch("Net", KERNELS), lambda: None, build_one)
        assert all(thread.is_alive() for thread in threads)
    finally:
        signal.signal(signal.SIGINT, handler)
        is_over.set()
    for thread in threads:
        thread.join()
    assert len(threads) <= 3


class TestAMiss:
    @pytest.fixture(autouse=True)
    def _mocks(self, monkeypatch, tmp_path):
        self.asked, self.built = [], []

        def forecast(kernel):
            self.asked.append(kernel)
            return batches.Batch("Net", KERNELS[:4]) if kernel in KERNELS[:4] else None

        def fetch(kernel, instructions):
            def build(folder):
                (folder / "kernel.so").write_text("code")
                self.built.append(kernel)

            return cache.fetch(*launch._identity(kernel, instructions), build)

        def load(kernel, instructions):
            with fetch(kernel, instructions):
                pass

        monkeypatch.setenv("OPS_TILELANG_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setattr(batches, "forecasts", [forecast])
        monkeypatch.setattr(headers, "precompile", lambda *_: None)
        for name, value in {"_fetch": fetch, "Kernel": load, "_batched": set()}.items():
            monkeypatch.setattr(launch, name, value)

    def call(self, *numbers):
        for number in numbers:
            launch._load.__wrapped__(KERNELS[number], isa.current())

    def test_builds_the_rest_of_its_batch_and_a_hit_asks_for_none(self, capfd):
        launch.Kernel(KERNELS[3], isa.current())
        self.call(3, 1)
        assert sorted(map(KERNELS.index, self.built)) == [0, 1, 2, 3]
        assert "building 3 kernels for Net" in capfd.readouterr().err
        launch._batched.clear()
        self.call(0, 1, 2, 3)
        assert self.asked == [KERNELS[1]]

    def test_outside_every_batch_builds_only_itself(self):
        self.call(9)
        assert self.built == [KERNELS[9]]

    def test_starts_one_batch_even_if_the_cache_keeps_nothing(self, monkeypatch):
        monkeypatch.setenv("OPS_TILELANG_CACHE_LIMIT_MIB", "0.00001")
        self.call(0, 1, 2, 3)
        assert self.asked == [KERNELS[0]]

    def test_is_only_an_error_if_nothing_can_be_built(self, monkeypatch, tmp_path):
        monkeypatch.setenv("OPS_TILELANG_NO_COMPILE", "1")
        with pytest.raises(cache.CompilationRefused):
            self.call(0)
        monkeypatch.delenv("OPS_TILELANG_NO_COMPILE")
        (tmp_path / "cache").write_text("a file")
        with pytest.raises(RuntimeError, match="cannot write to the kernel cache"):
            self.call(0)
        assert self.asked == []
