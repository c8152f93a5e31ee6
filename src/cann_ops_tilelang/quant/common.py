"""Helpers in plain PyTorch, for any device."""

import torch
from torch import Tensor

from cann_ops_tilelang.codec.layout import VALUE_DTYPES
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


def nvfp4_tensor_scale(x: Tensor) -> Tensor:
    """Return a `tensor_scale` for `nvfp4_cast`, as a `()` fp32 tensor outside autograd.

    It is the largest finite magnitude of `x` over 4 * 448, rounded up to a power of two, and at least 2^-100. The 4
    leaves the search room above the largest group's own scale. Being a power of two, it can be raised to that of
    another matrix without a change to any value, unless a group's scale then becomes subnormal in e4m3.

    Args:
        x: bf16, fp16 or fp32, of any shape: the values, or just their largest magnitudes.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    check.dtype("x", x, VALUE_DTYPES)
    largest = (x.detach().abs().nan_to_num_(0, 0).amax() if x.numel() else x.new_zeros(())).float()
    # 4 * 448 is 1.75 * 2^10. The fraction carries into the exponent if it is above that of 1.75.
    power = (largest.reshape(1).view(torch.int32) + (0x7FFFFF - 0x600000)) & 0x7F800000
    return (power - (10 << 23)).clamp_min((127 - 100) << 23).view(torch.float32).reshape(())


def nvfp4_importance(x: Tensor) -> Tensor:
    """Return an `importance` for `nvfp4_cast` of a layer's weight, as a `(hidden,)` fp32 tensor outside autograd.

    A trained layer's few large inputs tend to meet columns that are mostly small and have some outliers. So a column's
    importance is about the cube of its largest magnitude over the geometric mean of its magnitudes, and at most 2^30.
    Zeros, infinities and NaN do not count. The bits of a bf16 number stand for its logarithm, so that all sums are
    exact, and every device gives the same result.

    Args:
        x: `(rows, hidden)`, bf16, fp16 or fp32.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    rows, hidden = check.axes("x", x, VALUE_DTYPES, "rows", "hidden")
    sizes = (x.detach().abs() if rows else x.new_zeros(1, hidden)).nan_to_num_(0, 0)
    logs = sizes.view(torch.int16) if x.dtype == torch.bfloat16 else sizes.float().view(torch.int32) >> 16
    return importance_from(logs.amax(0), logs.sum(0), logs.count_nonzero(0))


def importance_from(largest: Tensor, total: Tensor, count: Tensor) -> Tensor:
    """Return `nvfp4_importance` from the upper 16 bits of each column's magnitudes. `count` are those above zero."""
    spread = largest - total // count.clamp_min(1)
    return (((3 * spread).clamp_max(30 << 7) + (127 << 7)) << 16).int().view(torch.float32)
