"""The norms in plain PyTorch. They fill no buffers, but for the weight's gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cann_ops_tilelang.codec import layout, recipes
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.codec.quantized import QuantTensor
from cann_ops_tilelang.codec.reference import SCALE_FLAGS, scale_layout


def norm_forward(
    x: Tensor, weight: Tensor | None, eps: float, with_rstd: bool = False, **options: Any
) -> tuple[Tensor, Tensor | None, Tensor]:
    """See `cann_ops_tilelang.norm_forward`, whose further arguments are keywords here."""
    y, rstd, norm_input = _normalized(x, weight, eps, down_cast_before_norm=True, **options)
    return y.to(x.dtype), rstd.float() if with_rstd else None, norm_input


def norm_forward_and_per_token_cast(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    fmt: str,
    num_per_channels: int,
    with_out_bf16: bool = False,
    **options: Any,
) -> tuple[QuantTensor, Tensor | None, Tensor | None, Tensor]:
    """See `cann_ops_tilelang.norm_forward_and_per_token_cast`, whose further arguments are keywords here."""
    flags = [options.pop(name, False) for name in SCALE_FLAGS]
    out, rstd, norm_input = norm_forward(x, weight, eps, **options)
    return _cast(out, num_per_channels, False, *flags), out.bfloat16() if with_out_bf16 else None, rstd, norm_input


def norm_fn(
    x: Tensor,
    weight: Tensor,
    eps: float,
    out_dtype: torch.dtype | None = None,
    do_fp8_cast: bool = False,
    num_per_channels: int = 0,
    return_origin_out: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """See `cann_ops_tilelang.norm_fn`, whose further arguments are keywords here."""
    flags = [options.pop(name, False) for name in SCALE_FLAGS]
    y = _normalized(x, weight, eps, **options)[0]
    out = _cast(y.to(x.dtype), num_per_channels, True, *flags) if do_fp8_cast else (y.to(out_dtype or x.dtype), None)
    return out[0], out[1], y.to(x.dtype) if return_origin_out else None


def layer_norm_fn(
    x: Any,
    weight: Tensor,
    eps: float = 1e-6,
    is_rms_norm: bool = False,
    fmt: str = "",
    num_per_channels: int = 0,
    return_bf16: bool = False,
    **options: Any,
) -> Any:
    """See `cann_ops_tilelang.layer_norm_fn`, whose further arguments are keywords here."""
    flags = [options.pop(name, False) for name in SCALE_FLAGS]
    if isinstance(x, tuple):
        x, options["x2" if isinstance(x[1], Tensor) else "x_scale"] = x
    y, _, total = _normalized(x, weight, eps, is_rms_norm=is_rms_norm, **options)
    result: Any = _cast(y.to(x.dtype), num_per_channels, True, *flags) if fmt else y.to(x.dtype)
    if return_bf16:
        result = result, y.bfloat16()
    return result if options.get("residual") is None else (result, total)


def norm_backward(
    out_grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    residual_out_grad: Tensor | None = None,
    out_scale: float = 1.0,
    weight_grad: Tensor | None = None,
    *,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor | None]:
    """See `cann_ops_tilelang.norm_backward`."""
    normal, grad = x.to(precision) * rstd[:, None], _scaled(out_grad.to(precision), out_scale)
    weighted = grad if weight is None else grad * weight
    x_grad = (weighted - normal * (normal * weighted).mean(1, keepdim=True)) * rstd[:, None]
    x_grad = (x_grad if residual_out_grad is None else x_grad + residual_out_grad).to(x.dtype)
    if weight is None:
        return x_grad, None
    total = (normal * grad).sum(0)
    return x_grad, total.to(weight.dtype) if weight_grad is None else weight_grad.copy_(total + weight_grad)


def _normalized(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    out_scale: float = 1.0,
    is_rms_norm: bool = True,
    down_cast_before_norm: bool = False,
    x2: Tensor | None = None,
    x_scale: float | None = None,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y and rstd in `precision`, and the rounded sum. PyTorch's bf16 sums and products round once."""
    first = x if x2 is None else x + x2
    first = first if x_scale is None else first * x_scale
    total = first if residual is None else first + residual
    rows = total.to(precision) if residual is None or down_cast_before_norm else first.to(precision) + residual
    rows = rows if is_rms_norm else rows - rows.mean(-1, keepdim=True)
    rstd = (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
    y = _scaled(rows * rstd, out_scale) if weight is None else rows * rstd * _scaled(weight.to(precision), out_scale)
    return y if bias is None else y + bias, rstd[..., 0], total


def _scaled(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values * factor


def _cast(y: Tensor, group: int, pads: bool, column_major: bool, round_sf: bool, packed: bool) -> QuantTensor:
    """Cast finite values to e4m3, with a layout of scales for each batch."""
    tokens, hidden = y.shape[-2:]
    groups = (F.pad(y, (0, -hidden % group)) if hidden % group else y).float().unflatten(-1, (-1, group))
    amax = groups.abs().amax(-1).clamp_min(recipes.clamp_for("e4m3"))
    largest = torch.full_like(amax, E4M3.largest)  # PyTorch may divide by a scalar through its reciprocal
    sf, multiplier = amax / largest, largest / amax
    if round_sf:
        sf = ((sf.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        multiplier = 1 / sf
    data = (groups * multiplier[..., None]).flatten(-2)[..., :hidden].to(torch.float8_e4m3fn).contiguous()
    if not (packed or column_major):  # as in the benchmarks, where a compiler could not ask for the layout
        return data, sf
    stored = layout.scale_layout("cuda") if y.is_cuda or (pads and not packed) else scale_layout()
    if packed:
        exponents = F.pad(sf.view(torch.int32) >> 23, (0, -sf.shape[-1] % stored.word.itemsize))
        first, *others = exponents.unflatten(-1, (-1, stored.word.itemsize)).unbind(-1)
        sf = sum((byte << 8 * place for place, byte in enumerate(others, 1)), first).to(stored.word)
    if column_major:
        sf = F.pad(sf.mT, (0, stored.stored_rows(tokens, sf.dtype) - tokens)).contiguous().mT[..., :tokens, :]
    return data, sf
