"""The kernels of the mix into a sublayer. Forward a thread takes one pack, and backward a block takes a token."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.mhc.cuda import mixing
from cann_ops_tilelang.mhc.cuda.mixing import collapse, load_row, load_streams
from cann_ops_tilelang.runtime import Call

MOST_STREAMS = mixing.MOST_STREAMS

_BACKWARD_THREADS = 128  # few, so that each does much before it joins in the sums


def forward(call: Call, *, x: Tensor, mix: Tensor, o: Tensor) -> None:
    apply_forward(x.dtype, *x.shape[1:])(x, mix, o)


def backward(call: Call, *, o_grad: Tensor, x: Tensor, mix: Tensor, x_grad: Tensor, mix_grad: Tensor) -> None:
    apply_backward(x.dtype, *x.shape[1:])(o_grad, x, mix, x_grad, mix_grad)


@cuda.kernel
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


@cuda.kernel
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
