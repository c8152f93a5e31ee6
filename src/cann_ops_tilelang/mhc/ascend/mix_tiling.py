"""How the kernels from logits to mixes divide their work and UB."""

import torch

from cann_ops_tilelang.backends.ascend import UB_BYTES, VECTOR_BYTES

MAX_STREAMS = 8
"""Sinkhorn's backward keeps a matrix and its gradient in registers, one for each row, and there are 32."""

STAGES = 2
LANES = VECTOR_BYTES // 4

NORM_TOKENS = 256
NORM_ELEMENTS = 6144
"""The most tokens, and the most logits in all, in one task of the normalisation."""

MAX_PARTIALS = 128

FUSED_STAGES = 3

_STEP = VECTOR_BYTES // 2
_LONGEST_COPY = 8192  # elements: a whole row of any current model
_FUSED_ROW_BYTES = UB_BYTES - 16 * 1024  # the logits and the mixes take the rest


def span(streams: int) -> int:
    """Return how many lanes a row of a token's matrix takes: the next power of two."""
    return 1 << (streams - 1).bit_length()


def group_tokens(streams: int) -> int:
    """Return how many tokens share a register."""
    return LANES // span(streams)


def split_tokens(streams: int) -> int:
    """Return the most tokens in a task of the split."""
    return 8 * group_tokens(streams)


def split_partials(tokens: int, streams: int, cores: int) -> int:
    """Return the cores of the split's backward. One core adds up their sums, so each must have a pipeline to fill."""
    return min(cores, MAX_PARTIALS, -(-tokens // (STAGES * split_tokens(streams))))


def sinkhorn_tokens(streams: int) -> int:
    """Return the most tokens in a task of Sinkhorn. Its arithmetic far outlasts its copies, so tasks stay small."""
    return 2 * group_tokens(streams)


def max_rounds(streams: int) -> int:
    """Return the most rounds of Sinkhorn's backward. All but the last leave a matrix and its row sums in UB."""
    tiles = 3 * STAGES * sinkhorn_tokens(streams) * streams * streams * 4
    return (UB_BYTES - tiles) // ((streams + 1) * VECTOR_BYTES) + 1


def fused_width(dtype: torch.dtype, streams: int) -> int:
    """Return the most columns of one token that a stage of the fused kernel holds, for each stream and the result."""
    return min(_LONGEST_COPY, _FUSED_ROW_BYTES // (FUSED_STAGES * (streams + 1) * dtype.itemsize) // _STEP * _STEP)


def spread(tokens: int, cores: int, most: int, unit: int = 1) -> tuple[int, int]:
    """Return the tokens in a task and the cores to launch, such that the busiest core has about the least work.

    A task has at most `most` tokens, and otherwise a multiple of `unit`.
    """
    waves = -(-tokens // (cores * most))
    tile = min(most, -(-tokens // (cores * waves * unit)) * unit)
    return tile, min(cores, -(-tokens // tile))
