"""How the kernels on the streams and the projection divide UB."""

import torch

from cann_ops_tilelang.backends.ascend import UB_BYTES, VECTOR_BYTES

STAGES = 3
"""A load, the arithmetic and a store all overlap, even where a result replaces its input."""

MAX_MIXED_STREAMS = 16
"""The most streams that mix with each other. The code for that grows with their square."""

RECOMPUTE_LAYERS = 16
"""Layers in one launch. The next launch reads one residual back, which is under 5% of the bytes up to 8 streams."""

MERGE_LOGITS = 32
"""Rows of `fn` in one launch."""

MERGE_FORWARD_COLUMNS, MERGE_BACKWARD_COLUMNS = 256, 128
"""Columns of `fn` in one task. They are few, because `fn` is small and should still reach every core."""


_STEP = VECTOR_BYTES // 2
_LONGEST_COPY = 8192  # elements: a whole row of any current model
_ROW_BYTES = UB_BYTES - 8 * 1024  # the mixes and their gradients take the rest


def apply_forward_width(dtype: torch.dtype, streams: int) -> int:
    return _width(STAGES * (streams + 1) * dtype.itemsize)


def apply_backward_width(dtype: torch.dtype, streams: int) -> int:
    return _width(STAGES * (2 * streams + 1) * dtype.itemsize)


def post_forward_width(dtype: torch.dtype, streams: int) -> int:
    return _width(STAGES * (2 * streams + 1) * dtype.itemsize)


def post_backward_width(dtype: torch.dtype, streams: int) -> int:
    return _width(STAGES * (3 * streams + 2) * dtype.itemsize)


def recompute_width(dtype: torch.dtype, streams: int) -> int:
    """UB holds two each of the initial residual, a later one, a layer's input and its output."""
    return _width(2 * (2 * streams + 2) * dtype.itemsize)


def project_forward_width(dtype: torch.dtype) -> int:
    return _width(STAGES * (dtype.itemsize + 4))


def project_backward_width(dtype: torch.dtype) -> int:
    return _width(STAGES * (2 * dtype.itemsize + 2 * 4))


def _width(column_bytes: int) -> int:
    """Return the most columns in a task, if each takes this much of UB."""
    return min(_LONGEST_COPY, _ROW_BYTES // column_bytes // _STEP * _STEP)
