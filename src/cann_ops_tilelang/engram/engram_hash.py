"""From n-grams of token ids to rows of the Engram tables."""

import torch
from torch import Tensor

from cann_ops_tilelang.engram.ascend import engram_hash as ascend
from cann_ops_tilelang.engram.cpu import engram_hash as cpu
from cann_ops_tilelang.engram.cuda import engram_hash as cuda
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator

LONGEST = Limit("longest n-gram", cpu=64, ascend=64, cuda=64)
TABLES = Limit("count of tables for each n-gram length", cpu=1024, ascend=1024, cuda=1024)

_launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)

_INT32, _INT64 = (torch.int32,), (torch.int64,)


def engram_hash(
    ngram_token_ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    offsets: Tensor,
    image_token_mask: Tensor | None = None,
) -> Tensor:
    """Return a row index for each layer, token, n-gram length and table.

    For the n-gram of n + 1 tokens, n = 1 … M - 1, its table j, and column c = (n - 1) * tables + j:

        hash[l, t, n]   = XOR over i = 0 … n of ngram_token_ids[t, i] * multipliers[l, i]
        result[l, t, c] = hash[l, t, n] mod vocab_sizes[l, n - 1, j] + offsets[l, c]

    The products are signed 64-bit and wrap. The remainder is never negative.

    Args:
        ngram_token_ids: `(tokens, M)` int32, where M ≥ 2 is the longest n-gram.
        multipliers: `(layers, M)` int64.
        vocab_sizes: `(layers, M - 1, tables)` int32, all positive. The CPU raises `ValueError` for one that is not;
            an accelerator cannot without waiting, and that table's indices are then unspecified.
        offsets: `(layers, (M - 1) * tables)` int32. Usually each is the sum of its layer's earlier sizes.
        image_token_mask: `(tokens,)` bool. Where it is true, every index is -1.

    Returns:
        `(layers, tokens, (M - 1) * tables)` int32.
    """
    return _engram_hash(ngram_token_ids, multipliers, vocab_sizes, offsets, image_token_mask)


@operator()
def _engram_hash(
    call: Call,
    ngram_token_ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    offsets: Tensor,
    image_token_mask: Tensor | None,
) -> Tensor:
    tokens, longest = check.axes("ngram_token_ids", ngram_token_ids, _INT32, "tokens", "longest n-gram")
    if longest < 2:
        raise ValueError(f"ngram_token_ids must have 2 or more columns, got shape {tuple(ngram_token_ids.shape)}")
    layers, _, tables = check.axes("vocab_sizes", vocab_sizes, _INT32, "layers", "longest n-gram - 1", "tables")
    check.tensor("vocab_sizes", vocab_sizes, _INT32, (layers, longest - 1, tables))
    check.not_empty("vocab_sizes", vocab_sizes.shape)
    check.tensor("multipliers", multipliers, _INT64, (layers, longest))
    check.tensor("offsets", offsets, _INT32, (layers, (longest - 1) * tables))
    if image_token_mask is not None:
        check.tensor("image_token_mask", image_token_mask, (torch.bool,), (tokens,))
    LONGEST.require(call, longest)
    TABLES.require(call, tables)
    indices = call.empty((layers, tokens, (longest - 1) * tables), torch.int32)
    if tokens:
        _launch(
            call,
            ngram_token_ids=ngram_token_ids,
            multipliers=multipliers,
            vocab_sizes=vocab_sizes,
            offsets=offsets,
            image_token_mask=image_token_mask,
            indices=indices,
        )
    return indices
