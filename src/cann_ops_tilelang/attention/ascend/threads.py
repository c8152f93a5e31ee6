"""The kernels that `tiled` has for threads. A vector core's SIMT threads take one task after another."""

from collections.abc import Callable

from cann_ops_tilelang.attention.tiled import choosing, slots
from cann_ops_tilelang.attention.tiled.threads import TALLIES, THREADS
from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T


@ascend.kernel
def prepare() -> A.PrimFunc:
    return slots.prepare(_on_threads)


@ascend.kernel
def keep_best() -> A.PrimFunc:
    return choosing.keep_best(_on_threads)


@T.macro
def _on_threads(tasks: A.Expr, cores: A.Expr, body: Callable[..., None], *operands: A.Expr) -> None:
    # The threads have their own guards and barriers.
    passes = "thread_storage_sync", "safe_memory_legalize", "loop_unswitching"
    T.annotate_pass_configs({f"tl.disable_{name}": True for name in passes})
    with T.Kernel(T.min(cores, tasks)) as core:
        tallies = T.alloc_shared(TALLIES, "int32")
        for task in T.Persistent([tasks], cores, core, group_size=1):
            with T.SimtVF(threads=THREADS):
                body(T.get_thread_binding(), tallies, task, *operands)
