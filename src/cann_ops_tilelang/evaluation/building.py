"""Building kernels before their first call, several at a time."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import ascend, cpu, cuda, progress
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.definition import Definition
from cann_ops_tilelang.evaluation import targets

# A process lowers one kernel at a time, which keeps this many C++ compilers busy. Another takes seconds to start.
_MOST_JOBS_IN_THREADS = 3


def why_not_cached(definition: Definition, target: str) -> str | None:
    """Return `None` if the kernel loads without compiling, else the error. No build may be running meanwhile."""
    if not config.is_compilation_allowed():
        return _prepare(definition, target)
    config.set_compilation_allowed(False)
    try:
        fault = _prepare(definition, target)
    finally:
        config.set_compilation_allowed(True)
    return fault or _prepare(definition, target)  # only this counts as a use, so that the next builds do not evict it


def build(definitions: Sequence[Definition], target: str, jobs: int) -> Iterator[tuple[Definition, str | None]]:
    """Yield each kernel when its build ends, with `None` or what went wrong. A failure stops no other build."""
    pool = _pool(target, jobs)
    try:
        builds = {pool.submit(_prepare, definition, target): definition for definition in definitions}
        for done in as_completed(builds):
            crash = done.exception()
            yield builds[done], _describe(crash) if crash else done.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _pool(target: str, jobs: int) -> Executor:
    if target == "cpu" and jobs <= _MOST_JOBS_IN_THREADS:
        return ThreadPoolExecutor(jobs)
    # They start as they are needed. A device's runtime would not survive a fork.
    return ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))


def _prepare(definition: Definition, target: str) -> str | None:
    """It takes a new `Kernel`, since one that this process has loaded says nothing about the cache."""
    try:
        with progress.counted(), targets.running_on(target) as device:
            if target == "cpu":
                cpu.Kernel(definition, isa.current())
            else:
                (ascend.Kernel if target.startswith("ascend") else cuda.Kernel)(definition).prepare(device)
    except Exception as error:  # as text, because not every error of TileLang's can leave a process
        return _describe(error)
    return None


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
