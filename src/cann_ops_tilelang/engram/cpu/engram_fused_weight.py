"""The product of the gate's weights. A task is one stream."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, weight_hidden: Tensor, weight_embed: Tensor, weight_fused: Tensor) -> None:
    kernel = fused_weight(weight_hidden.dtype)
    kernel(len(weight_fused), 2 * weight_fused.nbytes, weight_hidden, weight_embed, weight_fused)


@cpu.kernel
def fused_weight(dtype: torch.dtype) -> V.PrimFunc:
    streams, hidden = V.sizes("streams", "hidden")
    shape = streams, hidden

    @T.prim_func
    def fused_weight(
        h: T.int64,
        weight_hidden: T.Tensor(shape, V.storage(dtype)),
        weight_embed: T.Tensor(shape, V.storage(dtype)),
        weight_fused: T.Tensor(shape, "float32"),
    ) -> None:
        with T.Kernel(1):
            for d, count in V.vectors(hidden):
                product = V.load(weight_hidden[h, d], count) * V.load(weight_embed[h, d], count)
                V.store(weight_fused[h, d], product, count)

    return fused_weight
