"""The gradients of the gate's weights. A task is one tile of the flattened weights."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.engram.ascend.engram_fused_weight import WEIGHT_TILE, weight_cores
from cann_ops_tilelang.runtime import Call

_STAGES = 2
_PARTIALS_PER_COPY = 32  # more than the backward makes for four streams on 72 cores, in 64 KiB a stage


def reduce(
    call: Call,
    *,
    grad_w_partial: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    grad_weight_hidden: Tensor,
    grad_weight_embed: Tensor,
) -> None:
    weights = map(ascend.flat, (weight_hidden, weight_embed, grad_weight_hidden, grad_weight_embed))
    grad_w_reduce(weight_hidden.dtype)(
        grad_w_partial.contiguous().flatten(1), *weights, weight_cores(call, weight_hidden)
    )


@T.macro
def _accumulate(grad_ub: A.Buffer, grad_w: A.Pair, other_weight_ub: A.Buffer, d: A.Expr) -> None:
    grad = A.mutable(A.load(grad_ub[d]))
    A.add_product(grad, grad_w, A.load(other_weight_ub[d]))
    A.store(grad_ub[d], grad)


@ascend.kernel
def grad_w_reduce(dtype: torch.dtype) -> A.PrimFunc:
    partials, size, element = T.dynamic("partials"), T.dynamic("size"), A.element(dtype)

    @T.prim_func
    def grad_w_reduce(
        grad_w_partial: T.Tensor((partials, size), "float32"),
        weight_hidden: T.Tensor((size,), element),
        weight_embed: T.Tensor((size,), element),
        grad_weight_hidden: T.Tensor((size,), "float32"),
        grad_weight_embed: T.Tensor((size,), "float32"),
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            partial_ub = T.alloc_shared((_PARTIALS_PER_COPY, WEIGHT_TILE), "float32")
            grad_w_ub = T.alloc_shared((WEIGHT_TILE,), "float32")
            hidden_ub = T.alloc_shared((WEIGHT_TILE,), element)
            embed_ub = T.alloc_shared((WEIGHT_TILE,), element)
            grad_hidden_ub = T.alloc_shared((WEIGHT_TILE,), "float32")
            grad_embed_ub = T.alloc_shared((WEIGHT_TILE,), "float32")
            staged = partial_ub, hidden_ub, embed_ub, grad_hidden_ub, grad_embed_ub
            T.annotate_buffer_versions({**dict.fromkeys(staged, _STAGES), grad_w_ub: 1})

            for tile in T.Persistent([T.ceildiv(size, WEIGHT_TILE)], cores, core, group_size=1, num_stages=_STAGES):
                T.assume_no_conflict(grad_weight_hidden)
                T.assume_no_conflict(grad_weight_embed)
                first = tile * WEIGHT_TILE
                with T.SimdVF():
                    A.clear(grad_w_ub, WEIGHT_TILE)
                for batch in T.Pipelined(T.ceildiv(partials, _PARTIALS_PER_COPY), num_stages=_STAGES):
                    count = T.min(_PARTIALS_PER_COPY, partials - batch * _PARTIALS_PER_COPY)
                    T.copy(grad_w_partial[batch * _PARTIALS_PER_COPY, first], partial_ub)
                    with T.SimdVF():
                        for d in T.serial(0, WEIGHT_TILE, A.STEP):
                            total = A.mutable(A.load(grad_w_ub[d]))
                            for partial in T.serial(count):
                                A.add(total, A.load(partial_ub[partial, d]))
                            A.store(grad_w_ub[d], total)

                with T.Task():
                    T.copy(weight_hidden[first], hidden_ub)
                    T.copy(weight_embed[first], embed_ub)
                    T.copy(grad_weight_hidden[first], grad_hidden_ub)
                    T.copy(grad_weight_embed[first], grad_embed_ub)
                with T.SimdVF():
                    for d in T.serial(0, WEIGHT_TILE, A.STEP):
                        grad_w = A.load(grad_w_ub[d])
                        _accumulate(grad_hidden_ub, grad_w, embed_ub, d)
                        _accumulate(grad_embed_ub, grad_w, hidden_ub, d)
                with T.Task():
                    T.copy(grad_hidden_ub, grad_weight_hidden[first])
                    T.copy(grad_embed_ub, grad_weight_embed[first])

    return grad_w_reduce
