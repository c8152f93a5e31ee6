"""The operators of expert routing in plain PyTorch. They compute in `precision`, and round where the contracts do."""

from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.codec import layout
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.codec.quantized import QuantTensor
from cann_ops_tilelang.moe import scalars
from cann_ops_tilelang.moe.arguments import EPSILON, REPLICA_STEP


def topk_gate(scores: Tensor, num_topk: int) -> Tensor:
    """See `cann_ops_tilelang.topk_gate`."""
    return scores.argsort(stable=True, descending=True)[:, :num_topk].contiguous()


def normalize_weight(topk_weights: Tensor, *, precision: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
    """See `cann_ops_tilelang.normalize_weight`."""
    weights = topk_weights.to(precision)
    denominator = weights.sum(1) + EPSILON
    return denominator.to(topk_weights.dtype), (weights / denominator[:, None]).to(topk_weights.dtype)


def score(logits: Tensor, scoring_func: str, precision: torch.dtype = torch.float64) -> Tensor:
    """Return the scores of `moe_topk_gate`."""
    z, name = logits.to(precision), scoring_func.lower()
    if name == "sqrtsoftplus":
        return torch.nn.functional.softplus(z).sqrt()
    return z.sigmoid() if name == "sigmoid" else z.softmax(-1) if name == "softmax" else z


def keys(
    logits: Tensor,
    scores: Tensor,
    scoring_func: str,
    bias: Tensor | None,
    image_bias: Tensor | None,
    image_token_mask: Tensor | None,
) -> Tensor:
    """Return what `moe_topk_gate` ranks the experts by, in fp32."""
    plain = (logits if scoring_func.lower() == "softmax" else scores).detach().float()
    text = plain if bias is None else plain + bias
    return (
        text
        if image_bias is None or image_token_mask is None
        else text.where(~image_token_mask[:, None], plain + image_bias)
    )


def group_scores(keys: Tensor, num_groups: int) -> Tensor:
    """Return the sum of each group's two largest keys."""
    return keys.unflatten(1, (num_groups, keys.shape[1] // num_groups)).topk(2).values.sum(2)


def eligible(keys: Tensor, num_groups: int, num_topk_groups: int) -> Tensor:
    """Return each token's experts that its best groups have, in ascending order."""
    if num_groups == num_topk_groups:
        return torch.arange(keys.shape[1], device=keys.device).expand_as(keys)
    groups, size = topk_gate(group_scores(keys, num_groups), num_topk_groups).sort().values, keys.shape[1] // num_groups
    return (groups[..., None] * size + torch.arange(size, device=keys.device)).flatten(1)


def moe_topk_gate(
    logits: Tensor,
    num_topk: int,
    use_shared_as_routed: bool,
    num_shared_experts: int,
    routed_scaling_factor: float,
    ep_rank: int,
    scoring_func: str = "identity",
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    image_bias: Tensor | None = None,
    image_token_mask: Tensor | None = None,
    fix_routing_mask: Tensor | None = None,
    to_physical_map: Tensor | None = None,
    logical_count: Tensor | None = None,
    unmapped_topk_idx: Tensor | None = None,
    force_random: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    scores: Tensor | None = None,
    *,
    num_groups: int = 0,
    num_topk_groups: int = 0,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """See `cann_ops_tilelang.moe_topk_gate`."""
    (tokens, experts), shared = logits.shape, num_shared_experts if use_shared_as_routed else 0
    u = score(logits, scoring_func, precision)
    ranked = keys(logits, u, scoring_func, bias, image_bias, image_token_mask)
    candidates = eligible(ranked, num_groups, num_topk_groups)
    chosen = candidates.gather(1, topk_gate(ranked.gather(1, candidates), num_topk))
    rows = torch.arange(tokens, device=logits.device)[:, None]
    is_live = rows >= 0 if mask is None else mask[:, None]
    is_routed = is_live if force_random is None else is_live & ~force_random[:, None]
    if fix_routing_mask is not None and unmapped_topk_idx is not None:
        chosen = unmapped_topk_idx.where(is_routed & fix_routing_mask[:, None], chosen)
    weights = u.gather(1, chosen)
    weights = weights / (weights.sum(1, keepdim=True) + EPSILON) * routed_scaling_factor
    weights = torch.cat([weights, weights.new_ones(tokens, shared)], 1).to(logits.dtype)
    indices = torch.cat([chosen, torch.arange(experts, experts + shared, device=rows.device).expand(tokens, shared)], 1)
    if to_physical_map is not None and logical_count is not None:
        indices = to_physical_map[indices, (ep_rank + REPLICA_STEP * rows) % logical_count[indices]].long()
    if force_random is not None:
        choices = experts + shared if logical_count is None else int(logical_count.sum())
        drawn, drawn_weights = _random_slots(ep_rank, rows, num_topk + shared, choices)
        indices, weights = indices.where(is_routed, drawn), weights.where(is_routed, drawn_weights)
    if unmapped_topk_idx is not None:
        unmapped_topk_idx.copy_(chosen.where(is_routed, -1))
    if scores is not None:
        scores.copy_(u.detach().where(is_routed, 0))
    indices, weights = indices.where(is_live, -1), weights.where(is_live, 0)
    return (indices, weights) if out is None else (out[0].copy_(indices), out[1].copy_(weights))


def moe_topk_gate_forward(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    """See `cann_ops_tilelang.moe_topk_gate_forward`."""
    return moe_topk_gate(*arguments, **keywords if len(arguments) > 6 else {"scoring_func": "sqrtsoftplus"} | keywords)


def _random_slots(ep_rank: int, rows: Tensor, count: int, choices: int) -> tuple[Tensor, Tensor]:
    def hashes(slots: Tensor) -> Tensor:
        state = torch.tensor(ep_rank * scalars.RANK_FACTOR, device=rows.device)
        for term in (rows, slots + 1):
            state = (state + term) & 0xFFFFFFFF
            for shift, factor in scalars.MIXING:
                state = (state ^ (state >> shift)) * factor & 0xFFFFFFFF
        return state

    slots = torch.arange(count, device=rows.device)
    drawn = hashes(slots) % (choices - slots)
    for slot in reversed(range(count)):
        drawn[:, slot + 1 :] += drawn[:, slot + 1 :] >= drawn[:, slot, None]
    return drawn, ((hashes(slots + scalars.WEIGHT_STREAM) >> 8) + 1).float() / 2**24


def moe_topk_gate_backward(
    scores: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    grad_topk_weights: Tensor,
    routed_scaling_factor: float,
    scoring_func: str = "sqrtsoftplus",
    mask: Tensor | None = None,
    grad_scores_sum: Tensor | None = None,
    out: Tensor | None = None,
    *,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.moe_topk_gate_backward`."""
    u, is_used, experts = scores.to(precision), topk_idx >= 0, topk_idx.clamp_min(0)
    w, g = (each.to(precision).where(is_used, 0) for each in (topk_weights, grad_topk_weights))
    total = u.gather(1, experts).where(is_used, 0).sum(1, keepdim=True) + EPSILON
    terms = (routed_scaling_factor * g - (g * w).sum(1, keepdim=True)) / total
    grad = torch.zeros_like(u).scatter_add(1, experts, terms.where(is_used, 0))
    if mask is not None and grad_scores_sum is not None and len(u):
        h = grad_scores_sum.to(precision).repeat_interleave(len(u) // len(grad_scores_sum), 0)
        whole = u.sum(1, keepdim=True)
        grad = grad + ((h - (h * u).sum(1, keepdim=True) / whole) / whole).where(mask[:, None], 0)
    result = (grad * -(-u * u).expm1() / (2 * u)).where(u != 0, 0).float()
    return result if out is None else out.copy_(result)


def get_fused_mapping(
    topk_idx: Tensor, num_experts: int, num_expanded_tokens: int, alignment: int, force_no_sync: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, list[int]]:
    """See `cann_ops_tilelang.get_fused_mapping`."""
    experts, order = topk_idx.flatten().remainder(num_experts + 1).sort(stable=True)  # the empty slots come last
    counts = experts.new_zeros(num_experts + 1).scatter_add(0, experts, torch.ones_like(experts))
    lengths = (counts + alignment - 1) // alignment * alignment
    ends = lengths.cumsum(0)
    starts, slots = ends - lengths, len(order)
    listed = [] if num_expanded_tokens or force_no_sync else lengths[:-1].tolist()
    most = (slots + min(slots, num_experts) * (alignment - 1)) // alignment * alignment
    rows = num_expanded_tokens or (most if force_no_sync else sum(listed))
    rank = torch.arange(slots, device=order.device) - (counts.cumsum(0) - counts)[experts]
    places = torch.where(experts < num_experts, starts[experts] + rank, rows)

    def by_row(values: Tensor) -> Tensor:
        return values.new_full((rows + 1,), -1).scatter(0, places, values)[:rows].int()

    positions = torch.empty_like(order).scatter(0, order, places.where(places < rows, -1)).view(topk_idx.shape).int()
    maps = by_row(experts), by_row(order // topk_idx.shape[1]), by_row(order), positions
    return *maps, starts[:-1].int(), ends[:-1].int(), lengths[:-1].int(), listed


def expand_to_fused(
    x: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor, *, precision: torch.dtype = torch.float64
) -> Tensor:
    """See `cann_ops_tilelang.expand_to_fused`. Only the gradient is summed in `precision`."""
    (tokens, topk), rows = token_topk_to_pos.shape, len(pos_to_expert)
    owners = torch.arange(tokens, device=x.device).repeat_interleave(topk)
    places = token_topk_to_pos.flatten().long().remainder(rows + 1)
    sources = owners.new_full((rows + 1,), tokens).scatter(0, places, owners)[:rows]
    wide = x.to(precision) if x.requires_grad else x
    return torch.cat([wide, wide.new_zeros(1, x.shape[1])]).index_select(0, sources).to(x.dtype)


def expand_to_fused_with_sf(
    x: QuantTensor,
    num_per_channels: int,
    token_topk_to_pos: Tensor,
    pos_to_expert: Tensor,
    use_tma_aligned_col_major_sf: bool = False,
) -> QuantTensor:
    """See `cann_ops_tilelang.expand_to_fused_with_sf`."""
    data, sf = (expand_to_fused(each, token_topk_to_pos, pos_to_expert) for each in x)
    if not use_tma_aligned_col_major_sf:
        return data, sf
    stored = layout.scale_layout(config.thread_state.simulated or sf.device.type).stored_rows(len(sf), sf.dtype)
    return data, sf.new_zeros(sf.shape[1], stored).T[: len(sf)].copy_(sf)


def reduce_fused(
    x: Tensor | tuple[Tensor, Tensor],
    topk_weights: Tensor | None,
    token_topk_to_pos: Tensor,
    fp8_format: str = "",
    sf: Tensor | None = None,
    out: Tensor | None = None,
    *,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.reduce_fused`."""
    rows, scale = (x, None) if isinstance(x, Tensor) else x
    values = rows.to(precision) if scale is None else rows.to(precision) * scale[:, None]
    values = values if len(rows) else values.new_zeros(1, rows.shape[1])
    is_used, terms = token_topk_to_pos[..., None] >= 0, values[token_topk_to_pos.clamp_min(0)]
    if topk_weights is not None:
        terms = terms * topk_weights[..., None].where(is_used, 0)
    total = terms.where(is_used, 0).sum(1)
    if fp8_format:
        result = (total if sf is None else total * sf).clamp(-E4M3.largest, E4M3.largest).to(torch.float8_e4m3fn)
    else:
        result = total.to(rows.dtype)
    return result if out is None else out.copy_(result)


def reduce_fused_backward(
    grad: Tensor,
    x: Tensor,
    topk_weights: Tensor,
    token_topk_to_pos: Tensor,
    pos_to_expert: Tensor,
    *,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """See `cann_ops_tilelang.reduce_fused_backward`."""
    places, rows = token_topk_to_pos.long().remainder(len(x) + 1), torch.cat([x, x.new_zeros(1, x.shape[1])])
    wide = grad.to(precision)[:, None]
    grad_x = torch.zeros_like(rows).index_put((places,), (topk_weights[..., None] * wide).to(x.dtype))
    return grad_x[: len(x)], (rows[places] * wide).sum(2).float()
