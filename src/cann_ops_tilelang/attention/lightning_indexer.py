"""Choosing the keys that each query of sparse attention will see."""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.ascend import lightning_indexer as ascend
from cann_ops_tilelang.attention.cpu import lightning_indexer as cpu
from cann_ops_tilelang.attention.cuda import lightning_indexer as cuda
from cann_ops_tilelang.attention.operands import WIDEST_HEAD
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator
from cann_ops_tilelang.runtime.indices import require_between

INDEXER_HEAD_SIZE = Limit("head size", cpu=WIDEST_HEAD, ascend=256, cuda=256)

_choose = Launchers(cpu=cpu.choose, ascend=ascend.choose, cuda=cuda.choose)


def lightning_indexer(q: Tensor, weights: Tensor, keys: Tensor, counts: Tensor, k: int) -> Tensor:
    """Return `(batch, tokens, k)` int32: each query's `k` best keys in rising order, and -1 in the slots left over.

        score[c] = Σ_h weights[h] * max(0, Σ_d q[h, d] * keys[c, d])        for c < count, in fp32

    Of equal scores the lower key wins, and NaN is the highest. The scores are held for a few queries at a time. There
    is no gradient.

    Args:
        q: `(batch, tokens, heads, D)`, bf16 or fp32.
        weights: `(batch, tokens, heads)` fp32.
        keys: `(batch, rows, D)` in the dtype of `q`.
        counts: `(batch, tokens)`, int32 or int64, from 0 to `rows`. A query sees that many of the first keys. An
            accelerator takes the nearest count in that range.
    """
    return _lightning_indexer(q, weights, keys, counts, k)


@operator()
def _lightning_indexer(call: Call, q: Tensor, weights: Tensor, keys: Tensor, counts: Tensor, k: int) -> Tensor:
    batch, tokens, heads, size = shape = check.axes("q", q, check.ACTIVATIONS, "batch", "tokens", "heads", "D")
    check.not_empty("q", shape, 2)
    check.tensor("weights", weights, check.FP32, (batch, tokens, heads))
    rows = check.axes("keys", keys, (q.dtype,), "batch", "rows", "D")[1]
    check.tensor("keys", keys, (q.dtype,), (batch, rows, size))
    check.tensor("counts", counts, check.INDICES, (batch, tokens))
    check.count("k", k)
    INDEXER_HEAD_SIZE.require(call, size)
    if rows > 2**24:
        call.refuse(f"takes at most 2**24 keys, got {rows}")
    require_between(call, "counts", counts, 0, rows)
    indices = call.empty((batch, tokens, k), torch.int32)
    _choose(call, q=q, weights=weights, keys=keys, counts=counts, indices=indices)
    return indices
