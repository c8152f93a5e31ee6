"""The kernels of the gate's weights."""

import tilelang.language as T
import torch

from cann_ops_tilelang.backends.cuda import dialect as C

_SLICES = C.THREADS // C.WARP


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
