"""How the mHC kernels divide their work and UB."""

import torch

from cann_ops_tilelang.backends.ascend import UB_BYTES, VECTOR_BYTES

EXPAND_STAGES = 3
MAX_STREAMS = 32

HEAD_TOKENS = 128
"""Tokens in one task of the head. It moves so little that spreading it over the cores matters more than long copies."""

_STEP = VECTOR_BYTES // 2
_LONGEST_COPY = 8192  # elements: a whole row of any current model


def expand_width(dtype: torch.dtype, rows: int) -> int:
    """Return the most columns in a task of the expansion whose stages each hold `rows` rows."""
    return min(_LONGEST_COPY, UB_BYTES // (EXPAND_STAGES * rows * dtype.itemsize) // _STEP * _STEP)


def even_tiles(hidden: int, width: int) -> tuple[int, int]:
    """Split a row into the fewest tiles of at most `width` columns. Return their number and their columns."""
    tiles = -(-hidden // width)
    return tiles, -(-hidden // (tiles * _STEP)) * _STEP
