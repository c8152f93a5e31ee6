"""The kernels that mix the streams. Forward a thread takes one pack, and backward a block takes a token."""

import torch

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.mhc.cuda.mixing import collapse, load_row, load_streams, remix

_BACKWARD_THREADS = 128  # few, so that each does much before it joins in the sums


def apply_forward(dtype: torch.dtype, streams: int, hidden: int) -> C.PrimFunc:
    (tokens,) = C.sizes("tokens")
    row = C.row(dtype, hidden)

    @T.prim_func
    def apply_forward(
        x: T.Tensor((tokens, streams, hidden), row.element),
        mix: T.Tensor((tokens, streams), "float32"),
        o: T.Tensor((tokens, hidden), row.element),
    ) -> None:
        with T.Kernel(C.blocks(tokens * row.packs), threads=C.THREADS) as block:
            t, d = row.locate(C.item(block))
            if t < tokens:
                result = collapse(load_streams(x, t, d, row.pack), load_row(mix, (t, 0), streams))
                C.move(o[t, d], result[0], row.pack)

    return apply_forward


def apply_backward(dtype: torch.dtype, streams: int, hidden: int) -> C.PrimFunc:
    (tokens,) = C.sizes("tokens")
    row = C.row(dtype, hidden, _BACKWARD_THREADS)

    @T.prim_func
    def apply_backward(
        o_grad: T.Tensor((tokens, hidden), row.element),
        x: T.Tensor((tokens, streams, hidden), row.element),
        mix: T.Tensor((tokens, streams), "float32"),
        x_grad: T.Tensor((tokens, streams, hidden), row.element),
        mix_grad: T.Tensor((tokens, streams), "float32"),
    ) -> None:
        with T.Kernel(C.blocks(tokens, 1), threads=row.threads) as block:
            t, dots, sums = C.wide(block), C.floats(streams), C.alloc_sums(streams, row.threads)
            weights = load_row(mix, (t, 0), streams)
            T.clear(dots)
            for chunk in T.serial(row.chunks):
                if row.has(chunk):
                    d = row.column(chunk)
                    grad = load_row(o_grad, (t, d), row.pack)
                    rows, row_grads = load_streams(x, t, d, row.pack), load_streams(x_grad, t, d, row.pack)
                    for m in T.unroll(streams):
                        for i in T.unroll(row.pack):
                            dots[m] = C.fma(grad[i], rows[m, i], dots[m])
                            row_grads[m, i] = C.fma(weights[m], grad[i], row_grads[m, i])
                        C.move(x_grad[t, m, d], row_grads[m, 0], row.pack)
            C.share_sums(dots, sums, 0)
            if C.thread() < streams:
                mix_grad[t, C.thread()] = C.total(sums, C.thread())

    return apply_backward


def post_forward(dtype: torch.dtype, streams: int, hidden: int) -> C.PrimFunc:
    (tokens,) = C.sizes("tokens")
    row = C.row(dtype, hidden)

    @T.prim_func
    def post_forward(
        x: T.Tensor((tokens, hidden), row.element),
        residual: T.Tensor((tokens, streams, hidden), row.element),
        post: T.Tensor((tokens, streams), "float32"),
        comb: T.Tensor((tokens, streams, streams), "float32"),
        out: T.Tensor((tokens, streams, hidden), row.element),
    ) -> None:
        with T.Kernel(C.blocks(tokens * row.packs), threads=C.THREADS) as block:
            t, d = row.locate(C.item(block))
            if t < tokens:
                result = remix(load_row(x, (t, d), row.pack), load_streams(residual, t, d, row.pack), post, comb, t)
                for m in T.unroll(streams):
                    C.move(out[t, m, d], result[m, 0], row.pack)

    return post_forward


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
        post: T.Tensor((tokens, streams), "float32"),
        comb: T.Tensor((tokens, streams, streams), "float32"),
        d_o: T.Tensor((tokens, streams, hidden), row.element),
        grad_x: T.Tensor((tokens, hidden), row.element),
        grad_residual: T.Tensor((tokens, streams, hidden), row.element),
        grad_post: T.Tensor((tokens, streams), "float32"),
        grad_comb: T.Tensor((tokens, streams**2), "float32"),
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
                    to_x = collapse(grads, load_row(post, (t, 0), streams))
                    C.move(grad_x[t, d], to_x[0], row.pack)
                    for source in T.unroll(streams):
                        to_source = collapse(grads, load_row(comb, (t, source, 0), streams))
                        C.move(grad_residual[t, source, d], to_source[0], row.pack)
            C.share_sums(dots, sums, 0)
            for turn in T.serial(-(-count // row.threads)):
                k = turn * row.threads + C.thread()
                if k < streams**2:
                    grad_comb[t, k] = C.total(sums, k)
                elif k < count:
                    grad_post[t, k - streams**2] = C.total(sums, k)

    return post_backward
