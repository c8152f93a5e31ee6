"""How the norms' kernels lay out UB. A task is a band of whole rows, and each core reads the weights once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.backends.ascend import UB_BYTES
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.codec.ascend.decoders import Tile
from cann_ops_tilelang.codec.ascend.producers import copy_in
from cann_ops_tilelang.codec.ascend.storage import require_sides
from cann_ops_tilelang.codec.ascend.windows import declare_rows
from cann_ops_tilelang.runtime import Call

ROW_BYTES = 32 << 10
"""In the longest row."""

_WIDTHS, _BAND_ELEMENTS = (512, 2048, 8192, 16384), 8192
_ROOM = UB_BYTES - 4096  # the statistics and the padding take the rest


def band_for(call: Call, x: Tensor) -> tuple[tuple[int, int], int]:
    """Return the shape of the buffers that hold a band, and how many cores have one."""
    tokens, hidden = x.shape
    require_sides(call, tokens)
    call.require_at_most("hidden size", hidden, ROW_BYTES // x.itemsize, str(x.dtype))
    width = next(width for width in _WIDTHS if width >= hidden)
    rows = max(_BAND_ELEMENTS // width, 1)
    return (rows, width), min(call.cores, -(-tokens // rows))


def stages(fixed_bytes: int, staged_bytes: int) -> int:
    """Return how many versions of its copied buffers a kernel can have."""
    return 2 if fixed_bytes + 2 * staged_bytes <= _ROOM else 1


def declare(name: str, dtype: torch.dtype | None) -> A.Buffer:
    """Declare a matrix, or without a dtype one that is passed as `None`."""
    return T.Tensor((1, 1), "float32") if dtype is None else declare_rows(name, A.element(dtype))


def allocate(shape: tuple[int, ...], dtype: torch.dtype | None) -> A.Buffer:
    """Allocate a buffer in UB, or without a dtype return `None`."""
    return None if dtype is None else T.alloc_shared(shape, A.element(dtype))


def fetch(
    matrices: Sequence[A.Buffer], buffers: Sequence[A.Buffer], top: A.Expr, height: A.Expr, hidden: A.Expr
) -> None:
    """Copy rows of each matrix that has a buffer. In a kernel, this loop would give them all one name."""
    for matrix, buffer in zip(matrices, buffers, strict=True):
        if buffer is not None:
            copy_in(matrix, buffer, Tile(top, 0, height, hidden))
