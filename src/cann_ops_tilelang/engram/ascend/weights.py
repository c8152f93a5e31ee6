"""The kernels on the gate's weights. They are elementwise, so a task is one tile of the flattened weights."""

import tilelang.ascend.language as T
import torch

from cann_ops_tilelang.backends.ascend import vector as V
from cann_ops_tilelang.engram.ascend.tiling import WEIGHT_TILE

_STAGES = 2
_PARTIALS_PER_COPY = 32  # more than the backward makes for four streams on 72 cores, in 64 KiB a stage


def fused_weight(dtype: torch.dtype) -> V.PrimFunc:
    size, element = T.dynamic("size"), V.element(dtype)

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
                    for d in T.serial(0, WEIGHT_TILE, V.STEP):
                        V.store(fused_ub[d], V.product(V.load(hidden_ub[d]), V.load(embed_ub[d])))
                T.copy(fused_ub, weight_fused[first])

    return fused_weight


@T.macro
def _accumulate(grad_ub: V.Buffer, grad_w: V.Pair, other_weight_ub: V.Buffer, d: V.Expr) -> None:
    grad = V.mutable(V.load(grad_ub[d]))
    V.add_product(grad, grad_w, V.load(other_weight_ub[d]))
    V.store(grad_ub[d], grad)


def grad_w_reduce(dtype: torch.dtype) -> V.PrimFunc:
    partials, size, element = T.dynamic("partials"), T.dynamic("size"), V.element(dtype)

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
                    V.clear(grad_w_ub, WEIGHT_TILE)
                for batch in T.Pipelined(T.ceildiv(partials, _PARTIALS_PER_COPY), num_stages=_STAGES):
                    count = T.min(_PARTIALS_PER_COPY, partials - batch * _PARTIALS_PER_COPY)
                    T.copy(grad_w_partial[batch * _PARTIALS_PER_COPY, first], partial_ub)
                    with T.SimdVF():
                        for d in T.serial(0, WEIGHT_TILE, V.STEP):
                            total = V.mutable(V.load(grad_w_ub[d]))
                            for partial in T.serial(count):
                                V.add(total, V.load(partial_ub[partial, d]))
                            V.store(grad_w_ub[d], total)

                with T.Task():
                    T.copy(weight_hidden[first], hidden_ub)
                    T.copy(weight_embed[first], embed_ub)
                    T.copy(grad_weight_hidden[first], grad_hidden_ub)
                    T.copy(grad_weight_embed[first], grad_embed_ub)
                with T.SimdVF():
                    for d in T.serial(0, WEIGHT_TILE, V.STEP):
                        grad_w = V.load(grad_w_ub[d])
                        _accumulate(grad_hidden_ub, grad_w, embed_ub, d)
                        _accumulate(grad_embed_ub, grad_w, hidden_ub, d)
                with T.Task():
                    T.copy(grad_hidden_ub, grad_weight_hidden[first])
                    T.copy(grad_embed_ub, grad_weight_embed[first])

    return grad_w_reduce
