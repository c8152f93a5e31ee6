"""The product of the gate's weights. A thread takes one pack."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, weight_hidden: Tensor, weight_embed: Tensor, weight_fused: Tensor) -> None:
    fused_weight(weight_hidden.dtype, weight_hidden.shape[1])(weight_hidden, weight_embed, weight_fused)


@cuda.kernel
def fused_weight(dtype: torch.dtype, hidden: int) -> C.PrimFunc:
    (streams,) = C.sizes("streams")
    row = C.row(dtype, hidden)

    @T.prim_func
    def fused_weight(
        weight_hidden: T.Tensor((streams, hidden), row.element),
        weight_embed: T.Tensor((streams, hidden), row.element),
        weight_fused: T.Tensor((streams, hidden), "float32"),
    ) -> None:
        with T.Kernel(C.blocks(streams * row.packs), threads=C.THREADS) as block:
            m, d = row.locate(C.item(block))
            left, right = C.floats(row.pack), C.floats(row.pack)
            if m < streams:
                C.move(left[0], weight_hidden[m, d], row.pack)
                C.move(right[0], weight_embed[m, d], row.pack)
                for i in T.unroll(row.pack):
                    left[i] *= right[i]
                C.move(weight_fused[m, d], left[0], row.pack)

    return fused_weight
