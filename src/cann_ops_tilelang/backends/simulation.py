"""The switch that sends CPU tensors through an accelerator's kernels, and the record of what then ran."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from cann_ops_tilelang import config
from cann_ops_tilelang.backends.simulator import jit

SIMULATED = ("ascend", "cuda")


@dataclass(frozen=True)
class Launch:
    """One simulated run of a kernel."""

    name: str
    source: str = field(repr=False)
    counts: Mapping[str, int]


@dataclass
class Record:
    """The kernels that ran inside one `simulate` block, in order."""

    launches: list[Launch] = field(default_factory=list)


class _OpenRecords(threading.local):
    records: tuple[Record, ...] = ()


_open = _OpenRecords()


@contextmanager
def simulate(backend: str) -> Iterator[Record]:
    """Run this thread's operators on CPU tensors in the simulator of `backend`, `"ascend"` or `"cuda"`.

    So do this thread's own functions under `tilelang.jit`, and those that it gives to `tilelang.compile`.

    The checks, tiling and generated source are those of the device. A simulator shows logic, bounds and
    synchronisation; it shows neither time nor that the vendor's compiler accepts the source.
    """
    if backend not in SIMULATED:
        raise ValueError(f"backend must be one of {SIMULATED}, got {backend!r}")
    record = Record()
    outer = config.thread_state.simulated, _open.records
    config.thread_state.simulated, _open.records = backend, (*_open.records, record)
    try:
        with jit.redirected():
            yield record
    finally:
        config.thread_state.simulated, _open.records = outer


def report(launch: Launch) -> None:
    """Add `launch` to the record of every `simulate` block that this thread is in."""
    for record in _open.records:
        record.launches.append(launch)
