"""The steps of a mixture-of-experts layer around its experts."""

import torch
from torch import Tensor

from cann_ops_tilelang.moe import expansion, reduction
from cann_ops_tilelang.moe.moe_topk_gate import _moe_topk_gate
from cann_ops_tilelang.nn.functional.common import checked, converted, flat, shape_of


def moe_route(
    logits: Tensor,
    num_topk: int,
    *,
    scoring_func: str = "sigmoid",
    bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    num_groups: int = 0,
    num_topk_groups: int = 0,
    mask: Tensor | None = None,
    experts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(topk_idx, topk_weights)`, each `(..., num_topk)`, in int64 and fp32. `moe_topk_gate` has the formula.

    Args:
        logits: `(..., experts)`, which are used in fp32. The weights are differentiable in them.
        bias: `(experts,)`. It steers the choice, and gets no gradient.
        mask: `(...)` bool. Where it is false, a token's slots are -1 and 0.
        experts: `(..., num_topk)` int64: each token's experts, as in hash routing. Only their weights are computed.
    """
    if not (shape := shape_of("logits", logits)):
        raise ValueError("logits must have shape (..., experts), got ()")
    *leading, count = shape
    rows, is_fixed = flat(logits.float(), 1), None
    if bias is not None:
        bias = converted("bias", bias, torch.float32, (count,))
    if mask is not None:
        mask = flat(checked("mask", mask, torch.bool, leading), 0)
    if experts is not None:
        experts = flat(checked("experts", experts, torch.int64, (*leading, num_topk)), 1)
        is_fixed = torch.ones(rows.shape[0], dtype=torch.bool, device=rows.device)
    topk_idx, topk_weights = _moe_topk_gate(
        *(rows, mask, bias, None, None, is_fixed, None, None, experts, None),
        *(num_topk, False, 0, routed_scaling_factor, 0, scoring_func, num_groups, num_topk_groups),
    )
    if len(shape) == 2:
        return topk_idx, topk_weights
    return topk_idx.view(*leading, num_topk), topk_weights.view(*leading, num_topk)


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
