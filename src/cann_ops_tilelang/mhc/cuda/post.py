"""The kernels of a sublayer's final mix. Forward a thread takes one pack, and backward a block takes a token."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.mhc.cuda import mixing
from cann_ops_tilelang.mhc.cuda.mixing import collapse, load_row, load_streams, remix
from cann_ops_tilelang.runtime import Call

MOST_STREAMS = mixing.MOST_STREAMS

_BACKWARD_THREADS = 128  # few, so that each does much before it joins in the sums


def forward(
    call: Call, *, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, out: Tensor
) -> None:
    post_forward(x.dtype, *residual.shape[1:])(x, residual, post_layer_mix, comb_res_mix, out)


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
    gradients = grad_x, grad_residual, grad_post_layer_mix, grad_comb_res_mix.flatten(1)
    post_backward(x.dtype, *residual.shape[1:])(x, residual, post_layer_mix, comb_res_mix, d_o, *gradients)


@cuda.kernel
def post_forward(dtype: torch.dtype, streams: int, hidden: int) -> C.PrimFunc:
    (tokens,) = C.sizes("tokens")
    row = C.row(dtype, hidden)

    @T.prim_func
    def post_forward(
        x: T.Tensor((tokens, hidden), row.element),
        residual: T.Tensor((tokens, streams, hidden), row.element),
        post_layer_mix: T.Tensor((tokens, streams), "float32"),
        comb_res_mix: T.Tensor((tokens, streams, streams), "float32"),
        out: T.Tensor((tokens, streams, hidden), row.element),
    ) -> None:
        with T.Kernel(C.blocks(tokens * row.packs), threads=C.THREADS) as block:
            t, d = row.locate(C.item(block))
            if t < tokens:
                result = remix(
                    load_row(x, (t, d), row.pack),
                    load_streams(residual, t, d, row.pack),
                    post_layer_mix,
                    comb_res_mix,
                    t,
                )
                for m in T.unroll(streams):
                    C.move(out[t, m, d], result[m, 0], row.pack)

    return post_forward


@cuda.kernel
def post_backward(dtype: torch.dtype, streams: int, hidden: int) -> C.PrimFunc:
    """`x` is one more source beside the streams, whose weights are `post`."""
    (tokens,) = C.sizes("tokens")
    row, count = C.row(dtype, hidden, _BACKWARD_THREADS), streams * (streams + 1)

    @T.macro
    def add_dots(dots: C.Buffer, source: C.Expr, values: C.Buffer, grads: C.Buffer) -> None:
        for m in T.unroll(streams):
            for i in T.unroll(row.pack):
                dots[source * streams + m] = C.fma(values[i], grads[m, i], dots[source * streams + m])

    @T.prim_func
    def post_backward(
        x: T.Tensor((tokens, hidden), row.element),
        residual: T.Tensor((tokens, streams, hidden), row.element),
        post_layer_mix: T.Tensor((tokens, streams), "float32"),
        comb_res_mix: T.Tensor((tokens, streams, streams), "float32"),
        d_o: T.Tensor((tokens, streams, hidden), row.element),
        grad_x: T.Tensor((tokens, hidden), row.element),
        grad_residual: T.Tensor((tokens, streams, hidden), row.element),
        grad_post_layer_mix: T.Tensor((tokens, streams), "float32"),
        grad_comb_res_mix: T.Tensor((tokens, streams**2), "float32"),
    ) -> None:
        with T.Kernel(C.blocks(tokens, 1), threads=row.threads) as block:
            t, dots, sums = C.wide(block), C.floats(count), C.alloc_sums(count, row.threads)
            T.clear(dots)
            for chunk in T.serial(row.chunks):
                if row.has(chunk):
                    d = row.column(chunk)
                    grads = load_streams(d_o, t, d, row.pack)
                    add_dots(dots, streams, load_row(x, (t, d), row.pack), grads)
                    for source in T.unroll(streams):
                        add_dots(dots, source, load_row(residual, (t, source, d), row.pack), grads)
                    to_x = collapse(grads, load_row(post_layer_mix, (t, 0), streams))
                    C.move(grad_x[t, d], to_x[0], row.pack)
                    for source in T.unroll(streams):
                        to_source = collapse(grads, load_row(comb_res_mix, (t, source, 0), streams))
                        C.move(grad_residual[t, source, d], to_source[0], row.pack)
            C.share_sums(dots, sums, 0)
            for turn in T.serial(-(-count // row.threads)):
                k = turn * row.threads + C.thread()
                if k < streams**2:
                    grad_comb_res_mix[t, k] = C.total(sums, k)
                elif k < count:
                    grad_post_layer_mix[t, k - streams**2] = C.total(sums, k)

    return post_backward
