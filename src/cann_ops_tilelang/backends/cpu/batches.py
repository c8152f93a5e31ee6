"""Building at once the kernels that a model is about to call one after another.

Threads do it, so no new process has to import the user's program or PyTorch. Only one thread can be in TileLang at a
time, but two thirds of a build are the C++ compiler's.
"""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from cann_ops_tilelang.backends import progress, toolchain
from cann_ops_tilelang.backends.definition import Definition

_MOST_THREADS = 8
_SECONDS_BETWEEN_COUNTS = 5


class Batch(NamedTuple):
    """Kernels that are needed together."""

    purpose: str
    """It follows "kernels for" in a message."""
    kernels: Sequence[Definition]


forecasts: list[Callable[[Definition], Batch | None]] = []
"""Each is asked, when a call has missed the cache, for a batch that holds this kernel."""


def foreseen_with(definition: Definition) -> Batch | None:
    """Return the first batch that holds a kernel."""
    return next(filter(None, (forecast(definition) for forecast in forecasts)), None)


def build(batch: Batch, prepare: Callable[[], object], build_one: Callable[[Definition], object]) -> None:
    """Start `prepare`, and build the kernels. The first failure ends that, and is left for a call to meet again."""

    def unannounced(definition: Definition) -> None:
        with progress.counted():
            build_one(definition)

    total, start = len(batch.kernels), time.monotonic()
    progress.say(f"building {total} kernels for {batch.purpose}, which are then cached for next time")
    # Not PyTorch's thread count, which torchrun sets to one. Its ranks go through the same kernels in the same order,
    # and each is built by one of them, so together they take no more cores. One thread is usually waiting for TileLang.
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)) + 1, _MOST_THREADS), "ops-tilelang")
    try:
        pool.submit(prepare)
        toolchain.load()
        last_count = start
        for done, outcome in enumerate(as_completed([pool.submit(unannounced, each) for each in batch.kernels]), 1):
            if outcome.exception():
                break
            now = time.monotonic()
            if done == total or now - last_count >= _SECONDS_BETWEEN_COUNTS:
                progress.say(f"{done} of {total} kernels built, after {now - start:.0f} s")
                last_count = now
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C takes effect now, and what has begun is still cached
        raise
    pool.shutdown(cancel_futures=True)
