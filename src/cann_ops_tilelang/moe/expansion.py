"""Copying each token to its rows in the expert-major layout. `reduction.py` has the gradients."""

import torch
from torch import Tensor

from cann_ops_tilelang.codec import layout
from cann_ops_tilelang.codec.quantized import QuantTensor
from cann_ops_tilelang.moe import mapping
from cann_ops_tilelang.moe.arguments import Mapping
from cann_ops_tilelang.moe.ascend import expansion as ascend
from cann_ops_tilelang.moe.cpu import expansion as cpu
from cann_ops_tilelang.moe.cuda import expansion as cuda
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator
from cann_ops_tilelang.runtime.indices import require_between

ROW_BYTES = Limit("count of bytes in a row", cpu=2**62, ascend=ascend.MOST_ROW_BYTES, cuda=2**62)

_INTEGERS = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
_DTYPES = (*layout.VALUE_DTYPES, torch.float8_e4m3fn, torch.float8_e5m2, *_INTEGERS)

launch = Launchers(cpu=cpu.expand, ascend=ascend.expand, cuda=cuda.expand)


def expand_to_fused(x: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor) -> Tensor:
    """Return `(rows, hidden)`, in which row `token_topk_to_pos[t, k]` has the bits of `x[t]`, and padding is zero.

    Args:
        x: `(tokens, hidden)`: floats of up to 32 bits, or integers.
        token_topk_to_pos: `(tokens, topk)` int32. The CPU raises `ValueError` for an entry that is neither a row nor
            -1, and an accelerator takes it for -1.
        pos_to_expert: `(rows,)` int32, negative for padding. Every other row must belong to exactly one slot, as it
            does in the results of `get_fused_mapping`.
    """
    return _expand_to_fused(x, token_topk_to_pos, pos_to_expert)


def expand_to_fused_with_sf(
    x: QuantTensor,
    num_per_channels: int,
    token_topk_to_pos: Tensor,
    pos_to_expert: Tensor,
    use_tma_aligned_col_major_sf: bool = False,
) -> QuantTensor:
    """Do what `expand_to_fused` does to both tensors of a quantized pair. The scales of padding are zero too.

    Args:
        x: A result of `per_token_cast`, in any format and layout.
        num_per_channels: The size of its groups.
        use_tma_aligned_col_major_sf: Whether the new scales are column-major, laid out as that cast's are.
    """
    return _expand_to_fused_with_sf(
        *layout.split_pair(x), num_per_channels, token_topk_to_pos, pos_to_expert, use_tma_aligned_col_major_sf
    )


@operator(needs_cores=True)
def _expand_to_fused(call: Call, x: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor) -> Tensor:
    _check_rows(call, x, "token_topk_to_pos", token_topk_to_pos, torch.int32)
    (rows,) = check.axes("pos_to_expert", pos_to_expert, (torch.int32,), "rows")
    require_between(call, "token_topk_to_pos", token_topk_to_pos, -1, rows - 1)
    return _expanded(call, x, token_topk_to_pos, pos_to_expert)


@operator(needs_cores=True)
def _expand_to_fused_with_sf(
    call: Call,
    data: Tensor,
    sf: Tensor,
    num_per_channels: int,
    token_topk_to_pos: Tensor,
    pos_to_expert: Tensor,
    use_tma_aligned_col_major_sf: bool,
) -> tuple[Tensor, Tensor]:
    layout.pair(data, sf, (1, layout.group_size("num_per_channels", num_per_channels)))
    for part in (data, sf):
        _check_rows(call, part, "token_topk_to_pos", token_topk_to_pos, torch.int32)
    (rows,) = check.axes("pos_to_expert", pos_to_expert, (torch.int32,), "rows")
    require_between(call, "token_topk_to_pos", token_topk_to_pos, -1, rows - 1)
    new_data = _expanded(call, data, token_topk_to_pos, pos_to_expert)
    new_sf = _expanded(call, sf, token_topk_to_pos, pos_to_expert)
    if not use_tma_aligned_col_major_sf:
        return new_data, new_sf
    stored = call.zeros((sf.shape[1], layout.scale_layout(call.backend).stored_rows(rows, sf.dtype)), sf.dtype)
    return new_data, stored.T[:rows].copy_(new_sf).detach()


@operator(needs_cores=True)
def moe_dispatch(
    call: Call, x: Tensor, topk_idx: Tensor, num_experts: int, alignment: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The mapping and the expansion in one call, for `nn`."""
    rows = mapping.most_rows(call, topk_idx, num_experts, alignment)
    _check_rows(call, x, "topk_idx", topk_idx, torch.int64)
    pos_to_expert, positions = call.empty((rows,), torch.int32), call.empty(topk_idx.shape, torch.int32)
    psum = call.empty((num_experts,), torch.int32)
    wanted = Mapping(pos_to_expert, positions, psum=psum)
    mapping.launch(call, topk_idx=topk_idx, experts=num_experts, alignment=alignment, mapping=wanted)
    return _expanded(call, x, positions, pos_to_expert), positions, psum


def _check_rows(call: Call, x: Tensor, name: str, slots: Tensor, dtype: torch.dtype) -> None:
    tokens, hidden = shape = check.axes("x", x, _DTYPES, "tokens", "hidden")
    check.not_empty("x", shape, first_axis=1)
    check.tensor(name, slots, (dtype,), (tokens, check.axes(name, slots, (dtype,), "tokens", "topk")[1]))
    check.not_empty(name, slots.shape, first_axis=1)
    ROW_BYTES.require(call, hidden * x.dtype.itemsize)


def _expanded(call: Call, x: Tensor, positions: Tensor, pos_to_expert: Tensor) -> Tensor:
    expanded = call.empty((pos_to_expert.shape[0], x.shape[1]), x.dtype)
    if expanded.numel():
        launch(call, x=x, token_topk_to_pos=positions, pos_to_expert=pos_to_expert, expanded=expanded)
    return expanded
