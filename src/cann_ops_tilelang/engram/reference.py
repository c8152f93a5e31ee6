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
    *,
    residual: bool = True,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """See `cann_ops_tilelang.engram_gate_fwd`."""
    x, k, v = _operands(hidden_states, kv, precision)
    rstd_x = (x.square().mean(-1) + eps).rsqrt()
    rstd_k = (k.square().mean(-1) + eps).rsqrt()
    dot = (x * weight_fused.to(precision) * k).sum(-1)
    z = dot * rstd_x * rstd_k * x.shape[-1] ** -0.5
    gate_score = torch.sigmoid(z.sign() * z.abs().clamp_min(clamp_value).sqrt())
    gated = gate_score[..., None] * v
    output = (x + gated if residual else gated).to(hidden_states.dtype)
    if not save_for_backward:
        return output, None, None, None, None
    return output, dot.float(), gate_score.float(), rstd_x.float(), rstd_k.float()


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
    *,
    residual: bool = True,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `cann_ops_tilelang.engram_gate_bwd`. There is one partial."""
    x, k, v = _operands(hidden_states, kv, precision)
    grad, w, hidden = grad_out.to(precision), weight_fused.to(precision), x.shape[-1]
    p, g, rx, rk = (statistic.to(precision)[..., None] for statistic in (dot, gate_score, rstd_x, rstd_k))
    norm = rx * rk * hidden**-0.5
    slope = 0.5 * g * (1 - g) * (norm / p.abs().clamp_min(1e-30)).sqrt()
    grad_dot = torch.where(p.abs() * norm < clamp_value, 0, (grad * v).sum(-1, keepdim=True) * slope)
    grad_x = grad_dot * (w * k - x * (p * rx.square() / hidden))
    grad_k = grad_dot * (w * x - k * (p * rk.square() / hidden))
    grad_v = (g * grad).sum(1, keepdim=True)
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


def engram_hash(ngram_token_ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor) -> Tensor:
    """See `cann_ops_tilelang.engram_hash`."""
    running, *products = (ngram_token_ids.long() * multipliers[:, None]).unbind(-1)
    hashes = torch.stack([running := running ^ product for product in products], -1)
    return (hashes[..., None] % vocab_sizes[:, None]).flatten(2).int() + offsets[:, None]


def _operands(hidden_states: Tensor, kv: Tensor, precision: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    tokens, streams, hidden = hidden_states.shape
    rows = kv.reshape(tokens, streams + 1, hidden).to(precision)
    return hidden_states.to(precision), rows[:, :streams], rows[:, streams:]
