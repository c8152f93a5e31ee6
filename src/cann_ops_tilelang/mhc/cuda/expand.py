"""The kernels of the mHC entry. A thread takes one pack of a token."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, x: Tensor, output: Tensor) -> None:
    expand_forward(x.dtype, *output.shape[1:])(x, output)


def backward(call: Call, *, output_grad: Tensor, x_grad: Tensor) -> None:
    expand_backward(x_grad.dtype, *output_grad.shape[1:])(output_grad, x_grad)


@cuda.kernel
def expand_forward(dtype: torch.dtype, streams: int, hidden: int) -> C.PrimFunc:
    (tokens,) = C.sizes("tokens")
    row = C.row(dtype, hidden)

    @T.prim_func
    def expand_forward(
        x: T.Tensor((tokens, hidden), row.element), output: T.Tensor((tokens, streams, hidden), row.element)
    ) -> None:
        with T.Kernel(C.blocks(tokens * row.packs), threads=C.THREADS) as block:
            t, d = row.locate(C.item(block))
            pack = T.alloc_local((row.pack,), row.element)
            if t < tokens:
                C.move(pack[0], x[t, d], row.pack)
                for m in T.serial(streams):
                    C.move(output[t, m, d], pack[0], row.pack)

    return expand_forward


@cuda.kernel
def expand_backward(dtype: torch.dtype, streams: int, hidden: int) -> C.PrimFunc:
    (tokens,) = C.sizes("tokens")
    row = C.row(dtype, hidden)

    @T.prim_func
    def expand_backward(
        output_grad: T.Tensor((tokens, streams, hidden), row.element), x_grad: T.Tensor((tokens, hidden), row.element)
    ) -> None:
        with T.Kernel(C.blocks(tokens * row.packs), threads=C.THREADS) as block:
            t, d = row.locate(C.item(block))
            grad, term = C.floats(row.pack), C.floats(row.pack)
            if t < tokens:
                C.move(grad[0], output_grad[t, 0, d], row.pack)
                for m in T.serial(1, streams):
                    C.move(term[0], output_grad[t, m, d], row.pack)
                    for i in T.unroll(row.pack):
                        grad[i] += term[i]
                C.move(x_grad[t, d], grad[0], row.pack)

    return expand_backward
