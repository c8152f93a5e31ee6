"""The operators of attention in plain PyTorch."""

from functools import partial

import torch
from torch import Tensor

_LOWEST = torch.finfo(torch.float32).min


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    query_out: Tensor | None,
    key_out: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    conjugate: bool = False,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.rotary_embedding`."""
    angles = cos_sin_cache[positions].to(precision)
    for x, out in ((query, query_out), (key, key_out)):
        if x is not None:
            heads = x.unflatten(1, (-1, head_size)) if x.ndim == 2 else x
            (x if out is None else out).copy_(rotated(heads, angles, is_neox, conjugate).reshape(x.shape))


def apply_rotary(
    query: Tensor,
    cos_sin_cache: Tensor,
    key: Tensor | None = None,
    positions: Tensor | None = None,
    interleaved: bool = False,
    conjugate: bool = False,
    seqlen_offset: int = 0,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.apply_rotary`."""
    positions = torch.arange(query.shape[-3], device=query.device) if positions is None else positions
    angles = cos_sin_cache[positions + seqlen_offset].to(precision)
    for x in (query, key):
        if x is not None:
            x.copy_(rotated(x, angles, not interleaved, conjugate))


def rotated(x: Tensor, angles: Tensor, is_neox: bool, conjugate: bool = False) -> Tensor:
    """Return `(..., heads, head size)` rotated by each token's row of the table, in the precision of those."""
    width = angles.shape[-1]
    cosine, sine = angles[..., None, :].chunk(2, -1)
    sine, part = -sine if conjugate else sine, x[..., :width].to(angles.dtype)
    a, b = part.chunk(2, -1) if is_neox else (part[..., 0::2], part[..., 1::2])
    result = torch.stack([a * cosine - b * sine, a * sine + b * cosine], -2 if is_neox else -1).flatten(-2).to(x.dtype)
    return result if width == x.shape[-1] else torch.cat([result, x[..., width:]], -1)


def sparse_attention_forward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float | None = None,
    cos_sin: Tensor | None = None,
    norm_eps: float | None = None,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """See `cann_ops_tilelang.sparse_attention_forward`."""
    queries, keys = _turned(_normalized(q.to(precision), norm_eps), cos_sin, 1), _gathered(kv.to(precision), indices)
    scores = _scores(queries, keys, indices, scale)
    first = scores.new_full((), _LOWEST) if sinks is None else sinks.to(precision).clamp(min=_LOWEST)
    lse = torch.cat([first.expand(q.shape[:3])[..., None], scores], -1).logsumexp(-1)
    return _turned((scores - lse[..., None]).exp() @ keys, cos_sin, -1).to(q.dtype), lse.detach().float()


