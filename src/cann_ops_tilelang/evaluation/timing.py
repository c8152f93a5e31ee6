"""Timing calls against each other on a noisy machine."""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

Timed = Callable[[], object]

ROUNDS = 7
_TURN_SECONDS = 0.03
_MOST_ROTATED = 16
_MOST_QUEUED = 32  # calls, whose launches must all fit in a GPU's queue
_HEAD_START_CYCLES = 500_000  # for each queued call: about 250 µs


def copy_of(num_bytes: int, device: torch.device) -> Timed:
    """Return the yardstick for a call that moves `num_bytes`: a copy between two warm buffers of half as many."""
    source = torch.ones(max(num_bytes // 8, 1), dtype=torch.float32, device=device)
    return partial(torch.zeros_like(source).copy_, source)


def sets_to_rotate(num_bytes: int, device: torch.device) -> int:
    """Return how many sets of tensors a call needs, so that it finds none in a GPU's L2 cache."""
    if device.type != "cuda":
        return 1
    return min(2 * torch.cuda.get_device_properties(device).L2_cache_size // max(num_bytes, 1) + 2, _MOST_ROTATED)


def rotating(calls: Sequence[Timed]) -> Timed:
    """Return a call that makes the next of these. Results live for a round, so that their memory rotates too."""
    if len(calls) == 1:
        return calls[0]
    turns, results = itertools.cycle(calls), deque[object](maxlen=len(calls) - 1)
    return lambda: results.append(next(turns)())


def time_in_turns(calls: Mapping[str, Timed], rounds: int, device_type: str = "cpu") -> dict[str, float]:
    """Return each call's median time in seconds.

    The calls take turns, so that a slow spell of the machine hits them alike. In its turn a call repeats for about
    30 ms, after one untimed run if it is shorter than that. Its result is freed within the time.
    """
    measure = _on_gpu if device_type == "cuda" else partial(_on_host, torch.get_device_module(device_type).synchronize)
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


def _on_host(synchronize: Callable[[], None], call: Timed, repeats: int) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def _on_gpu(call: Timed, repeats: int) -> float:
    """The GPU first idles while the calls are queued, so that this is its own time and not Python's."""
    repeats = min(repeats, _MOST_QUEUED)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(repeats * _HEAD_START_CYCLES)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats
