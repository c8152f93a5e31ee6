"""TileLang, which takes seconds to import, and so is imported only when a kernel has to be built."""

import importlib

from cann_ops_tilelang.backends import locks


def load() -> None:
    """Import TileLang. Nothing else in the package may be the first to do that."""
    with locks.tilelang:
        importlib.import_module("tilelang")
