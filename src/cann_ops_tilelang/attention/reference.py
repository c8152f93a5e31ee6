"""The rotary embedding in plain PyTorch."""

import torch
from torch import Tensor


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
