"""The kernel of `gather`. A thread takes one pack of bytes."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.runtime import Call
from cann_ops_tilelang.tensor.rows import as_bytes


def forward(call: Call, *, x: Tensor, index: Tensor, result: Tensor) -> None:
    width = result.nbytes // len(index)
    if not len(x):
        result.zero_()
        return
    pack = math.gcd(width, 16)
    gather_rows(index.dtype, pack)(as_bytes(x, pack), index, as_bytes(result, pack), len(x), width // pack)


@cuda.kernel
def gather_rows(index_dtype: torch.dtype, pack: int) -> C.PrimFunc:
    """A row has `packs` packs."""
    x_packs, count, result_packs = C.sizes("x_packs", "count", "result_packs")

    @T.prim_func
    def gather_rows(
        x: T.Tensor((x_packs, pack), "uint8"),
        index: T.Tensor((count,), C.element(index_dtype)),
        result: T.Tensor((result_packs, pack), "uint8"),
        rows: T.int64,
        packs: T.int64,
    ) -> None:
        with T.Kernel(C.blocks(result_packs), threads=C.THREADS) as block:
            held, m = T.alloc_local((pack,), "uint8"), C.keep(T.truncdiv(C.item(block), packs))
            if m < count:
                row = C.keep(C.wide(index[m]))
                T.clear(held)
                if row >= 0 and row < rows:
                    C.move(held[0], x[C.keep(C.item(block) + (row - m) * packs), 0], pack)
                C.move(result[C.item(block), 0], held[0], pack)

    return gather_rows
