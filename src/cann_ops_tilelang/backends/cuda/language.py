"""TileLang's language for this back end. Importing this does not import TileLang."""

from typing import TYPE_CHECKING

from cann_ops_tilelang.backends.deferred import Language

__all__ = ["T"]

if TYPE_CHECKING:
    import tilelang.language as T
else:
    T = Language("tilelang.language")
