"""The launches of the indexer. For each *slab* of queries, one kernel scores the keys and one chooses among them."""

from collections.abc import Callable

import torch
from torch import Tensor

from cann_ops_tilelang.attention.tiled.padding import padded, round_up, width_of
from cann_ops_tilelang.runtime import Call

_SLAB_BYTES = 32 << 20  # so that the scores stay in L2


def choose(
    call: Call,
    tile: tuple[int, int],
    kernels: tuple[Callable[..., None], Callable[..., None]],
    operands: tuple[Tensor, Tensor, Tensor, Tensor],
    indices: Tensor,
) -> None:
    """`tile` is the heads and the keys that the first kernel takes at a time."""
    (q, weights, keys, counts), (score_keys, keep_best) = operands, kernels
    (batch, tokens, own_heads, _), rows, k = q.shape, keys.shape[1], indices.shape[2]
    if not batch * tokens:
        return
    heads, width, pitch = round_up(own_heads, tile[0]), width_of(q), round_up(max(rows, 1), tile[1])
    q, weights, keys = padded(q, heads, width), padded(weights, heads), padded(keys, width)
    counts = counts.clamp(0, rows).int().contiguous()

    # A slab is some whole sequences, or a part of one.
    most = max(_SLAB_BYTES // (4 * pitch), 1)
    sequences, length = min(max(most // tokens, 1), batch), min(most, tokens)
    scratch = call.empty((sequences, length, pitch), torch.float32)
    for top in range(0, batch, sequences):
        for first in range(0, tokens, length):
            own = slice(top, top + sequences), slice(first, first + length)
            scores = scratch[: batch - top, : tokens - first]
            if rows:
                score_keys(q[own], weights[own], keys[own[0]], counts[own], scores, own_heads, k)
            keep_best(call.cores, *(each.flatten(0, 1) for each in (scores, counts[own], indices[own])))
