"""The functions of `nn.functional` in plain PyTorch, for autograd to differentiate. They check nothing.

They compute in fp32, or in float64 if the activations are.
"""

from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.attention.reference import rotated, sparse_attention_forward


def mhc_expand(x: Tensor, streams: int = 4) -> Tensor:
    """See `functional.mhc_expand`."""
    return torch.stack([x] * streams, -2)


def sinkhorn(logits: Tensor, iters: int = 20, eps: float = 1e-6) -> Tensor:
    """See `functional.sinkhorn`."""
    matrix = _wide(logits).softmax(-1) + eps
    for axis in [-2, *[-1, -2] * (iters - 1)]:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return matrix


def mhc_mixes(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    sinkhorn_iters: int = 20,
    post_mult: float = 2.0,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `functional.mhc_mixes`."""
    streams = residual.shape[-2]
    sizes = [streams, streams, streams**2]
    segments = zip(_logits(residual, fn, norm_weight, norm_eps).split(sizes, -1), scale, base.split(sizes), strict=True)
    pre, post, comb = (logits * factor + offset for logits, factor, offset in segments)
    comb = sinkhorn(comb.unflatten(-1, (streams, streams)), sinkhorn_iters, eps)
    return pre.sigmoid() + eps, post.sigmoid() * post_mult, comb


def mhc_apply_mix(residual: Tensor, pre: Tensor) -> Tensor:
    """See `functional.mhc_apply_mix`."""
    return (pre[..., None] * _wide(residual)).sum(-2).to(residual.dtype)


def mhc_pre(residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """See `functional.mhc_pre`."""
    pre, post, comb = mhc_mixes(residual, fn, scale, base, **options)
    return post, comb, mhc_apply_mix(residual, pre)


def mhc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """See `functional.mhc_post`."""
    mixed = torch.einsum("...ij,...id->...jd", _wide(comb), _wide(residual))
    return (post[..., None] * _wide(x)[..., None, :] + mixed).to(residual.dtype)


def mhc_head(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> Tensor:
    """See `functional.mhc_head`."""
    return mhc_apply_mix(residual, (_logits(residual, fn, norm_weight, norm_eps) * scale + base).sigmoid() + eps)


def engram_gate(
    hidden_states: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    *,
    eps: float = 1e-20,
    clamp_value: float = 1e-6,
    residual: bool = True,
    image_token_mask: Tensor | None = None,
) -> Tensor:
    """See `functional.engram_gate`."""
    *leading, streams, hidden = hidden_states.shape
    rows = _wide(kv).reshape(*leading, streams + 1, hidden)
    rows = rows if image_token_mask is None else rows.masked_fill(image_token_mask[..., None, None], 0)
    x, (keys, value) = _wide(hidden_states), rows.split([streams, 1], -2)
    match = (_rmsnorm(x, eps) * weight_hidden * _rmsnorm(keys, eps) * weight_embed).sum(-1, keepdim=True) / hidden**0.5
    gated = (match.sign() * match.abs().clamp_min(clamp_value).sqrt()).sigmoid() * value
    return (x + gated if residual else gated).to(hidden_states.dtype)


def rope(
    x: Tensor, cos_sin_cache: Tensor, positions: Tensor | None = None, *, interleaved: bool = False, offset: int = 0
) -> Tensor:
    """See `functional.rope`."""
    positions = torch.arange(x.shape[-3], device=x.device) if positions is None else positions
    return rotated(x, cos_sin_cache[positions + offset].to(_wide(x).dtype), not interleaved)


def _logits(residual: Tensor, fn: Tensor, norm_weight: Tensor | None, norm_eps: float) -> Tensor:
    normed = _rmsnorm(_wide(residual).flatten(-2), norm_eps)
    return (normed if norm_weight is None else normed * norm_weight) @ _wide(fn).T


def _rmsnorm(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def swiglu(x: Tensor, weights: Tensor | None = None, *, clamp_value: float | None = None) -> Tensor:
    """See `functional.swiglu`."""
    gate, value = _wide(x).unflatten(-1, (2, -1)).unbind(-2)
    if clamp_value is not None:
        gate, value = gate.clamp(max=clamp_value), value.clamp(-clamp_value, clamp_value)
    y = torch.nn.functional.silu(gate) * value
    return (y if weights is None else y * weights[..., None]).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """See `functional.rms_norm`."""
    wide = _wide(x)
    normal = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (normal if weight is None else normal * weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """See `functional.add_rms_norm`."""
    total = x.to(residual.dtype) + residual
    return rms_norm(total, weight, eps), total


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def sparse_attention(q: Tensor, kv: Tensor, indices: Tensor, sinks: Tensor | None = None, **options: Any) -> Tensor:
    """See `nn.sparse_attention`."""
    return sparse_attention_forward(q, kv, indices, sinks, **options, precision=_wide(q).dtype)[0]


def linear_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """See `functional.linear_cross_entropy`."""
    precision = torch.promote_types(x.dtype, torch.float32)
    logits = x.to(precision).reshape(-1, x.shape[-1]) @ weight.to(precision).T
    loss = torch.nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=ignore_index, reduction=reduction)
    return loss.view(targets.shape) if reduction == "none" else loss
