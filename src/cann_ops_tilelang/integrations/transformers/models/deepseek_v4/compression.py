"""The compressed entries of a layer, and which of them each query sees."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as plain

from cann_ops_tilelang.attention.compression import compress_forward
from cann_ops_tilelang.attention.lightning_indexer import lightning_indexer
from cann_ops_tilelang.integrations.transformers.parts.attention import rotate
from cann_ops_tilelang.integrations.transformers.parts.base import is_bare, is_on_cpu


def is_usual(compressor: Any) -> bool:
    """Tell whether `compress` may stand in for a compressor's forward and for its indexer's."""
    if not is_bare(compressor, plain.DeepseekV4Compressor):
        return False
    indexer = compressor.indexer
    return indexer is None or (
        is_bare(indexer, plain.DeepseekV4Indexer) and is_bare(indexer.scorer, plain.DeepseekV4IndexerScorer)
    )


def table_of(cos: Tensor, sin: Tensor) -> Tensor:
    """Return angles as the kernels take them. transformers has each twice."""
    return torch.cat([cos[..., ::2], sin[..., ::2]], -1).float()


def rotate_end(x: Tensor, table: Tensor) -> Tensor:
    """Rotate the last columns of `(batch, tokens, heads, D)`."""
    kept, rotated = x.split([x.shape[-1] - table.shape[-1], table.shape[-1]], -1)
    return torch.cat([kept, rotate(rotated, table, True)], -1)


def compress(
    compressor: Any, x: Tensor, q_residual: Tensor, position_ids: Tensor, counts: Tensor, cache: Any, first_row: int
) -> tuple[Tensor, Tensor]:
    """Return the entries, and for each query the indices of those that it sees, which count from `first_row`.

    `counts` has the number of real tokens before each position, and after the last.
    """
    indexer, own = compressor.indexer, counts[:, -x.shape[1] - 1 :]
    places = _places_in_tail(compressor, own, cache)
    entries = _entries(compressor, "compressor", compressor.overlap_groups, x, counts, cache, places)
    # A padding token sees none.
    visible = (own[:, 1:] // compressor.compress_rate).where(own[:, 1:] > own[:, :-1], 0)
    must_choose = indexer is not None and entries.shape[1] > indexer.index_topk
    with torch.no_grad():
        if must_choose or (indexer is not None and cache is not None):
            keys = _entries(indexer, "indexer", 1, x, counts, cache, places)
        if must_choose:
            chosen = _choose(indexer, x, q_residual, position_ids, keys, visible)
            return entries, (chosen + first_row).where(chosen >= 0, -1)
    every = torch.arange(first_row, first_row + entries.shape[1], dtype=torch.int32, device=x.device)
    return entries, every.where(every < visible[..., None] + first_row, -1)


def _has_no_history(cache: Any, index: int) -> bool:
    """Tell whether a cache is the usual one, which keeps only the entries and the tokens of an unfinished group."""
    layer = cache.layers[index]
    return type(layer) is cache_utils.DynamicSlidingWindowCompressedLayer and not (
        cache.offloading or layer.record_past
    )


def _places_in_tail(compressor: Any, counts: Tensor, cache: Any) -> list[int] | None:
    """In a step of decoding that completes no group, return where in the unfinished one each sequence's token goes."""
    if cache is None or counts.shape[1] != 2 or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    if not is_on_cpu(counts):  # reading them would wait for the device
        return None
    if not (_has_no_history(cache, compressor.layer_idx) and cache.layers[compressor.layer_idx].compression_tails):
        return None
    rate, pairs = compressor.compress_rate, counts.tolist()
    if any(after == before or after % rate == 0 for before, after in pairs):
        return None
    return [before % rate + compressor.overlap_groups * rate for before, _ in pairs]


def _entries(
    module: Any, name: str, overlap: int, x: Tensor, counts: Tensor, cache: Any, places: list[int] | None
) -> Tensor:
    """Pool the tokens for a compressor or an indexer, and return all of its entries so far."""
    values, gates, layer = module.kv_proj(x), module.gate_proj(x), module.layer_idx
    tail = None if cache is None else cache.get_compression_tail(layer, name=name)
    if tail is not None and places is not None and (torch.is_inference_mode_enabled() or not tail.is_inference()):
        token = torch.cat([values, gates], -1)[:, 0]
        if len(set(places)) == 1:
            tail[:, places[0]] = token
        else:
            tail[range(len(places)), places] = token.to(tail.dtype)
        return cache.layers[layer].compressed_states[name]

    bias, groups = module.position_bias, None
    if cache is None or (tail is None and _has_no_history(cache, layer)):
        pooled, positions, tail = _pool(values, gates, bias, counts, overlap, wants_tail=cache is not None)
    else:
        pooled, positions, tail, groups = plain.compress_kv(values, gates, bias, counts, tail, overlap)
    pooled = module.kv_norm(pooled)
    table = table_of(*module.rotary_emb(pooled, position_ids=positions, layer_type="compress"))
    entries = rotate_end(pooled[:, :, None], table)[:, :, 0]
    if cache is None:
        return entries
    options = {"group_size": module.compress_rate, "name": name, "tail": tail, "groups": groups}
    return cache.update_compressed_states(entries, layer, counts, x.shape[1], **options)


def _pool(
    values: Tensor, gates: Tensor, bias: Tensor, counts: Tensor, overlap: int, wants_tail: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For the start of a sequence, return the entries, their positions, and the tokens that later ones will need."""
    (batch, tokens, _), rate = values.shape, len(bias)
    counts, numbers = counts[:, -tokens:].contiguous(), torch.arange(-(-tokens // rate) * rate, device=values.device)

    def tokens_numbered(wanted: Tensor) -> Tensor:
        """Find real tokens by their number among those."""
        return torch.searchsorted(counts, wanted + 1).where((wanted >= 0) & (wanted < counts[:, -1:]), -1)

    members = tokens_numbered(numbers.expand(batch, -1)).view(batch, -1, rate)
    pooled, tail = compress_forward(values, gates, bias.float(), members, bool(overlap)), None
    if wants_tail:
        first = (counts[:, -1:] // rate - overlap) * rate
        last = tokens_numbered(first + torch.arange((1 + overlap) * rate, device=values.device))[..., None]
        tail = torch.cat([each.take_along_dim(last.clamp(min=0), 1) for each in (values, gates)], -1).where(
            last >= 0, 0
        )
    return pooled, numbers[None, ::rate], tail


def _choose(indexer: Any, x: Tensor, q_residual: Tensor, position_ids: Tensor, keys: Tensor, visible: Tensor) -> Tensor:
    table = table_of(*indexer.rotary_emb(x, position_ids=position_ids, layer_type="compress"))
    q = rotate_end(indexer.q_b_proj(q_residual).unflatten(-1, (indexer.num_heads, indexer.head_dim)), table)
    # The scorer's two scales are positive, and change no order.
    return lightning_indexer(q, indexer.scorer.weights_proj(x).float(), keys.to(q.dtype), visible, indexer.index_topk)
