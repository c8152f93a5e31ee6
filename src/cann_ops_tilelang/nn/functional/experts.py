"""The steps of a mixture-of-experts layer around its experts."""

import torch
from torch import Tensor

from cann_ops_tilelang.moe import expansion, reduction
from cann_ops_tilelang.nn.functional.common import converted, flat, shape_of


def moe_dispatch(x: Tensor, topk_idx: Tensor, num_experts: int, *, alignment: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Copy each token to a row for each of its experts, so that an expert's rows are together and in the tokens' order.

    No shape depends on a value, so nothing waits for the device. The rows are as many as could be needed, which with
    an `alignment` of 1 is one for each slot. Those that no slot has are zero.

    Args:
        x: `(..., hidden)` in bf16, fp16 or fp32.
        topk_idx: `(..., topk)` int64, with -1 for an empty slot.
        alignment: Each expert's first row is a multiple of this.

    Returns:
        `(rows, positions, psum_num_tokens_per_expert)`. `rows` is `(rows, hidden)`. `positions` is `(..., topk)` int32,
        and holds each slot's row or -1. The last is `(num_experts,)` int32, and holds the row after each expert's last.
    """
    shape, slots = shape_of("x", x), shape_of("topk_idx", topk_idx, (torch.int64,))
    if not (shape and slots) or shape[:-1] != slots[:-1]:
        raise ValueError(
            f"x and topk_idx must have shapes (..., hidden) and (..., topk), got {(*shape,)} and {(*slots,)}"
        )
    if len(shape) == 2:  # a view costs a tenth of a call at one token
        return expansion.moe_dispatch(x, topk_idx, num_experts, alignment)
    rows, positions, psum = expansion.moe_dispatch(flat(x, 1), flat(topk_idx, 1), num_experts, alignment)
    return rows, positions.view(slots), psum


def moe_combine(rows: Tensor, positions: Tensor, topk_weights: Tensor | None = None) -> Tensor:
    """Return `(..., hidden)`, the weighted sum of each token's rows, in fp32 and rounded once.

    Args:
        rows: `(rows, hidden)` in bf16, fp16 or fp32: the experts' results. The sum has their dtype.
        positions: `(..., topk)`, from `moe_dispatch`.
        topk_weights: `(..., topk)`, which are used in fp32. Without them each is 1.
    """
    shape_of("rows", rows)
    if not (slots := shape_of("positions", positions, (torch.int32,))):
        raise ValueError("positions must have shape (..., topk), got ()")
    weights = None if topk_weights is None else converted("topk_weights", topk_weights, torch.float32, slots)
    if len(slots) == 2:
        return reduction.reduce_fused(rows, weights, positions)
    total = reduction.reduce_fused(rows, None if weights is None else flat(weights, 1), flat(positions, 1))
    return total.view(*slots[:-1], rows.shape[1])
