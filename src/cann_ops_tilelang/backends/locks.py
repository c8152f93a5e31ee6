"""Locks on state that the whole process shares. A fork waits for them, so no child inherits one that is held."""

import os
import threading
from contextlib import AbstractContextManager


def fork_safe() -> AbstractContextManager[object]:
    """Return a re-entrant lock that lasts as long as the process. Take no other such lock while holding it."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


tilelang = fork_safe()
"""Held while TileLang is imported, traces or compiles, none of which two threads may do at once."""
