"""The kernels that `tiled` has for threads, with a block for each task."""

from collections.abc import Callable

from cann_ops_tilelang.attention.tiled import choosing, slots
from cann_ops_tilelang.attention.tiled.threads import TALLIES, THREADS
from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T


@cuda.kernel
def prepare() -> C.PrimFunc:
    return slots.prepare(_on_threads)


@cuda.kernel
def keep_best() -> C.PrimFunc:
    return choosing.keep_best(_on_threads)


@T.macro
def _on_threads(tasks: C.Expr, cores: C.Expr, body: Callable[..., None], *operands: C.Expr) -> None:
    with T.Kernel(tasks, threads=THREADS) as task:
        body(C.thread(), T.alloc_shared(TALLIES, "int32"), task, *operands)
