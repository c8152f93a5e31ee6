"""Telling the user why a call is waiting. `OPS_TILELANG_QUIET` turns it off."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cann_ops_tilelang import config


class _State(threading.local):
    is_counted = False


_state = _State()


def say(text: str) -> None:
    """Write a line to the standard error, in one piece, so that the lines of several processes do not mix."""
    if not config.is_quiet():
        rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
        with suppress(AttributeError, OSError, ValueError):  # a daemon has no such stream, or has closed it
            sys.stderr.write(f"ops-tilelang{rank}: {text}\n")
            sys.stderr.flush()


def announce(kernel: str) -> None:
    """Say that a build starts."""
    if not _state.is_counted:
        say(f"building the kernel {kernel}, which is then cached for next time")


@contextmanager
def counted() -> Iterator[None]:
    """Leave this thread's builds unannounced, since the caller reports a count of them."""
    outer, _state.is_counted = _state.is_counted, True
    try:
        yield
    finally:
        _state.is_counted = outer
