"""The gradients of the gate's weights."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.runtime import Call

_SLICES = C.THREADS // C.WARP


def reduce(
    call: Call,
    *,
    grad_w_partial: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    grad_weight_hidden: Tensor,
    grad_weight_embed: Tensor,
) -> None:
    kernel = grad_w_reduce(weight_hidden.dtype, weight_hidden.shape[1])
    kernel(grad_w_partial, weight_hidden, weight_embed, grad_weight_hidden, grad_weight_embed)


@cuda.kernel
def grad_w_reduce(dtype: torch.dtype, hidden: int) -> C.PrimFunc:
    """A block has a pack for each lane, and each of its warps sums a slice of the partials."""
    partials, streams = C.sizes("partials", "streams")
    row = C.row(torch.float32, hidden)

    @T.macro
    def accumulate(gradient: C.Buffer, weight: C.Buffer, m: C.Expr, d: C.Expr, grad_w: C.Buffer) -> None:
        sums, factors = C.floats(row.pack), C.floats(row.pack)
        C.move(sums[0], gradient[m, d], row.pack)
        C.move(factors[0], weight[m, d], row.pack)
        for i in T.unroll(row.pack):
            sums[i] = C.fma(grad_w[i], factors[i], sums[i])
        C.move(gradient[m, d], sums[0], row.pack)

    @T.prim_func
    def grad_w_reduce(
        grad_w_partial: T.Tensor((partials, streams, hidden), "float32"),
        weight_hidden: T.Tensor((streams, hidden), C.element(dtype)),
        weight_embed: T.Tensor((streams, hidden), C.element(dtype)),
        grad_weight_hidden: T.Tensor((streams, hidden), "float32"),
        grad_weight_embed: T.Tensor((streams, hidden), "float32"),
    ) -> None:
        with T.Kernel(C.blocks(streams * row.packs, C.WARP), threads=C.THREADS) as block:
            warp, lane = C.thread() // C.WARP, C.thread() % C.WARP
            m, d = row.locate(C.wide(block) * C.WARP + lane)
            grad_w, term = C.floats(row.pack), C.floats(row.pack)
            slices = T.alloc_shared((_SLICES, C.WARP * row.pack), "float32")
            T.clear(grad_w)
            if m < streams:
                for turn in T.serial((partials - warp + _SLICES - 1) // _SLICES):
                    C.move(term[0], grad_w_partial[warp + turn * _SLICES, m, d], row.pack)
                    for i in T.unroll(row.pack):
                        grad_w[i] += term[i]
            C.move(slices[warp, lane * row.pack], grad_w[0], row.pack)
            T.sync_threads()
            if m < streams and warp == 0:
                for other in T.unroll(1, _SLICES):
                    for i in T.unroll(row.pack):
                        grad_w[i] += slices[other, lane * row.pack + i]
                accumulate(grad_weight_hidden, weight_embed, m, d, grad_w)
                accumulate(grad_weight_embed, weight_hidden, m, d, grad_w)

    return grad_w_reduce
