"""Python's threads, forks, and the workers of a `DataLoader`."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends import dry_run, locks
from cann_ops_tilelang.backends.cpu import memory

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")

FIRST_CALLS = """
import torch, cann_ops_tilelang as ops
from concurrent.futures import ThreadPoolExecutor
from cann_ops_tilelang.backends import dry_run
from cann_ops_tilelang.evaluation import targets

def call(target):
    output = torch.zeros(3, 4, 256)
    with targets.running_on(target):
        ops.expand_to_mhc_forward(torch.ones(3, 256), output)
    return bool(output.all())

with ThreadPoolExecutor(6) as pool:
    print(sum(pool.map(call, ["cpu", "cuda-sim", "ascend-sim"] * 2)))
"""


@pytest.fixture
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def _two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def holds_in_a_fork(condition):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # ends a child that hangs
            os._exit(0 if condition() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def round_trip(x):
    return ops.per_token_cast_back(ops.per_token_cast(x, "e4m3", 128), "bf16", 128)


@pytest.mark.level(1)
def test_first_calls_may_race_on_every_back_end(python, tmp_path):
    result = python("-c", FIRST_CALLS, OPS_TILELANG_CACHE_DIR=str(tmp_path))
    assert result.stdout == "6\n", result.stderr


@pytest.mark.usefixtures("_frequent_switches")
def test_threads_record_and_replay_their_own_calls():
    """There are more shapes than plans are kept, so plans are also dropped while others run."""
    x = torch.randn(4, 300, 128, dtype=torch.bfloat16)
    expected = round_trip(x.flatten(0, 1)).view(x.shape)

    def is_right(thread):
        counts = [rows for rows in range(1 + thread % 2, 301, 2) for _ in range(2)]
        return all(torch.equal(round_trip(x[thread, :rows]), expected[thread, :rows]) for rows in counts)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(4)))


@pytest.mark.usefixtures("_frequent_switches")
def test_no_two_threads_get_the_same_pooled_memory():
    def keeps_its_values(thread):
        for step in range(500):
            results = [memory.empty((size << 20,), torch.uint8).numpy() for size in (1 + step % 7, 2)]
            results[0][0], results[1][0] = thread, 100 + thread
            if step % 100 == thread:
                ops.release_memory()
            if (results[0][0], results[1][0]) != (thread, 100 + thread):
                return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(keeps_its_values, range(4)))


def test_a_simulation_and_a_dry_run_hold_for_their_own_thread():
    x = torch.randn(5, 128, dtype=torch.bfloat16)
    with ops.simulate("cuda") as record, dry_run.listing() as listed, ThreadPoolExecutor(1) as pool:
        result = pool.submit(round_trip, x).result()
    assert (record.launches, listed) == ([], [])
    assert torch.equal(result, round_trip(x))


@pytest.mark.usefixtures("_two_threads")
def test_both_processes_have_their_threads_after_a_fork():
    x = torch.randn(512, 4096, dtype=torch.bfloat16)
    expected = round_trip(x)
    assert holds_in_a_fork(lambda: memory.pooled_bytes() == 0 and torch.equal(round_trip(x), expected))
    assert torch.equal(round_trip(x), expected)


def test_a_fork_waits_for_a_thread_that_is_in_tilelang():
    entered, states = threading.Event(), []

    def lower():
        with locks.tilelang:
            entered.set()
            threading.Event().wait(0.1)
            states.append("lowered")

    def can_lower():
        with locks.tilelang:
            return states == ["lowered"]

    thread = threading.Thread(target=lower)
    thread.start()
    entered.wait()
    assert holds_in_a_fork(can_lower)
    thread.join()


@pytest.mark.usefixtures("_two_threads")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.level(1))])
def test_a_loaders_workers_send_pooled_results_back(start, assert_same):
    """A worker's later results take the memory of those that it has sent."""
    inputs = [torch.randn(rows, 4096, dtype=torch.bfloat16) for rows in (300, 1, 300, 300, 310, 300)]
    cast = partial(ops.per_token_cast, fmt="e4m3", num_per_channels=128)
    expected = list(map(cast, inputs))
    options = {"num_workers": 2, "multiprocessing_context": start, "timeout": 120}
    results = list(DataLoader(inputs, batch_size=None, collate_fn=cast, **options))
    assert_same(results, expected)
    assert all(data.is_shared() for data, _ in results)
