"""RMSNorm with its statistics, under TileKernels' names."""

from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.codec import layout, recipes
from cann_ops_tilelang.codec.quantized import QuantTensor
from cann_ops_tilelang.normalization.forward import Cast, Results, differentiable, flag, normalize
from cann_ops_tilelang.normalization.norm_backward import gradients
from cann_ops_tilelang.normalization.operands import Formula, Inputs
from cann_ops_tilelang.runtime import check


def norm_forward(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    out_scale: float = 1.0,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    with_rstd: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return `(out, rstd, norm_input)` of RMSNorm, after adding a residual.

        norm_input = x + residual, rounded to the dtype of x; without a residual, x itself
        rstd[t]    = 1 / sqrt(Σ_d norm_input[t, d]² / hidden + eps)
        out[t, d]  = norm_input[t, d] * rstd[t] * (weight[d] * out_scale), rounded once

    A call with a buffer is outside autograd. Rows may be spaced apart, in the buffers too.

    Args:
        x: `(tokens, hidden)` or `(batch, tokens, hidden)`, bf16 or fp32. `residual` and the buffers are like it.
        weight: `(hidden,)` in the dtype of `x` or in fp32, or `None` for ones.
        out: A buffer to fill and return. It may be `x`.
        residual_out: Likewise for `norm_input`. It may be `residual`, and needs one.
        with_rstd: Whether to return `rstd`, in fp32, or `None`.
    """
    out, _, _, rstd, norm_input = _rms_norm(
        x, weight, eps, residual, out_scale, getattr(x, "dtype", None), None, Results(out, residual_out), with_rstd
    )
    return out, rstd, norm_input


def norm_forward_and_per_token_cast(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    fmt: str,
    num_per_channels: int,
    residual: Tensor | None = None,
    out_scale: float = 1.0,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    with_out_bf16: bool = False,
    out: tuple[Tensor | None, Tensor | None] | None = None,
    out_bf16: Tensor | None = None,
    residual_out: Tensor | None = None,
    *,
    with_rstd: bool = False,
) -> tuple[QuantTensor, Tensor | None, Tensor | None, Tensor]:
    """Return `((data, sf), out_bf16, rstd, norm_input)`: `per_token_cast` of `norm_forward`'s `out`, byte for byte.

    `data` has the shape of `x`. If that has batches, so has `sf`, each with its own layout. The results are outside
    autograd.

    Args:
        fmt: `"e4m3"`.
        with_out_bf16: Whether to return the norm's result too, in bf16, or `None`.
        out: Buffers for `data` and for row-major `sf`. Either may be `None`.
        out_bf16: A buffer, which needs `with_out_bf16`.
    """
    check.one_of("fmt", fmt, ("e4m3",))
    if out_bf16 is not None and not with_out_bf16:
        raise ValueError("out_bf16 is written only with with_out_bf16=True")
    cast = Cast(
        num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0, False, recipes.clamp_for(fmt)
    )
    pair: Any = (None, None) if out is None else out
    buffers = Results(out_bf16, residual_out, *layout.split_pair(pair, "out"))
    dtype = torch.bfloat16 if flag("with_out_bf16", with_out_bf16) else None
    rounded, data, sf, rstd, norm_input = _rms_norm(
        x, weight, eps, residual, out_scale, dtype, cast, buffers, with_rstd
    )
    return (data, sf), rounded if with_out_bf16 else None, rstd, norm_input


def _rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None,
    out_scale: float,
    out_dtype: torch.dtype | None,
    cast: Cast | None,
    buffers: Results,
    with_rstd: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    flag("with_rstd", with_rstd)
    if residual is None and buffers.residual_out is not None:
        raise ValueError("residual_out gets the sum of x and residual, so it needs a residual")
    inputs, formula = Inputs(x, None, residual, weight, None), Formula(eps, out_scale, None, True, True)
    plain = _of_x if residual is None else _of_sum
    out, residual_out, data, sf, rstd = normalize(plain, inputs, formula, out_dtype, True, cast, buffers)
    return out, data, sf, rstd if with_rstd else None, x if residual is None else residual_out


def _gradient_of_x(
    out_grad: Tensor, *, x: Tensor, weight: Tensor | None, rstd: Tensor, out_scale: float
) -> tuple[Tensor | None, ...]:
    x_grad, weight_grad = gradients(out_grad, x, weight, rstd, None, out_scale)
    return x_grad, None, None, weight_grad, None


def _gradient_of_sum(
    out_grad: Tensor, sum_grad: Tensor, *, residual_out: Tensor, weight: Tensor | None, rstd: Tensor, out_scale: float
) -> tuple[Tensor | None, ...]:
    x_grad, weight_grad = gradients(out_grad, residual_out, weight, rstd, sum_grad, out_scale)
    return x_grad, None, x_grad, weight_grad, None


# Two operators, so that each saves one activation for its backward.
_of_x = differentiable("norm_forward_without_residual", _gradient_of_x)
_of_sum = differentiable("norm_forward", _gradient_of_sum)
