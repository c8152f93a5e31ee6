"""The kernels of a sublayer's final mix. A task is one token."""

from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.cpu.mixing import each_stream, hold_weights, next_streams
from cann_ops_tilelang.runtime import Call


def forward(
    call: Call, *, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, out: Tensor
) -> None:
    tokens, streams, hidden = out.shape
    bypasses_cache = cpu.should_stream(out, hidden * out.itemsize)
    inputs = x, residual, post_layer_mix, comb_res_mix
    post_forward(x.dtype, streams)(tokens, x.nbytes + 2 * out.nbytes, *inputs, out, bypasses_cache)


def backward(
    call: Call,
    *,
    x: Tensor,
    residual: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    d_o: Tensor,
    grad_x: Tensor,
    grad_residual: Tensor,
    grad_post_layer_mix: Tensor,
    grad_comb_res_mix: Tensor,
) -> None:
    tokens, streams, hidden = residual.shape
    bypasses_cache = cpu.should_stream(grad_residual, hidden * grad_residual.itemsize, grad_x)
    inputs = x, residual, post_layer_mix, comb_res_mix, d_o
    gradients = grad_x, grad_residual, grad_post_layer_mix, grad_comb_res_mix
    post_backward(x.dtype, streams)(tokens, 2 * x.nbytes + 3 * residual.nbytes, *inputs, *gradients, bypasses_cache)


def _stream(residual: V.Buffer, t: V.Expr, column: V.Expr, count: V.Expr, m: V.Expr) -> V.Expr:
    return V.load(residual[t, m, column], count)


@cpu.kernel
def post_forward(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    tokens, hidden = V.sizes("tokens", "hidden")
    element = V.storage(dtype)

    @T.prim_func
    def post_forward(
        t: T.int64,
        x: T.Tensor((tokens, hidden), element),
        residual: T.Tensor((tokens, streams, hidden), element),
        post_layer_mix: T.Tensor((tokens, streams), "float32"),
        comb_res_mix: T.Tensor((tokens, streams, streams), "float32"),
        out: T.Tensor((tokens, streams, hidden), element),
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            weights, staged = hold_weights(post_layer_mix, comb_res_mix, t), T.alloc_local((streams, V.RUN), element)
            for start, length in V.pieces(hidden, V.RUN):
                for d, count in V.vectors(length):
                    V.prefetch(x[t + 1, start + d])
                    for i in each_stream(streams):
                        V.prefetch(residual[t + 1, i, start + d])
                    stream = partial(_stream, residual, t, start + d, count)
                    sums = next_streams(weights, V.load(x[t, start + d], count), stream)
                    for j in each_stream(streams):
                        V.store(staged[j, d], sums[j], V.lanes())
                for j in T.serial(streams):
                    V.copy_run(out[t, j, start], staged[j, 0], length, bypasses_cache)

    return post_forward


@cpu.kernel
def post_backward(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    """Each source, which is x or a stream, has a pass of its own: the sums of all would not fit the registers."""
    tokens, hidden = V.sizes("tokens", "hidden")
    element = V.storage(dtype)

    @T.macro
    def one_source(
        d_o: V.Buffer,
        t: V.Expr,
        source: V.Buffer,
        weights: V.Buffer,
        grad_source: V.Buffer,
        grad_weights: V.Buffer,
        row: V.Expr,
        bypasses_cache: V.Expr,
        is_stream: bool,
    ) -> None:
        grad, total, sums = [T.alloc_local((length,), V.FLOATS) for length in (1, 1, streams)]
        for j in each_stream(streams):
            sums[j] = V.splat(0.0)
        for d, count in V.vectors(hidden):
            V.prefetch(source[row + 1, d])
            if is_stream:
                V.prefetch(d_o[1, row, d])  # `row` counts from token 0, so this is the next token's row of the stream
            value = V.load(source[row, d], count)
            for j in each_stream(streams):
                grad[0] = V.load(d_o[t, j, d], count)
                sums[j] = V.pinned(V.fma(value, grad[0], sums[j]))
                if j == 0:
                    total[0] = V.pinned(V.splat(weights[row, 0]) * grad[0])
                else:
                    total[0] = V.pinned(V.fma(weights[row, j], grad[0], total[0]))
            V.store(grad_source[row, d], total[0], count, bypasses_cache)
        for j in each_stream(streams):
            grad_weights[row, j] = V.total(sums[j])

    @T.prim_func
    def post_backward(
        t: T.int64,
        x: T.Tensor((tokens, hidden), element),
        residual: T.Tensor((tokens * streams, hidden), element),
        post_layer_mix: T.Tensor((tokens, streams), "float32"),
        comb_res_mix: T.Tensor((tokens * streams, streams), "float32"),
        d_o: T.Tensor((tokens, streams, hidden), element),
        grad_x: T.Tensor((tokens, hidden), element),
        grad_residual: T.Tensor((tokens * streams, hidden), element),
        grad_post_layer_mix: T.Tensor((tokens, streams), "float32"),
        grad_comb_res_mix: T.Tensor((tokens * streams, streams), "float32"),
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            one_source(d_o, t, x, post_layer_mix, grad_x, grad_post_layer_mix, t, bypasses_cache, False)
            for row in T.serial(t * streams, (t + 1) * streams):
                one_source(d_o, t, residual, comb_res_mix, grad_residual, grad_comb_res_mix, row, bypasses_cache, True)

    return post_backward
