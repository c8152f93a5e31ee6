"""The kernels around the projection's matrix products."""

import torch

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.mhc.cuda.mixing import load_row


@cuda.kernel
def project_forward(dtype: torch.dtype, width: int) -> C.PrimFunc:
    """A block sums the squares of a token, and copies it to `wide` unless it is fp32 already."""
    (tokens,) = C.sizes("tokens")
    row = C.row(dtype, width)

    @T.prim_func
    def project_forward(
        x: T.Tensor((tokens, width), row.element),
        wide: T.Tensor((tokens, width), "float32"),
        sqrsum: T.Tensor((tokens,), "float32"),
    ) -> None:
        with T.Kernel(C.blocks(tokens, 1), threads=row.threads) as block:
            t, squares, sums = C.wide(block), C.floats(1), C.alloc_sums(1, row.threads)
            squares[0] = 0
            for chunk in T.serial(row.chunks):
                if row.has(chunk):
                    values = load_row(x, (t, row.column(chunk)), row.pack)
                    for i in T.unroll(row.pack):
                        squares[0] = C.fma(values[i], values[i], squares[0])
                    if dtype != torch.float32:
                        C.move(wide[t, row.column(chunk)], values[0], row.pack)
            C.share_sums(squares, sums, 0)
            if C.thread() == 0:
                sqrsum[t] = C.total(sums, 0)

    return project_forward


@cuda.kernel
def project_backward(dtype: torch.dtype, width: int) -> C.PrimFunc:
    """Add both terms to `x_grad`. A narrow `x` then takes the place of `product`, for the next matrix product."""
    (tokens,) = C.sizes("tokens")
    row = C.row(dtype, width)

    @T.prim_func
    def project_backward(
        sqrsum_grad: T.Tensor((tokens,), "float32"),
        x: T.Tensor((tokens, width), row.element),
        product: T.Tensor((tokens, width), "float32"),
        x_grad: T.Tensor((tokens, width), row.element),
    ) -> None:
        with T.Kernel(C.blocks(tokens * row.packs), threads=C.THREADS) as block:
            t, d = row.locate(C.item(block))
            if t < tokens:
                values, term = load_row(x, (t, d), row.pack), load_row(product, (t, d), row.pack)
                grad, factor = load_row(x_grad, (t, d), row.pack), 2.0 * sqrsum_grad[t]
                for i in T.unroll(row.pack):
                    grad[i] = C.fma(factor, values[i], term[i] + grad[i])
                C.move(x_grad[t, d], grad[0], row.pack)
                if dtype != torch.float32:
                    C.move(product[t, d], values[0], row.pack)

    return project_backward
