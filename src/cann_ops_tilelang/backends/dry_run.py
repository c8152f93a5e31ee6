"""Finding the kernels that calls need, without building or running any."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cann_ops_tilelang.backends.definition import Definition


class _State(threading.local):
    wanted: list[Definition] | None = None


state = _State()


@contextmanager
def listing() -> Iterator[list[Definition]]:
    """Make this thread's launches add their kernel to the list that is yielded, and do nothing else."""
    outer = state.wanted
    wanted = state.wanted = []
    try:
        yield wanted
    finally:
        state.wanted = outer
