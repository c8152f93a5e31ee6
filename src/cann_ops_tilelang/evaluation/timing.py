"""Timing calls against each other on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

ROUNDS = 7
_TURN_SECONDS = 0.03


def copy_of(num_bytes: int, device: torch.device) -> Callable[[], object]:
    """Return the yardstick for a call that moves `num_bytes`: a copy between two warm buffers of half as many."""
    source = torch.ones(max(num_bytes // 8, 1), dtype=torch.float32, device=device)
    return partial(torch.zeros_like(source).copy_, source)


def time_in_turns(
    calls: Mapping[str, Callable[[], object]], rounds: int, synchronize: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Return each call's median time in seconds.

    The calls take turns, so that a slow spell of the machine hits them alike. In its turn a call repeats for about
    30 ms, after one untimed run if it is shorter than that. Its result is freed within the time.
    """

    def measure(call: Callable[[], object], repeats: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name, call in calls.items():
        call()  # it may compile
        repeats[name] = int(_TURN_SECONDS / measure(call, 1)) + 1
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if repeats[name] > 1:
                call()
            samples[name].append(measure(call, repeats[name]))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
