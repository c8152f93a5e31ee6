"""The kernels of the reduction. They take rows of any length, as rows of packs."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.moe.arguments import Reduction
from cann_ops_tilelang.moe.simt.threads import flat
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, inputs: Reduction, out: Tensor) -> None:
    scale, topk_weights, sf = (
        flat(call, each, torch.float32) for each in (inputs.scale, inputs.topk_weights, inputs.sf)
    )
    pack = C.row(inputs.x.dtype, out.shape[1]).pack
    x, target = (each.unflatten(1, (-1, pack)) for each in (inputs.x, out))
    sum_rows(x.dtype, out.dtype, pack)(x, scale, topk_weights, inputs.token_topk_to_pos, sf, target)


def backward(
    call: Call,
    *,
    grad: Tensor,
    x: Tensor,
    topk_weights: Tensor,
    token_topk_to_pos: Tensor,
    grad_x: Tensor,
    grad_weights: Tensor,
) -> None:
    pack = C.row(x.dtype, x.shape[1]).pack
    grad, x, grad_x = (each.unflatten(1, (-1, pack)) for each in (grad, x, grad_x))
    sum_rows_backward(x.dtype, pack)(grad, x, topk_weights, token_topk_to_pos, grad_x, grad_weights)


@cuda.kernel
def sum_rows(dtype: torch.dtype, out_dtype: torch.dtype, pack: int) -> C.PrimFunc:
    """A thread sums one pack of a token. A factor that is absent has no elements. The conversion to e4m3 saturates."""
    tokens, topk, rows, packs = C.sizes("tokens", "topk", "rows", "packs")
    scales, weights, multipliers = C.sizes("scales", "weights", "multipliers")

    @T.prim_func
    def sum_rows(
        x: T.Tensor((rows, packs, pack), C.element(dtype)),
        scale: T.Tensor((scales,), "float32"),
        topk_weights: T.Tensor((weights,), "float32"),
        token_topk_to_pos: T.Tensor((tokens, topk), "int32"),
        sf: T.Tensor((multipliers,), "float32"),
        out: T.Tensor((tokens, packs, pack), C.element(out_dtype)),
    ) -> None:
        with T.Kernel(C.blocks(tokens * packs), threads=C.THREADS) as block:
            t = C.keep(T.truncdiv(C.item(block), packs))
            column, sums, values = C.keep(C.item(block) - t * packs), C.floats(pack), C.floats(pack)
            if t < tokens:
                T.clear(sums)
                for k in T.serial(topk):
                    row = C.keep(C.wide(token_topk_to_pos[t, k]))
                    if row >= 0 and row < rows:
                        C.move(values[0], x[row, column, 0], pack)
                        weight = T.if_then_else(weights > 0, topk_weights[t * topk + k], 1.0)
                        factor = C.keep(weight * T.if_then_else(scales > 0, scale[row], 1.0))
                        for i in T.unroll(pack):
                            sums[i] = C.fma(values[i], factor, sums[i])
                if multipliers > 0 if out_dtype != dtype else False:
                    for i in T.unroll(pack):
                        sums[i] *= sf[0]
                C.move(out[t, column, 0], sums[0], pack)

    return sum_rows


@cuda.kernel
def sum_rows_backward(dtype: torch.dtype, pack: int) -> C.PrimFunc:
    """A block takes one token. It reads the token's gradient for each slot, from the L1 cache after the first."""
    tokens, topk, rows, packs = C.sizes("tokens", "topk", "rows", "packs")
    element = C.element(dtype)

    @T.prim_func
    def sum_rows_backward(
        grad: T.Tensor((tokens, packs, pack), element),
        x: T.Tensor((rows, packs, pack), element),
        topk_weights: T.Tensor((tokens, topk), "float32"),
        token_topk_to_pos: T.Tensor((tokens, topk), "int32"),
        grad_x: T.Tensor((rows, packs, pack), element),
        grad_weights: T.Tensor((tokens, topk), "float32"),
    ) -> None:
        with T.Kernel(C.blocks(tokens, 1), threads=C.THREADS) as block:
            t = C.wide(block)
            grads, values, dot = C.floats(pack), C.floats(pack), C.floats(1)
            sums = C.alloc_sums(2, C.THREADS)  # the slots alternate between the two
            for k in T.serial(topk):
                row, factor = C.keep(C.wide(token_topk_to_pos[t, k])), C.keep(topk_weights[t, k])
                dot[0] = 0
                if row >= 0 and row < rows:
                    for column in T.serial(C.wide(C.thread()), packs, C.THREADS):
                        C.move(grads[0], grad[t, column, 0], pack)
                        C.move(values[0], x[row, column, 0], pack)
                        for i in T.unroll(pack):
                            dot[0] = C.fma(grads[i], values[i], dot[0])
                            grads[i] *= factor
                        C.move(grad_x[row, column, 0], grads[0], pack)
                which = T.cast(k % 2, "int32")
                C.share_sums(dot, sums, which)
                if C.thread() == 0:
                    grad_weights[t, k] = C.total(sums, which)

    return sum_rows_backward
