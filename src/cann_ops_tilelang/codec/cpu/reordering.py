"""The kernel that copies scales between row-major and column-major storage."""

import torch

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu.variants import REORDERED_ROWS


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
            for j, i in T.grid(columns, V.keep(T.min(REORDERED_ROWS, rows - top))):
                target[top + i, j] = source[top + i, j]

    return reorder
