"""Helpers in plain PyTorch, for any device."""

import torch
from torch import Tensor

from cann_ops_tilelang.runtime import check

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def unpack_from_e2m1fn_x2(x: Tensor, out_dtype: torch.dtype = torch.float32) -> Tensor:
    """Decode `(..., width)` bytes, int8 or uint8, into `(..., 2 * width)` unscaled e2m1 values, low nibble first."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    check.dtype("x", x, (torch.int8, torch.uint8))
    if x.ndim == 0:
        raise ValueError("x must have at least one axis, got shape ()")
    if not (isinstance(out_dtype, torch.dtype) and out_dtype.is_floating_point):
        raise TypeError(f"out_dtype must be a floating-point dtype, got {out_dtype!r}")
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32, device=x.device)
    codes = torch.stack([x & 15, (x >> 4) & 15], -1).flatten(-2)
    return torch.cat([magnitudes, -magnitudes]).to(out_dtype)[codes.int()]
