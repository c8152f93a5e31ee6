"""Locks on state that the whole process shares. A fork waits for them, so no child inherits one that is held."""

import os
import threading
from contextlib import AbstractContextManager, ExitStack

from cann_ops_tilelang.backends import signals


def fork_safe() -> AbstractContextManager[object]:
    """Return a re-entrant lock that lasts as long as the process. Take no other such lock while holding it."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class _UninterruptedLock:
    """A `fork_safe` lock. Ctrl-C takes effect when it is released."""

    def __init__(self) -> None:
        self._lock = fork_safe()
        self._holds: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as hold:
            hold.enter_context(signals.postponed())
            hold.enter_context(self._lock)
            self._holds.append(hold.pop_all())

    def __exit__(self, *error: object) -> None:
        self._holds.pop().close()


tilelang = _UninterruptedLock()
"""Held while TileLang is imported, traces or compiles. Two threads may not do that at once, and an exception in the
middle would leave its native registries and its stacks of scopes half filled for the rest of the process."""
