"""The converter's own kernel, which measures what a cast lost. A task is one row."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T


def squares(x: Tensor, y: Tensor) -> tuple[float, float]:
    """Return `Σ(x - y)²` and `Σx²` of two matrices of one dtype. The first is not finite if an element is not."""
    sums = torch.empty(len(x), 2, dtype=torch.float32, device="cpu")
    row_squares(x.dtype)(len(x), 2 * x.nbytes, x, y, sums)
    error, energy = sums.sum(0, dtype=torch.float64).tolist()
    return error, energy


@cpu.kernel
def row_squares(dtype: torch.dtype) -> V.PrimFunc:
    rows, columns = V.sizes("rows", "columns")

    @T.prim_func
    def row_squares(
        row: T.int64,
        x: T.Tensor((rows, columns), V.storage(dtype)),
        y: T.Tensor((rows, columns), V.storage(dtype)),
        sums: T.Tensor((rows, 2), "float32"),
    ) -> None:
        with T.Kernel(1):
            lanes = T.alloc_local((2,), V.FLOATS)
            lanes[0] = V.splat(0.0)
            lanes[1] = V.splat(0.0)
            for column, count in V.vectors(columns):
                value = V.load(x[row, column], count)
                error = value - V.load(y[row, column], count)
                lanes[0] = V.fma(error, error, lanes[0])
                lanes[1] = V.fma(value, value, lanes[1])
            sums[row, 0] = V.total(lanes[0])
            sums[row, 1] = V.total(lanes[1])

    return row_squares
