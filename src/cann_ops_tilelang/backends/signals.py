"""Keeping the process's signal handlers as the user set them, and putting off their effects."""

import ctypes
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_PATIENCE_SECONDS = 60
_SIGACTION_BYTES = 256  # more than the struct takes on any system

_libc = ctypes.CDLL(None)


@contextmanager
def preserved(numbers: Iterable[int]) -> Iterator[None]:
    """Restore these signals' handlers after the block. Unlike `signal`, this sees native ones, on any thread."""
    actions = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in numbers}
    for number, action in actions.items():
        _libc.sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in actions.items():
            _libc.sigaction(number, action, None)


@contextmanager
def postponed() -> Iterator[None]:
    """Run Python's signal handlers after the block, so that none raises in it.

    A signal that comes again after a minute is handled at once, so that a block that hangs can still be left.
    """
    if threading.current_thread() is not threading.main_thread():  # no other thread runs handlers
        yield
        return
    numbers = map(int, signal.valid_signals())
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    arrivals: dict[int, float] = {}
    is_over = False

    def note(number: int, frame: FrameType | None) -> None:
        if is_over or time.monotonic() - arrivals.setdefault(number, time.monotonic()) > _PATIENCE_SECONDS:
            arrivals.pop(number, None)
            handlers[number](number, frame)

    try:
        with preserved(handlers), ExitStack() as restoring:
            for number, handler in handlers.items():
                restoring.callback(signal.signal, number, handler)
                signal.signal(number, note)
            yield
    finally:
        is_over = True
        with ExitStack() as handling:  # it goes on after a handler that raises
            for arrived in reversed(arrivals):
                handling.callback(handlers[arrived], arrived, None)
