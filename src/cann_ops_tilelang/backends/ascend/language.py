"""TileLang's language for this back end, and its SIMD instructions. Importing this does not import TileLang."""

from typing import TYPE_CHECKING

from cann_ops_tilelang.backends.deferred import Deferred, Language

__all__ = ["S", "T"]

if TYPE_CHECKING:
    import tilelang.ascend.language as T
    from tilelang.ascend.language import simd as S
else:
    T = Language("tilelang.ascend.language")
    S = Deferred("tilelang.ascend.language:simd")
