"""The kernels of `simt`, for CUDA."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.moe.arguments import Mapping
from cann_ops_tilelang.moe.simt import mapping as simt_mapping
from cann_ops_tilelang.moe.simt.threads import Run, Threads
from cann_ops_tilelang.runtime import Call


class _Block(Threads):
    """A block has one task, and reads its tensors where they are."""

    count, pool = C.THREADS, 4096

    def plan(self, items: int, most: int, per_turn: int, cores: int) -> tuple[int, int]:
        return min(most, per_turn), -(-items // min(most, per_turn))

    def blocks(self, count: C.Expr) -> Any:
        return T.Kernel(count, threads=self.count)

    def tasks(self, count: C.Expr, blocks: C.Expr, block: C.Expr) -> Any:
        return T.serial(block, block + 1)

    def running(self) -> Any:
        return nullcontext()

    def number(self) -> C.Expr:
        return C.thread()

    def largest(self, value: C.Expr) -> C.Expr:
        return C.warp_max(value)

    def total(self, value: C.Expr) -> C.Expr:
        for distance in (16, 8, 4, 2, 1):
            value = C.keep(value)
            value += T.shfl_xor(value, distance)
        return C.keep(value)

    def staging(self, size: int, versions: int = 1) -> C.Buffer:
        return None

    def fetch(self, staging: C.Buffer, source: Run, count: C.Expr) -> Run:
        return source


_THREADS = _Block()


def assign_rows(call: Call, *, topk_idx: Tensor, experts: int, alignment: int, mapping: Mapping) -> None:
    simt_mapping.launch(call, sort_slots(), topk_idx, experts, alignment, mapping)


@cuda.kernel
def sort_slots() -> C.PrimFunc:
    return simt_mapping.sort_slots(_THREADS)
