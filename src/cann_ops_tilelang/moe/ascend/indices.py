"""The kernels of `simt`, for Ascend. Choosing and sorting have no good form in vector registers."""

from typing import Any

from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.moe.arguments import Mapping
from cann_ops_tilelang.moe.simt import mapping as simt_mapping
from cann_ops_tilelang.moe.simt.threads import Run, Threads, keep
from cann_ops_tilelang.runtime import Call


class _Core(Threads):
    """A core takes its tasks in turn. The copy engine brings the next one's tile while the threads work."""

    count, pool = 512, 8192

    def plan(self, items: int, most: int, per_turn: int, cores: int) -> tuple[int, int]:
        waves = -(-items // (cores * most))
        tile = -(-items // (cores * waves))
        return tile, min(cores, -(-items // tile))

    def blocks(self, count: A.Expr) -> Any:
        # The kernels have their own barriers. TileLang would add some where only part of the threads arrive.
        T.annotate_pass_configs({"tl.disable_thread_storage_sync": True})
        return T.Kernel(count)

    def tasks(self, count: A.Expr, blocks: A.Expr, block: A.Expr) -> Any:
        return T.Persistent([count], blocks, block, group_size=1, num_stages=2)

    def running(self) -> Any:
        return T.SimtVF(threads=self.count)

    def number(self) -> A.Expr:
        return T.get_thread_binding()

    def largest(self, value: A.Expr) -> A.Expr:
        return keep(T.warp_reduce_max(value))

    def total(self, value: A.Expr) -> A.Expr:
        return keep(T.warp_reduce_sum(value))

    def staging(self, size: int, versions: int = 1) -> A.Buffer:
        return _staging(size, versions)

    def fetch(self, staging: A.Buffer, source: Run, count: A.Expr) -> Run:
        _copy(staging, source, count)
        return Run(staging)


@T.macro
def _staging(size: int, versions: int) -> A.Buffer:
    staging = T.alloc_shared((size,), "float32")
    T.annotate_buffer_versions({staging: versions})
    return staging


@T.macro
def _copy(staging: A.Buffer, source: Run, count: A.Expr) -> None:
    T.copy(source.buffer[source.first : source.first + count], staging[:count])


_THREADS = _Core()


def assign_rows(call: Call, *, topk_idx: Tensor, experts: int, alignment: int, mapping: Mapping) -> None:
    simt_mapping.launch(call, sort_slots(), topk_idx, experts, alignment, mapping)


@ascend.kernel
def sort_slots() -> A.PrimFunc:
    return simt_mapping.sort_slots(_THREADS)