def sparse_attention_backward(
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float | None = None,
    cos_sin: Tensor | None = None,
    norm_eps: float | None = None,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `cann_ops_tilelang.sparse_attention_backward`."""
    x, grad, lse, size = q.to(precision), grad_out.to(precision), lse.to(precision), q.shape[-1]
    normalized, keys = _normalized(x, norm_eps), _gathered(kv.to(precision), indices)
    queries, mean, grad = _turned(normalized, cos_sin, 1), (grad * out).sum(-1), _turned(grad, cos_sin, 1)
    weights = (_scores(queries, keys, indices, scale) - lse[..., None]).exp()
    grad_scores = weights * (grad @ keys.mT - mean[..., None]) * (size**-0.5 if scale is None else scale)
    grad_q = _turned(grad_scores @ keys, cos_sin, -1)
    if norm_eps is not None:
        grad_q = (grad_q - normalized * (normalized * grad_q).mean(-1, keepdim=True)) * _rstd(x, norm_eps)
    grad_keys = grad_scores.mT @ queries + weights.mT @ grad
    grad_kv = keys.new_zeros(len(kv) * (kv.shape[1] + 1), size)
    grad_kv.index_add_(0, _flat_rows(indices, kv.shape[1]).flatten(), grad_keys.flatten(0, 2))
    pulls = torch.zeros_like(mean) if sinks is None else -(sinks - lse).exp() * mean
    grad_kv = grad_kv.view(len(kv), kv.shape[1] + 1, size)[:, 1:].to(q.dtype).contiguous()
    return grad_q.to(q.dtype).contiguous(), grad_kv, pulls.sum((0, 1)).float()


def lightning_indexer(
    q: Tensor, weights: Tensor, keys: Tensor, counts: Tensor, k: int, *, precision: torch.dtype = torch.float64
) -> Tensor:
    """See `cann_ops_tilelang.lightning_indexer`."""
    rows = keys.shape[1]
    scores = ((q.to(precision) @ keys.to(precision).mT[:, None]).relu() * weights[..., None]).sum(2)
    scores = scores.masked_fill(torch.arange(rows, device=q.device) >= counts[..., None], -torch.inf)
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., :k]
    best = best.masked_fill(best >= counts[..., None], rows).sort().values
    return torch.nn.functional.pad(best.masked_fill(best == rows, -1), (0, k - best.shape[-1]), value=-1).int()


def compress_forward(
    values: Tensor,
    gates: Tensor,
    bias: Tensor,
    members: Tensor,
    overlap: bool = False,
    *,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.compress_forward`."""
    pooled = _gathered(values.to(precision), members)
    scores = (_gathered(gates.to(precision), members) + bias).masked_fill(members[..., None] < 0, -1e30)
    if overlap:
        pooled, scores = _with_previous(pooled, 0), _with_previous(scores, -1e30)
    return (scores.softmax(2) * pooled).sum(2).to(values.dtype)


def compress_backward(
    grad_entries: Tensor,
    values: Tensor,
    gates: Tensor,
    bias: Tensor,
    members: Tensor,
    overlap: bool = False,
    *,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, ...]:
    """See `cann_ops_tilelang.compress_backward`."""
    forward = partial(compress_forward, members=members, overlap=overlap, precision=precision)
    grads = torch.func.vjp(forward, values, gates, bias)[1](grad_entries)
    return tuple(each.contiguous() for each in grads)


def span_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    *,
    scale: float | None = None,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """See `cann_ops_tilelang.span_attention_forward`."""
    queries, keys, values = (_by_head(each.to(precision), q.shape[2]) for each in (q, k, v))
    scores = _span_scores(queries, keys, spans, scale)
    lse = torch.nn.functional.pad(scores, (1, 0), value=_LOWEST).logsumexp(-1, keepdim=True)
    out = ((scores - lse).exp() @ values).transpose(1, 2)
    return out.to(q.dtype).contiguous(), lse.detach()[..., 0].mT.float().contiguous()


def span_attention_backward(
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    *,
    scale: float | None = None,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, ...]:
    """See `cann_ops_tilelang.span_attention_backward`."""
    grad, results, queries, keys, values = (
        _by_head(each.to(precision), q.shape[2]) for each in (grad_out, out, q, k, v)
    )
    weights = (_span_scores(queries, keys, spans, scale) - lse.mT[..., None]).exp()
    grad_scores = weights * (grad @ values.mT - (grad * results).sum(-1, keepdim=True))
    grad_scores = grad_scores * (q.shape[3] ** -0.5 if scale is None else scale)
    shared = (each.unflatten(1, (k.shape[2], -1)).sum(2) for each in (grad_scores.mT @ queries, weights.mT @ grad))
    return tuple(each.transpose(1, 2).to(q.dtype).contiguous() for each in (grad_scores @ keys, *shared))


def _with_previous(groups: Tensor, missing: float) -> Tensor:
    for_next, own = groups.chunk(2, -1)
    return torch.cat([torch.nn.functional.pad(for_next, (0, 0, 0, 0, 1, 0), value=missing)[:, :-1], own], 2)


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.transpose(1, 2).repeat_interleave(heads // x.shape[2], 1)


def _span_scores(queries: Tensor, keys: Tensor, spans: Tensor, scale: float | None) -> Tensor:
    rows = torch.arange(keys.shape[2], device=keys.device)
    scores = queries @ keys.mT * (queries.shape[3] ** -0.5 if scale is None else scale)
    return scores.masked_fill((rows < spans[:, None, :, :1]) | (rows >= spans[:, None, :, 1:]), -torch.inf)


def _rstd(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _normalized(x: Tensor, eps: float | None) -> Tensor:
    return x if eps is None else x * _rstd(x, eps)


def _turned(x: Tensor, cos_sin: Tensor | None, sign: int) -> Tensor:
    if cos_sin is None:
        return x
    (cosines, sines), start = cos_sin[:, :, None].chunk(2, -1), x.shape[-1] - cos_sin.shape[-1]
    a, b, sines = x[..., start::2], x[..., start + 1 :: 2], sines * sign
    pairs = torch.stack([a * cosines - b * sines, a * sines + b * cosines], -1)
    return torch.cat([x[..., :start], pairs.flatten(-2)], -1)


def _flat_rows(indices: Tensor, rows: int) -> Tensor:
    """Number the rows of all sequences through, with a row for the empty slots before each."""
    starts = torch.arange(len(indices), device=indices.device) * (rows + 1)
    return indices.clamp(min=-1) + 1 + starts[:, None, None]


def _gathered(kv: Tensor, indices: Tensor) -> Tensor:
    return torch.nn.functional.pad(kv, (0, 0, 1, 0)).flatten(0, 1)[_flat_rows(indices, kv.shape[1])]


def _scores(queries: Tensor, keys: Tensor, indices: Tensor, scale: float | None) -> Tensor:
    scores = queries @ keys.mT * (queries.shape[-1] ** -0.5 if scale is None else scale)
    return scores.masked_fill(indices[:, :, None] < 0, -torch.inf)
