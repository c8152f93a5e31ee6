"""How the gate's kernels divide their work and UB."""

import functools

import torch

from cann_ops_tilelang.backends.ascend import UB_BYTES, VECTOR_BYTES

MAX_GROUP = 4
"""The most streams whose weights one core of the forward holds."""

MAX_BACKWARD_STREAMS = 8
"""The backward keeps a register for each stream's gate, and a statistic of all streams in one block of UB."""

_STEP = VECTOR_BYTES // 2
_ROW_BYTES = UB_BYTES - 1024  # the statistics take the rest


def forward_width(dtype: torch.dtype) -> int:
    """Return the longest row of the forward. UB holds two hidden states, two values, three keys and the weights."""
    return _ROW_BYTES // (7 * dtype.itemsize + 4 * MAX_GROUP) // _STEP * _STEP


def forward_group(tokens: int, streams: int, cores: int) -> int:
    """Return how many streams of a token one core takes, so that the fewest bytes move.

    Each group reads the token's value again, and each core reads its group's weights, which are twice as wide.
    """
    groups = [group for group in range(1, MAX_GROUP + 1) if streams % group == 0]
    return min(groups, key=lambda group: tokens * streams // group + 2 * group * cores)


def backward_share(hidden: int, streams: int) -> int:
    """Return how many columns of the value's gradient the core of each stream sums."""
    return -(-hidden // (streams * _STEP)) * _STEP


@functools.cache
def backward_width(dtype: torch.dtype, streams: int, versions: int) -> int:
    """Return the longest row of the backward, with `versions` of the buffers that become its results."""

    def row_bytes(width: int) -> int:
        shares = versions * max(streams - 1, 1)
        return 2 * 4 * width + dtype.itemsize * ((4 + 2 * versions) * width + shares * backward_share(width, streams))

    return next(width for width in range(forward_width(dtype) * 2, 0, -_STEP) if row_bytes(width) <= _ROW_BYTES)
