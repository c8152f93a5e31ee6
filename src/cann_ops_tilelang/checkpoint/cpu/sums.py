"""The converter's own kernels, which measure a weight before a cast, and what the cast lost."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T

# A task's sums fit 32 bits, and go to memory once for several rows.
_TASK_ROWS, _BAND_ROWS = 1024, 8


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


def column_bits(x: Tensor) -> Tensor:
    """Return three rows of int64 about the fp32 bits of each column's magnitudes.

    They are the largest, the sum of the upper halves, and the number of those that are not zero.
    """
    parts = torch.zeros(-(-len(x) // _TASK_ROWS), 3, x.shape[1], dtype=torch.int32, device="cpu")
    column_sums(x.dtype)(len(parts), x.nbytes, x, parts)
    return joined(parts)


def joined(parts: Tensor) -> Tensor:
    """Return `column_bits` of a matrix from a stack of those of its parts."""
    return torch.cat([parts[:, :1].amax(0), parts[:, 1:].sum(0)])


@cpu.kernel
def column_sums(dtype: torch.dtype) -> V.PrimFunc:
    tasks, rows, columns = V.sizes("tasks", "rows", "columns")

    @T.prim_func
    def column_sums(
        task: T.int64, x: T.Tensor((rows, columns), V.storage(dtype)), parts: T.Tensor((tasks, 3, columns), "int32")
    ) -> None:
        with T.Kernel(1):
            lanes = T.alloc_local((3,), V.INTS)
            for first, height in V.pieces(T.min(_TASK_ROWS, rows - task * _TASK_ROWS), _BAND_ROWS):
                for column, count in V.vectors(columns):
                    for k in T.unroll(3):
                        lanes[k] = V.load(parts[task, k, column], count)
                    for row in T.serial(height):
                        bits = V.keep(V.magnitude_bits(V.load(x[task * _TASK_ROWS + first + row, column], count)))
                        lanes[0] = V.maximum(lanes[0], bits)
                        lanes[1] = lanes[1] + (bits >> 16)
                        lanes[2] = lanes[2] + V.minimum(bits >> 16, 1)
                    for k in T.unroll(3):
                        V.store(parts[task, k, column], lanes[k], count)

    return column_sums
