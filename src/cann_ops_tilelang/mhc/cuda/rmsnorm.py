"""The kernels that normalise the projection's sums."""

import torch

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T

_BACKWARD_THREADS = 64


@cuda.kernel
def rmsnorm_forward(logits: int) -> C.PrimFunc:
    """A thread takes one pack of a token."""
    splits, tokens = C.sizes("splits", "tokens")
    row = C.row(torch.float32, logits)

    @T.prim_func
    def rmsnorm_forward(
        out_mul_splitted: T.Tensor((splits, tokens, logits), "float32"),
        sqrsum_splitted: T.Tensor((splits, tokens), "float32"),
        out_mul: T.Tensor((tokens, logits), "float32"),
        sqrsum: T.Tensor((tokens,), "float32"),
        out: T.Tensor((tokens, logits), "float32"),
        rms_group_size: T.float32,
        rms_eps: T.float32,
    ) -> None:
        with T.Kernel(C.blocks(tokens * row.packs), threads=C.THREADS) as block:
            t, j = row.locate(C.item(block))
            products, term, squares = C.floats(row.pack), C.floats(row.pack), C.floats(1)
            if t < tokens:
                C.move(products[0], out_mul_splitted[0, t, j], row.pack)
                squares[0] = sqrsum_splitted[0, t]
                for split in T.serial(1, splits):
                    C.move(term[0], out_mul_splitted[split, t, j], row.pack)
                    squares[0] += sqrsum_splitted[split, t]
                    for i in T.unroll(row.pack):
                        products[i] += term[i]
                C.move(out_mul[t, j], products[0], row.pack)
                if j == 0:
                    sqrsum[t] = squares[0]
                rstd = C.rstd(squares[0], rms_group_size, rms_eps)
                for i in T.unroll(row.pack):
                    products[i] *= rstd
                C.move(out[t, j], products[0], row.pack)

    return rmsnorm_forward


@cuda.kernel
def rmsnorm_backward(logits: int) -> C.PrimFunc:
    """A thread takes a token."""
    (tokens,) = C.sizes("tokens")
    row = C.row(torch.float32, logits)

    @T.prim_func
    def rmsnorm_backward(
        out_grad: T.Tensor((tokens, logits), "float32"),
        out_mul: T.Tensor((tokens, logits), "float32"),
        sqrsum: T.Tensor((tokens,), "float32"),
        out_mul_grad: T.Tensor((tokens, logits), "float32"),
        sqrsum_grad: T.Tensor((tokens,), "float32"),
        rms_group_size: T.float32,
        rms_eps: T.float32,
    ) -> None:
        with T.Kernel(C.blocks(tokens, _BACKWARD_THREADS), threads=_BACKWARD_THREADS) as block:
            t = C.item(block, _BACKWARD_THREADS)
            grad, products, dot = C.floats(row.pack), C.floats(row.pack), C.floats(1)
            if t < tokens:
                rstd = C.rstd(sqrsum[t], rms_group_size, rms_eps)
                dot[0] = 0
                for pack in T.serial(row.packs):
                    C.move(grad[0], out_grad[t, pack * row.pack], row.pack)
                    C.move(products[0], out_mul[t, pack * row.pack], row.pack)
                    for i in T.unroll(row.pack):
                        dot[0] = C.fma(grad[i], products[i], dot[0])
                        grad[i] *= rstd
                    C.move(out_mul_grad[t, pack * row.pack], grad[0], row.pack)
                sqrsum_grad[t] = dot[0] * rstd * rstd * rstd / (-2.0 * rms_group_size)

    return rmsnorm_backward
