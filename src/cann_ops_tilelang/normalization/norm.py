"""RMSNorm and LayerNorm, under the names of CANN ops-tilelang."""

from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.codec import recipes
from cann_ops_tilelang.normalization.forward import Cast, Results, differentiable, flag, normalize
from cann_ops_tilelang.normalization.norm_backward import gradients
from cann_ops_tilelang.normalization.operands import Formula, Inputs
from cann_ops_tilelang.runtime import check


def norm_fn(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    out_scale: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    residual_out: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    is_rms_norm: bool = True,
    down_cast_before_norm: bool = False,
    x2: Tensor | None = None,
    x_scale: float | None = None,
    do_fp8_cast: bool = False,
    num_per_channels: int = 0,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    return_origin_out: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return `(out, sf, out_origin)` of RMSNorm or LayerNorm. Arithmetic is fp32, and T rounds to the dtype of `x`.

        v = T(T(x + x2) * x_scale) + residual, with only the steps whose arguments are given
        v = T(v), if down_cast_before_norm
        c = v for RMSNorm, and v less the mean of its row for LayerNorm
        y = c / sqrt(Σ_d c² / hidden + eps) * (weight * out_scale) + bias, rounded once

    A call with a cast or a buffer is outside autograd. Rows may be spaced apart, in the buffers too.

    Args:
        x: `(batch, tokens, hidden)`, bf16 or fp32. `x2` and `residual` are like it.
        weight: `(hidden,)` in the dtype of `x`, as is `bias`.
        out: A buffer to fill and return. It may be `x`.
        out_dtype: bf16 or fp32, or with a cast `float8_e4m3fn`. By default it is that of `out`, or else of `x`.
        residual_out: A buffer like `x` for `T(v)`, which is not returned. It may be `residual`, and is ignored without.
        residual_dtype: `None` or the dtype of `x`. It has no effect.
        do_fp8_cast: Return as `out` and `sf` the e4m3 `per_token_cast` of `T(y)`, byte for byte. Each batch has its own
            layout of scales. Packed ones must be column-major, and column-major fp32 ones are padded to 4 tokens.
        return_origin_out: Whether to return `T(y)` as `out_origin`, or `None`.
    """
    _check_tensors(x, weight, out)
    check.axes("x", x, check.ACTIVATIONS, "batch", "tokens", "hidden")
    flag("return_origin_out", return_origin_out)
    if residual is None:
        check.one_of("residual_dtype", residual_dtype, (None, x.dtype))
        residual_out = None
    inputs = Inputs(x, x2, residual, weight, bias)
    formula, keeps_sum = Formula(eps, out_scale, x_scale, is_rms_norm, down_cast_before_norm), residual_out is not None
    if flag("do_fp8_cast", do_fp8_cast):
        check.one_of("out_dtype", out_dtype, (None, torch.float8_e4m3fn))
        cast = _cast(num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
        dtype, buffers = x.dtype if return_origin_out else None, Results(None, residual_out, out)
        origin, _, data, sf, _ = normalize(_norm_fn, inputs, formula, dtype, keeps_sum, cast, buffers)
        return data, sf, origin if return_origin_out else None
    dtype = (x if out is None else out).dtype if out_dtype is None else out_dtype
    check.one_of("out_dtype", dtype, check.ACTIVATIONS)
    if return_origin_out and dtype.itemsize < x.itemsize:  # the wider result is made first
        if out is not None:
            check.tensor("out", out, (dtype,), x.shape)
        origin = normalize(_norm_fn, inputs, formula, x.dtype, keeps_sum, None, Results(None, residual_out))[0]
        return origin.to(dtype) if out is None else out.copy_(origin.detach()), None, origin
    y = normalize(_norm_fn, inputs, formula, dtype, keeps_sum, None, Results(out, residual_out))[0]
    return y, None, y.to(x.dtype, copy=True) if return_origin_out else None


def layer_norm_fn(
    x: Tensor | tuple[Tensor, Tensor] | tuple[Tensor, float],
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    is_rms_norm: bool = False,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    fmt: str = "",
    num_per_channels: int = 0,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    return_bf16: bool = False,
    out_scale: float = 1.0,
    down_cast_before_norm: bool = False,
) -> Any:
    """Return `norm_fn`'s result, by default LayerNorm's, nested in a pair for each further result:

        result = out
        result = (result, sf), with a fmt
        result = (result, y in bf16), with return_bf16
        result = (result, residual_out), with a residual

    Args:
        x: `(tokens, hidden)` or `(batch, tokens, hidden)`, or a tuple of that and `norm_fn`'s `x2` or `x_scale`.
        out: A bf16 or fp32 buffer. It excludes `fmt`.
        residual_out: A buffer, which needs a residual.
        fmt: `"e4m3"` for a cast in groups of `num_per_channels`, or `""`.
    """
    first, other = x if isinstance(x, tuple) and len(x) == 2 else (x, None)
    first = _check_tensors(first, weight, out)
    check.one_of("fmt", fmt, ("", "e4m3"))
    flag("return_bf16", return_bf16)
    if num_per_channels == 0 if fmt else num_per_channels != 0:
        raise ValueError(f"fmt and num_per_channels need each other, got {fmt!r} and {num_per_channels}")
    if fmt and out is not None:
        raise ValueError("out cannot take the codes of a cast, so it excludes fmt")
    if residual is None and (residual_out is not None or down_cast_before_norm):
        raise ValueError("residual_out and down_cast_before_norm need a residual")
    x2, x_scale = (other, None) if isinstance(other, Tensor) else (None, other)
    inputs = Inputs(first, x2, residual, weight, bias)
    formula = Formula(eps, out_scale, x_scale, is_rms_norm, down_cast_before_norm)
    cast = _cast(num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0) if fmt else None
    dtype = (torch.bfloat16 if return_bf16 else None) if fmt else (first if out is None else out).dtype
    y, total, data, sf, _ = normalize(_layer_norm_fn, inputs, formula, dtype, True, cast, Results(out, residual_out))
    result = (data, sf) if fmt else y
    if return_bf16:
        result = result, y.bfloat16()
    return result if residual is None else (result, total)


def _check_tensors(x: Any, weight: Tensor, out: Tensor | None) -> Tensor:
    """Check those whose dtypes are read here, and return `x`."""
    for name, value in (("x", x), ("weight", weight), ("out", x if out is None else out)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    check.dtype("x", x, check.ACTIVATIONS)
    check.dtype("weight", weight, (x.dtype,))
    return x


def _cast(num_per_channels: int, column_major: bool, round_sf: bool, packed: bool) -> Cast:
    if packed and not column_major:
        raise ValueError("use_packed_ue8m0=True needs use_tma_aligned_col_major_sf=True")
    return Cast(num_per_channels, column_major, round_sf, packed, True, recipes.clamp_for("e4m3"))


def _gradient(
    out_grad: Tensor,
    sum_grad: Tensor,
    *,
    x: Tensor,
    x2: Tensor | None,
    residual: Tensor | None,
    weight: Tensor,
    rstd: Tensor,
    out_scale: float,
    x_scale: float | None,
    is_rms_norm: bool,
    down_cast_before_norm: bool,
    bias: Tensor | None,
    keeps_sum: bool,
) -> tuple[Tensor | None, ...]:
    """LayerNorm is RMSNorm of the centred rows. PyTorch makes those again in fp32, and takes their gradient back."""
    rows = x if x2 is None else x + x2
    rows = (rows if x_scale is None else (rows.float() * x_scale).to(x.dtype)).float()
    if residual is not None:
        rows = (rows + residual).to(x.dtype).float() if down_cast_before_norm else rows + residual
    if not is_rms_norm:
        rows = rows - rows.mean(-1, keepdim=True)
    grad, weight_grad = gradients(out_grad.float(), rows, weight.float(), rstd, None, out_scale)
    if not is_rms_norm:
        grad = grad - grad.mean(-1, keepdim=True)
    if keeps_sum and residual is not None:
        grad = grad + sum_grad
    x_grad = grad if x_scale is None else grad * x_scale
    bias_grad = None if bias is None else out_grad.flatten(0, -2).sum(0, dtype=torch.float32)
    found = x_grad, None if x2 is None else x_grad, None if residual is None else grad, weight_grad, bias_grad
    return tuple(None if each is None else each.to(x.dtype) for each in found)


_norm_fn, _layer_norm_fn = differentiable("norm_fn", _gradient), differentiable("layer_norm_fn", _gradient)
