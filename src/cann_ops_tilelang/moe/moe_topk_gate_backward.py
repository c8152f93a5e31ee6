"""The gradient of a router's logits."""

import torch
from torch import Tensor

from cann_ops_tilelang.moe.arguments import MOST_TOPK, Routed
from cann_ops_tilelang.moe.ascend import indices as ascend
from cann_ops_tilelang.moe.cpu import moe_topk_gate_backward as cpu
from cann_ops_tilelang.moe.cuda import indices as cuda
from cann_ops_tilelang.moe.mapping import EXPERTS
from cann_ops_tilelang.moe.scoring import ScoringFunc
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator
from cann_ops_tilelang.runtime.indices import require_between

TOPK = Limit("count of experts for a token", cpu=MOST_TOPK, ascend=MOST_TOPK, cuda=MOST_TOPK)

_launch = Launchers(cpu=cpu.differentiate, ascend=ascend.differentiate, cuda=cuda.differentiate)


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
) -> Tensor:
    """Return the gradient of the logits of `moe_topk_gate_forward`, `(tokens, experts)` fp32.

    For one token, with u its scores, and e, w and g the experts, weights and gradients of its slots that are not -1:

        grad_u[i] = Σ over k with e[k] = i of (routed_scaling_factor * g[k] - Σ_j g[j] * w[j]) / (Σ_j u[e[j]] + 1e-20)
                    + (h[i] - Σ_m h[m] * u[m] / U) / U             where U = Σ_m u[m], if `mask` is true
        result[i] = grad_u[i] * (1 - exp(-u[i]²)) / (2 * u[i])     or 0 where u[i] = 0

    Args:
        scores: `(tokens, experts)` fp32, as the forward wrote them.
        topk_idx: `(tokens, topk)` int64, without shared slots, and before any map: `unmapped_topk_idx` if there was
            one. The CPU raises `ValueError` for an index that is neither an expert nor -1, and an accelerator takes it
            for -1.
        topk_weights: `(tokens, topk)` fp32, and `grad_topk_weights` is like it.
        scoring_func: Only `"sqrtsoftplus"`. Autograd through `moe_topk_gate` takes all four.
        mask: `(tokens,)` bool: the tokens that count towards a balance loss. It comes with `grad_scores_sum`.
        grad_scores_sum: h, `(sequences, experts)` fp32, for equally long sequences. It is the gradient of the sum of
            `u / U` over a sequence's tokens.
        out: A buffer to fill and return.
    """
    require_sqrtsoftplus(scoring_func)
    arguments = scores, topk_idx, topk_weights, grad_topk_weights, routed_scaling_factor, scoring_func
    if out is None:
        return _moe_topk_gate_backward(*arguments, mask, grad_scores_sum)
    _moe_topk_gate_backward_out(*arguments, mask, grad_scores_sum, out)
    return out


def require_sqrtsoftplus(scoring_func: str) -> None:
    """The operator refuses what is no string."""
    if isinstance(scoring_func, str):
        check.one_of("scoring_func", scoring_func.lower(), ("sqrtsoftplus",))


@operator()
def _moe_topk_gate_backward(
    call: Call,
    scores: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    grad_topk_weights: Tensor,
    routed_scaling_factor: float,
    scoring_func: str,
    mask: Tensor | None,
    grad_scores_sum: Tensor | None,
) -> Tensor:
    routed = Routed(scores, topk_idx, topk_weights, grad_topk_weights, mask, grad_scores_sum)
    return _differentiate(call, routed, routed_scaling_factor, scoring_func, None)


@operator("out")
def _moe_topk_gate_backward_out(
    call: Call,
    scores: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    grad_topk_weights: Tensor,
    routed_scaling_factor: float,
    scoring_func: str,
    mask: Tensor | None,
    grad_scores_sum: Tensor | None,
    out: Tensor,
) -> None:
    routed = Routed(scores, topk_idx, topk_weights, grad_topk_weights, mask, grad_scores_sum)
    _differentiate(call, routed, routed_scaling_factor, scoring_func, out)


def _differentiate(call: Call, routed: Routed, factor: float, scoring_func: str, out: Tensor | None) -> Tensor:
    tokens, experts = shape = check.axes("scores", routed.scores, check.FP32, "tokens", "experts")
    slots = tokens, check.axes("topk_idx", routed.topk_idx, (torch.int64,), "tokens", "topk")[1]
    check.tensor("topk_idx", routed.topk_idx, (torch.int64,), slots)
    if not 1 <= slots[1] <= experts:
        raise ValueError(f"topk_idx must have from 1 to {experts} columns, one for each expert, got {slots[1]}")
    check.tensor("topk_weights", routed.topk_weights, check.FP32, slots)
    check.tensor("grad_topk_weights", routed.grad_topk_weights, check.FP32, slots)
    check.finite("routed_scaling_factor", factor)
    scoring = ScoringFunc.from_str(scoring_func)
    if (routed.mask is None) != (routed.grad_scores_sum is None):
        raise ValueError("mask and grad_scores_sum must be given together")
    if routed.mask is not None and routed.grad_scores_sum is not None:
        check.tensor("mask", routed.mask, (torch.bool,), (tokens,))
        sequences, _ = check.axes("grad_scores_sum", routed.grad_scores_sum, check.FP32, "sequences", "experts")
        check.tensor("grad_scores_sum", routed.grad_scores_sum, check.FP32, (sequences, experts))
        if tokens and (not sequences or tokens % sequences):
            raise ValueError(f"the rows of grad_scores_sum must divide the {tokens} tokens, got {sequences}")
    EXPERTS.require(call, experts)
    TOPK.require(call, slots[1])
    out = call.empty(shape, torch.float32) if out is None else out
    check.output("out", out, check.FP32, shape)
    require_between(call, "topk_idx", routed.topk_idx, -1, experts - 1)
    if tokens:
        _launch(call, routed=routed, routed_scaling_factor=factor, scoring=int(scoring), grad_logits=out)
    return out
