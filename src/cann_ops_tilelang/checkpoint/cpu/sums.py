"""The kernel behind `squares`. A task is one row."""

import tilelang.cpu.language as T
import torch

from cann_ops_tilelang.backends.cpu import dialect as V


def squares(dtype: torch.dtype) -> V.PrimFunc:
    rows, columns = V.sizes("rows", "columns")

    @T.prim_func
    def squares(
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

    return squares
