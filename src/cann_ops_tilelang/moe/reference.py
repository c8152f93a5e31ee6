"""The operators of expert routing in plain PyTorch. They compute in `precision`, and round where the contracts do."""

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.codec import layout
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.codec.quantized import QuantTensor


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
