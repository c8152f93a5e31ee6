"""RMSNorm."""

import torch
from torch import Tensor

from cann_ops_tilelang.nn.functional.common import converted, flat, shape_of
from cann_ops_tilelang.normalization.norm_forward import norm_forward
from cann_ops_tilelang.runtime import check


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Return `x / sqrt(mean(x²) + eps) * weight` over the last axis, computed in fp32 and rounded once.

    Args:
        x: `(..., hidden)`, bf16 or fp32. The result is like it.
        weight: `(hidden,)`, used in fp32, or `None` for ones.
    """
    weight = _checked(x, weight)
    if x.ndim in (2, 3):
        return norm_forward(x, weight, eps)[0]
    return norm_forward(flat(x, 1), weight, eps)[0].view(x.shape)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return `rms_norm(x + residual, weight, eps)` and that sum, from one kernel. `x` is converted like `residual`."""
    shape = shape_of("residual", residual, check.ACTIVATIONS)
    x = converted("x", x, residual.dtype, shape)
    weight = _checked(x, weight)
    is_flat = x.ndim in (2, 3)
    out, _, total = norm_forward(x if is_flat else flat(x, 1), weight, eps, residual if is_flat else flat(residual, 1))
    return (out, total) if is_flat else (out.view(shape), total.view(shape))


def _checked(x: Tensor, weight: Tensor | None) -> Tensor | None:
    """Return the weight in a dtype that the kernels take beside that of `x`."""
    if not shape_of("x", x, check.ACTIVATIONS):
        raise ValueError("x must have shape (..., hidden), got ()")
    if weight is None or (isinstance(weight, Tensor) and weight.dtype == x.dtype):
        return weight
    return converted("weight", weight, torch.float32, x.shape[-1:])
