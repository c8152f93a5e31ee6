"""Carrying out a plan."""

import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.checkpoint.plan import Plan
from cann_ops_tilelang.checkpoint.ranks import Ranks
from cann_ops_tilelang.checkpoint.steps import Decode, Encode, Measures, Step, measure_of, runs_of_rows, survey
from cann_ops_tilelang.checkpoint.target import Target

Progress = Callable[[str, int, int], None]

_WAITING_WORKERS = 4  # beyond one for each core, since some always wait for the disk
_MOST_WORKERS = 12  # each holds about 20 MB, and more would only wait for Python's lock


@dataclass(frozen=True)
class Report:
    """What a conversion did. Sizes are those of the tensors, in bytes."""

    source_bytes: int
    target_bytes: int
    read_bytes: int
    """The part of the source that this run converted. An interrupted run had done the rest."""
    seconds: float
    converted: int
    """The number of weights."""
    skipped: list[str]
    """The modules that the config lists as not quantized."""
    errors: dict[str, float]
    """For each weight that was quantized, `‖dequantized − weight‖ / ‖weight‖`, the largest first."""
    bits: float | None
    """What a weight that was quantized takes on average, with its scales."""
    notes: list[str]
    """What the converter decided: the block, and which linear layers stay and why."""


def convert(make_plan: Callable[[], Plan], folder: Path, progress: Progress | None, together: bool) -> Report:
    ranks = Ranks(together)
    plans: list[Plan] = []
    ranks.gather(lambda: plans.append(make_plan()))
    (plan,), start = plans, time.perf_counter()
    target = Target(folder, plan)

    def begin() -> list[str]:
        pending = claim.enter_context(target.claimed())
        copies = sorted({"".join(name.partition("/")[:2]) for name in plan.source.other_weights})
        links = plan.source.files.outside
        for kind, left_out in (("other copies of the weights", copies), ("links out of the folder", links)):
            if left_out:
                warnings.warn(
                    f"{kind} are left out: {', '.join(left_out)}", stacklevel=6
                )  # the public function's caller
        return pending

    def work() -> None:
        target.require_shared()
        _write_shards(plan, target, pending, ranks, progress)

    def finish() -> dict[str, float]:
        errors = target.errors()
        target.complete()
        return errors

    with ExitStack() as claim:
        pending = ranks.first(begin)
        ranks.gather(work)
        errors = ranks.first(finish)
    source_bytes, hidden = sum(tensor.nbytes for tensor in plan.source.tensors.values()), plan.source.files.hidden
    finished = (step for shard in plan.shards.keys() - pending for step in plan.shards[shard])
    resumed = {tensor.name: tensor.nbytes for step in finished for tensor in step.tensor.inputs}
    return Report(
        source_bytes=source_bytes,
        target_bytes=plan.target_bytes,
        read_bytes=source_bytes - sum(resumed.values()),
        seconds=time.perf_counter() - start,
        converted=sum(isinstance(step, Decode if plan.is_dequantizing else Encode) for step in plan.steps),
        skipped=plan.skipped,
        errors=dict(sorted(errors.items(), key=lambda item: -item[1])),
        bits=_bits([step for step in plan.steps if isinstance(step, Encode)]),
        notes=plan.notes + ([f"hidden files are left out: {', '.join(hidden)}"] if hidden else []),
    )


def _bits(steps: list[Encode]) -> float | None:
    count = sum(math.prod(step.tensor.shape) for step in steps)
    return 8 * sum(entry.nbytes for step in steps for entry in step.outputs) / count if count else None


def _write_shards(plan: Plan, target: Target, pending: list[str], ranks: Ranks, progress: Progress | None) -> None:
    shards = ranks.share({shard: plan.work(shard) for shard in pending})
    done, total = 0, sum(map(plan.work, shards))
    measures: Measures = {}
    for shard in shards:
        if ranks.has_failure():
            return
        squares: dict[str, list[tuple[float, float]]] = defaultdict(list)
        pieces = [(step, piece) for step in plan.shards[shard] for piece in step.pieces()]
        with target.writing(shard) as writer, worker_pool() as workers:
            measure(plan.shards[shard], workers, measures)
            futures = [(step.tensor.name, workers.submit(step.run, piece, writer, measures)) for step, piece in pieces]
            for name, future in futures:
                nbytes, sums = future.result()
                if sums is not None:
                    squares[name].append(sums)
                done += nbytes
                if progress is not None:
                    progress(shard, done, total)
        target.acknowledge(shard, {name: _relative_error(sums) for name, sums in squares.items()})


def measure(steps: list[Step], workers: ThreadPoolExecutor, measures: Measures) -> None:
    """Read once beforehand the weights that have a scale for the whole tensor, and forget those of earlier steps."""
    needed = {peer.name: peer for step in steps for peer in step.peers}
    for name in measures.keys() - needed.keys():
        del measures[name]
    weights = {name: weight for name, weight in needed.items() if name not in measures}
    futures = {
        name: [workers.submit(survey, weight, piece) for piece in runs_of_rows(weight)]
        for name, weight in weights.items()
    }
    measures.update({name: measure_of([future.result() for future in own]) for name, own in futures.items()})


@contextmanager
def worker_pool() -> Iterator[ThreadPoolExecutor]:
    """Give threads that each run kernels alone: most of a piece's time is the system's, which OpenMP would wait out."""
    threads = torch.get_num_threads()
    count = min(config.cpu_threads() + _WAITING_WORKERS, _MOST_WORKERS)
    workers = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield workers
    finally:
        workers.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the workers have changed the default of new threads too


def _relative_error(squares: list[tuple[float, float]]) -> float:
    error, energy = map(sum, zip(*squares, strict=True))
    return math.sqrt(error / energy) if energy else 0.0
