"""What a kernel needs that is written once for a block of CUDA's threads and for Ascend's SIMT threads."""

from collections.abc import Callable
from typing import Any, TypeAlias

from cann_ops_tilelang.backends.deferred import Language

Expr: TypeAlias = Any
Buffer: TypeAlias = Any
PrimFunc: TypeAlias = Any

T: Any = Language("tilelang.language.common")

THREADS = 256
TALLIES = 2, THREADS
"""The shape of the int32 memory that they share."""

OnThreads: TypeAlias = Callable[..., None]
"""A back end's macro of `(tasks, cores, body, *operands)`. Its threads run `body(thread, tallies, task, *operands)`."""
