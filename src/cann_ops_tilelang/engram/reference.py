"""The Engram operators in plain PyTorch. They compute in `precision`, and round where the contracts do."""

import torch
from torch import Tensor


def engram_fused_weight(
    weight_hidden: Tensor, weight_embed: Tensor, *, precision: torch.dtype = torch.float64
) -> Tensor:
    """See `cann_ops_tilelang.engram_fused_weight`."""
    return (weight_hidden.to(precision) * weight_embed.to(precision)).float()


def engram_gate_fwd(
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    eps: float,
    clamp_value: float,
    save_for_backward: bool = True,
    image_token_mask: Tensor | None = None,
    inplace: bool = False,
    *,
    residual: bool = True,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """See `cann_ops_tilelang.engram_gate_fwd`."""
    x, k, v = _operands(hidden_states, _text_only(kv, image_token_mask), precision)
    rstd_x = (x.square().mean(-1) + eps).rsqrt()
    rstd_k = (k.square().mean(-1) + eps).rsqrt()
    dot = (x * weight_fused.to(precision) * k).sum(-1)
    z = dot * rstd_x * rstd_k * x.shape[-1] ** -0.5
    gate_score = torch.sigmoid(z.sign() * z.abs().clamp_min(clamp_value).sqrt())
    gated = gate_score[..., None] * v
    output = (x + gated if residual else gated).to(hidden_states.dtype)
    if image_token_mask is not None:
        output = output.where(~image_token_mask[:, None, None], hidden_states if residual else 0)
    if not save_for_backward:
        return hidden_states.copy_(output) if inplace else output, None, None, None, None
    dot, gate_score, rstd_x, rstd_k = (
        _text_only(each.float(), image_token_mask) for each in (dot, gate_score, rstd_x, rstd_k)
    )
    return output, dot, gate_score, rstd_x, rstd_k


def engram_gate_bwd(
    grad_out: Tensor,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    dot: Tensor,
    gate_score: Tensor,
    rstd_x: Tensor,
    rstd_k: Tensor,
    clamp_value: float,
    image_token_mask: Tensor | None = None,
    *,
    residual: bool = True,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `cann_ops_tilelang.engram_gate_bwd`. There is one partial."""
    x, k, v = _operands(_text_only(hidden_states, image_token_mask), _text_only(kv, image_token_mask), precision)
    grad, w, hidden = grad_out.to(precision), weight_fused.to(precision), x.shape[-1]
    p, g, rx, rk = (
        _text_only(each, image_token_mask).to(precision)[..., None] for each in (dot, gate_score, rstd_x, rstd_k)
    )
    norm = rx * rk * hidden**-0.5
    slope = 0.5 * g * (1 - g) * (norm / p.abs().clamp_min(1e-30)).sqrt()
    grad_dot = torch.where(p.abs() * norm < clamp_value, 0, (grad * v).sum(-1, keepdim=True) * slope)
    grad_x = grad_dot * (w * k - x * (p * rx.square() / hidden))
    grad_k = grad_dot * (w * x - k * (p * rk.square() / hidden))
    grad_v = _text_only((g * grad).sum(1, keepdim=True), image_token_mask)
    return (
        (grad + grad_x if residual else grad_x).to(hidden_states.dtype),
        torch.cat([grad_k.to(kv.dtype), grad_v.to(kv.dtype)], 1).reshape(kv.shape),
        (grad_dot * x * k).sum(0, keepdim=True).float(),
    )


def engram_grad_w_reduce(
    grad_w_partial: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    grad_weight_hidden: Tensor,
    grad_weight_embed: Tensor,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.engram_grad_w_reduce`."""
    grad_w = grad_w_partial.to(precision).sum(0)
    grad_weight_hidden.add_(grad_w * weight_embed.to(precision))
    grad_weight_embed.add_(grad_w * weight_hidden.to(precision))


def engram_hash(
    ngram_token_ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    offsets: Tensor,
    image_token_mask: Tensor | None = None,
) -> Tensor:
    """See `cann_ops_tilelang.engram_hash`."""
    running, *products = (ngram_token_ids.long() * multipliers[:, None]).unbind(-1)
    hashes = torch.stack([running := running ^ product for product in products], -1)
    indices = (hashes[..., None] % vocab_sizes[:, None]).flatten(2).int() + offsets[:, None]
    return indices if image_token_mask is None else indices.where(~image_token_mask[:, None], -1)


def engram_sinkhorn_momentum_update(
    grad: Tensor,
    momentum_buffer: Tensor,
    beta1: float,
    nesterov: bool = True,
    *,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.engram_sinkhorn_momentum_update`."""
    fresh = (1 - beta1) * grad.to(precision)
    m = beta1 * momentum_buffer.to(precision) + fresh
    momentum_buffer.copy_(m)
    return (beta1 * m + fresh if nesterov else m).float()


def engram_sinkhorn_step(
    matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, *, precision: torch.dtype = torch.float64
) -> tuple[Tensor, Tensor]:
    """See `cann_ops_tilelang.engram_sinkhorn_step`."""
    squares = (row_scale.to(precision)[:, None] * matrix * col_scale).square()
    row_norm = squares.sum(1).sqrt()
    row_scale.copy_(row_scale / (row_norm + eps))
    return row_norm.float(), (squares / (row_norm + eps).square()[:, None]).sum(0).float()


def engram_sinkhorn_step_reduce(
    col_sumsq_partial: Tensor, col_sumsq: Tensor, *, precision: torch.dtype = torch.float64
) -> None:
    """See `cann_ops_tilelang.engram_sinkhorn_step_reduce`."""
    col_sumsq.copy_(torch.atleast_2d(col_sumsq_partial).to(precision).sum(0))


def engram_sinkhorn_finalize(
    matrix: Tensor,
    row_scale: Tensor,
    col_scale: Tensor,
    eps: float,
    alpha: float,
    out: Tensor | None = None,
    *,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.engram_sinkhorn_finalize`."""
    scaled = row_scale.to(precision)[:, None] * matrix * col_scale
    result = (scaled * (alpha / (torch.linalg.vector_norm(scaled, dim=1, keepdim=True) + eps))).float()
    return result if out is None else out.copy_(result)


def _text_only(by_token: Tensor, image_token_mask: Tensor | None) -> Tensor:
    if image_token_mask is None:
        return by_token
    return by_token.where(~image_token_mask.view(-1, *[1] * (by_token.ndim - 1)), 0)


def _operands(hidden_states: Tensor, kv: Tensor, precision: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    tokens, streams, hidden = hidden_states.shape
    rows = kv.reshape(tokens, streams + 1, hidden).to(precision)
    return hidden_states.to(precision), rows[:, :streams], rows[:, streams:]
