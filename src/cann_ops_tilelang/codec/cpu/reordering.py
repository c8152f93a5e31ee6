"""The kernel that copies scales between row-major and column-major storage."""

import torch

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu.variants import REORDERED_ROWS

_COLUMNS_AHEAD = 6


@cpu.kernel
def reorder(dtype: torch.dtype) -> V.PrimFunc:
    """A task is a band of rows, whose part of each column is whole cache lines."""
    rows, columns, *strides = V.sizes("rows", "columns", "source_pitch", "source_step", "target_pitch", "target_step")

    @T.prim_func
    def reorder(
        task: T.int64,
        source: T.StridedTensor((rows, columns), strides[:2], V.storage(dtype)),
        target: T.StridedTensor((rows, columns), strides[2:], V.storage(dtype)),
    ) -> None:
        with T.Kernel(1):
            top = V.keep(task * REORDERED_ROWS)
            height = V.keep(T.min(REORDERED_ROWS, rows - top))
            for j in T.serial(columns):
                _prefetch(source, top, j)
                _prefetch(target, top, j)
                for i in T.serial(height):
                    target[top + i, j] = source[top + i, j]

    return reorder


@T.macro
def _prefetch(scales: V.Buffer, top: V.Expr, j: V.Expr) -> None:
    """The processor foresees neither columns that are pages apart, nor a band of rows that is walked downwards."""
    if scales.strides[1] == 1:
        V.prefetch(scales[top + REORDERED_ROWS, j * REORDERED_ROWS], REORDERED_ROWS)
    else:
        V.prefetch(scales[top, j + _COLUMNS_AHEAD], REORDERED_ROWS)
