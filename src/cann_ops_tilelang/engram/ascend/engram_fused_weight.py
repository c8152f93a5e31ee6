"""The product of the gate's weights. A task is one tile of the flattened weights."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.runtime import Call

WEIGHT_TILE = 512
"""Elements of a weight in one task. A model's weights then spread over 32 to 56 cores."""

_STAGES = 2


def forward(call: Call, *, weight_hidden: Tensor, weight_embed: Tensor, weight_fused: Tensor) -> None:
    tensors = map(ascend.flat, (weight_hidden, weight_embed, weight_fused))
    fused_weight(weight_hidden.dtype)(*tensors, weight_cores(call, weight_fused))


def weight_cores(call: Call, weight: Tensor) -> int:
    """Return how many cores have a tile of a weight."""
    return min(call.cores, -(-weight.numel() // WEIGHT_TILE))


@ascend.kernel
def fused_weight(dtype: torch.dtype) -> A.PrimFunc:
    size, element = T.dynamic("size"), A.element(dtype)

    @T.prim_func
    def fused_weight(
        weight_hidden: T.Tensor((size,), element),
        weight_embed: T.Tensor((size,), element),
        weight_fused: T.Tensor((size,), "float32"),
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            hidden_ub = T.alloc_shared((WEIGHT_TILE,), element)
            embed_ub = T.alloc_shared((WEIGHT_TILE,), element)
            fused_ub = T.alloc_shared((WEIGHT_TILE,), "float32")
            T.annotate_buffer_versions(dict.fromkeys((hidden_ub, embed_ub, fused_ub), _STAGES))

            for tile in T.Persistent([T.ceildiv(size, WEIGHT_TILE)], cores, core, group_size=1, num_stages=_STAGES):
                T.assume_no_conflict(weight_fused)
                first = tile * WEIGHT_TILE
                T.copy(weight_hidden[first], hidden_ub)
                T.copy(weight_embed[first], embed_ub)
                with T.SimdVF():
                    for d in T.serial(0, WEIGHT_TILE, A.STEP):
                        A.store(fused_ub[d], A.product(A.load(hidden_ub[d]), A.load(embed_ub[d])))
                T.copy(fused_ub, weight_fused[first])

    return fused_weight
