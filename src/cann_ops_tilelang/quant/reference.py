"""The quantization operators in plain PyTorch.

They are written for plainness, and by other methods than the kernels: rounding searches a table of the format's values
in float64, and exponents come from `frexp`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cann_ops_tilelang.codec import layout, recipes
from cann_ops_tilelang.codec.formats import (
    E2M1,
    E4M3,
    LARGEST_E4M3_CODE,
    NEIGHBOURS,
    NVFP4_GROUP,
    SMALLEST_E4M3,
    Format,
    Rounding,
)
from cann_ops_tilelang.codec.quantized import QuantTensor
from cann_ops_tilelang.codec.reference import SCALE_FLAGS, scale_layout
from cann_ops_tilelang.codec.stochastic import UNSCALED_BLOCK
from cann_ops_tilelang.quant import mx_arguments
from cann_ops_tilelang.quant.cast_back import OUTPUT_DTYPES
from cann_ops_tilelang.quant.reference_elements import decode, encode, magnitudes, uniform_numbers
from cann_ops_tilelang.quant.reference_swiglu import swiglu_backward, swiglu_forward


def per_block_cast(
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    rounding: Rounding = "rint",
    use_e4m3_sf: bool = False,
) -> QuantTensor:
    """See `cann_ops_tilelang.per_block_cast`."""
    element = layout.element_format(fmt)
    amax = _block_maxima(x.float().abs(), block_size).clamp_min(recipes.clamp_for(fmt, use_e4m3_sf))
    largest = torch.full_like(amax, element.largest)  # PyTorch may divide by a scalar through its reciprocal
    if round_sf:
        sf = torch.exp2(_ceil_log2(amax.double() / element.largest)).float()
        multiplier = 1 / sf
    elif use_e4m3_sf:
        sf = _e4m3_scales(amax / largest)
        multiplier = 1 / sf
    else:
        sf, multiplier = amax / largest, largest / amax
    sf, multiplier = (torch.where(amax.isfinite(), value, torch.nan) for value in (sf, multiplier))
    data = _scale_and_encode(x, multiplier, block_size, element, rounding)
    word = scale_layout().word if use_packed_ue8m0 else None
    sf = sf.to(torch.float8_e4m3fn) if use_e4m3_sf else sf
    return data, store_scales(sf, block_size, use_tma_aligned_col_major_sf, word)


def per_block_cast_with_sf_only(
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
) -> Tensor:
    """See `cann_ops_tilelang.per_block_cast_with_sf_only`."""
    return per_block_cast(x, fmt, block_size, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)[1]


def per_block_cast_with_precomputed_sf(
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    sf: Tensor,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
) -> Tensor:
    """See `cann_ops_tilelang.per_block_cast_with_precomputed_sf`."""
    scale = load_scales(sf, block_size, x.shape)
    if round_sf:
        scale = torch.where(
            scale.isfinite(), torch.exp2(_floor_log2(scale.abs().clamp_min(2.0**-127))).float(), torch.nan
        )
    return _scale_and_encode(x, 1 / scale, block_size, layout.element_format(fmt), "rint")


def per_block_cast_lossless(
    x: QuantTensor,
    fmt: str,
    x_block_size: tuple[int, int],
    out_block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
) -> QuantTensor:
    """See `cann_ops_tilelang.per_block_cast_lossless`. The input must meet its precondition."""
    unscaled = decode(x[0], E2M1)
    x_scales = load_scales(x[1], x_block_size, unscaled.shape)
    ratio = out_block_size[0] // x_block_size[0], out_block_size[1] // x_block_size[1]
    largest = _block_maxima(x_scales.abs(), ratio)
    sf = torch.where(largest >= 2.0**-120, torch.exp2(_floor_log2(largest) - 6), 0)
    shift = _repeat(x_scales, x_block_size, unscaled.shape) / _repeat(sf, out_block_size, unscaled.shape)
    data = _store_codes(encode(torch.where(unscaled == 0, unscaled, unscaled * shift), E4M3), E4M3, torch.int8)
    word = scale_layout().word if use_packed_ue8m0 else None
    return data, store_scales(sf.float(), out_block_size, use_tma_aligned_col_major_sf, word)


def cast_back(x: QuantTensor, fmt: str, x_block_size: tuple[int, int], x_special_fmt: None = None) -> Tensor:
    """See `cann_ops_tilelang.cast_back`."""
    unscaled = decode(x[0], E2M1 if x[0].dtype == torch.int8 else E4M3).float()
    scale = _repeat(load_scales(x[1], x_block_size, unscaled.shape), x_block_size, unscaled.shape)
    return (unscaled * scale).to(OUTPUT_DTYPES[fmt])


def per_token_cast_back(x: QuantTensor, fmt: str, num_per_channels: int, x_special_fmt: None = None) -> Tensor:
    """See `cann_ops_tilelang.per_token_cast_back`."""
    return cast_back(x, fmt, (1, num_per_channels))


def per_token_cast(
    x: Tensor | QuantTensor,
    fmt: str,
    num_per_channels: int,
    x_block_size: tuple[int, int] | None = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    stochastic_cast: bool = False,
    use_e4m3_sf: bool = False,
) -> QuantTensor:
    """See `cann_ops_tilelang.per_token_cast`."""
    flags = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    rounding: Rounding = "stochastic" if stochastic_cast else "rint"
    return per_block_cast(_values(x, x_block_size), fmt, (1, num_per_channels), *flags, rounding, use_e4m3_sf)


def per_token_cast_with_sf_only(
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    use_e4m3_sf: bool = False,
) -> Tensor:
    """See `cann_ops_tilelang.per_token_cast_with_sf_only`."""
    flags = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    return per_token_cast(x, fmt, num_per_channels, None, *flags, use_e4m3_sf=use_e4m3_sf)[1]


def per_token_cast_with_precomputed_sf(
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    sf: Tensor,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    use_e4m3_sf: bool = False,
) -> Tensor:
    """See `cann_ops_tilelang.per_token_cast_with_precomputed_sf`. `sf` is as `per_token_cast` returns it."""
    return per_block_cast_with_precomputed_sf(x, fmt, (1, num_per_channels), sf, round_sf=round_sf)


def per_token_cast_and_cast_back(
    x: Tensor, fmt: str, num_per_channels: int, round_sf: bool = False, use_e4m3_sf: bool = False
) -> None:
    """See `cann_ops_tilelang.per_token_cast_and_cast_back`."""
    even = F.pad(x, (0, x.shape[1] % 2))  # so that 4-bit codes can be packed
    pair = per_token_cast(even, fmt, num_per_channels, round_sf=round_sf, use_e4m3_sf=use_e4m3_sf)
    x.copy_(per_token_cast_back(pair, "fp32", num_per_channels)[:, : x.shape[1]])


def per_channel_cast(
    x: Tensor | QuantTensor,
    fmt: str,
    num_per_tokens: int,
    round_sf: bool = False,
    num_per_channels: int | None = None,
    use_packed_ue8m0: bool = False,
) -> QuantTensor:
    """See `cann_ops_tilelang.per_channel_cast`."""
    values = _values(x, None if num_per_channels is None else (1, num_per_channels))
    return per_block_cast(values, fmt, (num_per_tokens, 1), False, round_sf, use_packed_ue8m0)


def dynamic_mx_quant(
    x: Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: torch.dtype | int = torch.float4_e2m1fn_x2,
    block_size: int = 32,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """See `cann_ops_tilelang.dynamic_mx_quant`."""
    number = mx_arguments.type_number("dst_type", dst_type)
    axis, element, how = mx_arguments.quantization(
        x, axis, round_mode, number, block_size, scale_alg or 0, dst_type_max
    )
    rows = x.movedim(axis, -1).float()
    length, pairs = rows.shape[-1], -(-rows.shape[-1] // (2 * block_size))
    blocks = F.pad(rows, (0, 2 * pairs * block_size - length)).unflatten(-1, (2 * pairs, block_size))
    amax = blocks.abs().amax(-1)
    if how.scaling == "mx_floor":
        exponent = torch.where(amax == 0, -127, _floor_log2(amax) - element.emax)
    else:
        quotient = amax / torch.full_like(amax, how.bound)
        is_small = quotient == 0 if how.scaling == "mx_ceil" else quotient < 2.0**-126
        exponent = torch.where(is_small, -127, _ceil_log2(quotient))
    exponent = torch.where(amax.isfinite(), exponent.clamp_min(-127), torch.nan)
    codes = encode(blocks.double() * torch.exp2(-exponent)[..., None], element, how.rounding)
    y = _store_codes(codes.flatten(-2)[..., :length].movedim(-1, axis), element, torch.uint8)
    mxscale = (exponent + 127).nan_to_num(255).to(torch.uint8).unflatten(-1, (pairs, 2)).movedim(-2, axis)
    return y, mxscale.contiguous()


def dynamic_mx_dequant(
    y: Tensor,
    mxscale: Tensor,
    *,
    axis: int = -1,
    src_type: torch.dtype | int = torch.float4_e2m1fn_x2,
    block_size: int = 32,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """See `cann_ops_tilelang.dynamic_mx_dequant`."""
    number = mx_arguments.type_number("src_type", src_type)
    axis, element, shape = mx_arguments.dequantization(y, mxscale, axis, number, block_size, out_dtype)
    exponents = mxscale.view(torch.uint8).movedim(-1, axis + 1).flatten(axis, axis + 1).double()
    scale = torch.where(exponents == 255, torch.nan, torch.exp2(exponents - 127))
    product = decode(y, element) * scale.repeat_interleave(block_size, axis).narrow(axis, 0, shape[axis])
    return product.to(out_dtype).contiguous()


def nvfp4_cast(x: Tensor, tensor_scale: Tensor, search: bool = True, importance: Tensor | None = None) -> QuantTensor:
    """See `cann_ops_tilelang.nvfp4_cast`."""
    block, sizes = (1, NVFP4_GROUP), F.pad(x.float().abs(), (0, -x.shape[1] % NVFP4_GROUP))
    amax = _block_maxima(sizes, block)
    sf = _e4m3_scales(amax / torch.full_like(amax, E2M1.largest) / tensor_scale.expand_as(amax))
    if search:
        codes = (encode(sf, E4M3).long()[..., None] + torch.tensor(NEIGHBOURS)).clamp(1, LARGEST_E4M3_CODE)
        candidates = magnitudes(E4M3)[codes].float()
        multipliers, errors = 1 / (candidates * tensor_scale), torch.zeros_like(candidates)
        factors = F.pad(
            sizes.new_ones(x.shape[1]) if importance is None else importance, (0, -x.shape[1] % NVFP4_GROUP)
        )
        for k in range(NVFP4_GROUP):  # in fp32 and in this order, so that near ties fall as in the kernels
            scaled = sizes[:, k::NVFP4_GROUP, None] * multipliers
            distances = scaled - magnitudes(E2M1)[encode(scaled, E2M1).long() % 8].float()
            errors += distances.square() * factors[k::NVFP4_GROUP, None]
        errors *= candidates.square()
        best = candidates.gather(-1, errors.argmin(-1, keepdim=True))[..., 0]
        sf = best.where(errors.amin(-1).isfinite(), sf)
    sf = sf.where(amax.isfinite(), torch.nan)
    return _scale_and_encode(x, 1 / (sf * tensor_scale), block, E2M1, "rint"), sf.to(torch.float8_e4m3fn)


def nvfp4_cast_back(x: QuantTensor, fmt: str, tensor_scale: Tensor) -> Tensor:
    """See `cann_ops_tilelang.nvfp4_cast_back`."""
    return cast_back((x[0].view(torch.int8), x[1].float() * tensor_scale), fmt, (1, NVFP4_GROUP))


def cast(x: Tensor, dtype: torch.dtype, stochastic_rounding: bool = False) -> Tensor:
    """See `cann_ops_tilelang.cast`."""
    values = x.contiguous().float()
    uniform = uniform_numbers(values.view(1, -1), UNSCALED_BLOCK).view(x.shape) if stochastic_rounding else 0
    if dtype == torch.float8_e4m3fn:
        codes = encode(values, E4M3, "stochastic" if stochastic_rounding else "rint", uniform)
        return torch.where(values.isnan(), 0x7F, codes).view(dtype)
    if stochastic_rounding:
        step = torch.exp2(_floor_log2(values.abs().clamp_min(2.0**-126)) - 7)
        steps = values.abs().double() / step
        values = torch.where(
            values.isfinite(), ((steps.floor() + (uniform < steps.frac())) * step).copysign(values), values
        )
    return values.to(dtype, copy=True)


def batched_transpose_weight_sf(
    sf: Sequence[Tensor], block_size: int, transpose_sf1s: Sequence[bool], outs: object = None
) -> list[tuple[Tensor, Tensor]]:
    """See `cann_ops_tilelang.batched_transpose_weight_sf`. It returns new tensors."""

    def words(scales: Tensor) -> Tensor:
        rows = scales.repeat_interleave(block_size, -2)
        packed = store_scales(rows.flatten(0, -2), (1, 2), False, scale_layout().word)
        return packed.unflatten(0, rows.shape[:-1]).mT.contiguous()

    return [
        (words(scales).mT, words(scales.mT) if is_swapped else words(scales.mT).mT)
        for scales, is_swapped in zip(sf, transpose_sf1s, strict=True)
    ]


def swiglu_forward_and_per_token_cast(x: Tensor, fmt: str, num_per_channels: int, **options: Any) -> QuantTensor:
    """See `cann_ops_tilelang.swiglu_forward_and_per_token_cast`, whose further arguments are keywords here."""
    flags = {name: options.pop(name, False) for name in SCALE_FLAGS}
    return per_token_cast(swiglu_forward(x, "fp32", **options), fmt, num_per_channels, **flags)


def swiglu_backward_and_per_token_cast(
    x: QuantTensor, act_x_grad: Tensor, fmt: str, num_per_channels: int, **options: Any
) -> tuple[Any, ...]:
    """See `cann_ops_tilelang.swiglu_backward_and_per_token_cast`, whose further arguments are keywords here."""
    flags = {name: options.pop(name, False) for name in SCALE_FLAGS}
    values = per_token_cast_back((x[0].flatten(0, -2), x[1]), "fp32", num_per_channels)
    x_grad, *others = swiglu_backward(values, act_x_grad, "fp32", **options)
    pair = per_token_cast(x_grad, fmt, num_per_channels, **flags)
    return x_grad.bfloat16(), pair, *(each.bfloat16() if each.ndim == 2 else each for each in others)


def store_scales(sf: Tensor, block: tuple[int, int], column_major: bool, word: torch.dtype | None) -> Tensor:
    """Lay out one scale a block, packed into `word` unless that is `None`."""
    if word is not None:
        exponents = torch.where(sf == 0, 0, _floor_log2(sf) + 127).where(sf.isfinite(), 255).long()
        along = exponents.T if block[1] == 1 else exponents
        words = -(-along.shape[1] // word.itemsize)
        grouped = F.pad(along, (0, words * word.itemsize - along.shape[1])).unflatten(1, (words, word.itemsize))
        packed = (grouped * 256 ** torch.arange(word.itemsize)).sum(-1).to(word)
        sf = packed.T if block[1] == 1 else packed
    if column_major:
        rows, columns = sf.shape
        return torch.zeros(columns, scale_layout().stored_rows(rows, sf.dtype), dtype=sf.dtype).T[:rows].copy_(sf)
    return torch.empty(sf.shape, dtype=sf.dtype).copy_(sf)


def load_scales(sf: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    """Return one fp32 scale a block of a matrix of `shape`, from any layout."""
    if sf.is_floating_point():
        return sf.float()
    along = sf.T if block[1] == 1 else sf
    exponents = (along.long()[..., None] // 256 ** torch.arange(sf.itemsize) % 256).flatten(1)
    exponents = (exponents.T if block[1] == 1 else exponents)[: -(-shape[0] // block[0]), : -(-shape[1] // block[1])]
    return torch.exp2(exponents.double() - 127).where(exponents > 0, 0).where(exponents < 255, torch.nan).float()


def _e4m3_scales(exact: Tensor) -> Tensor:
    return decode(encode(exact, E4M3), E4M3).float().clamp_min(SMALLEST_E4M3)


def _values(x: Tensor | QuantTensor, block: tuple[int, int] | None) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if block is None:
        raise ValueError("a quantized pair needs its block size")
    return cast_back(x, "fp32", block)


def _scale_and_encode(
    x: Tensor, multiplier: Tensor, block: tuple[int, int], element: Format, rounding: Rounding
) -> Tensor:
    uniform = uniform_numbers(x, block[1]) if rounding == "stochastic" else 0
    codes = encode(x.float() * _repeat(multiplier, block, x.shape), element, rounding, uniform)
    return _store_codes(codes, element, torch.int8)


def _store_codes(codes: Tensor, element: Format, packed_dtype: torch.dtype) -> Tensor:
    if element.bits == 4:
        codes = codes[..., 0::2] + 16 * codes[..., 1::2]
    return codes.contiguous().view(element.float_dtype or packed_dtype)


def _block_maxima(maxima: Tensor, block: tuple[int, int]) -> Tensor:
    for axis, size in enumerate(block):
        length = maxima.shape[axis]
        size = max(min(size, length), 1)
        padded = F.pad(maxima, (0, -length % size) if axis else (0, 0, 0, -length % size))
        maxima = padded.unflatten(axis, (-(-length // size), size)).amax(axis + 1)
    return maxima


def _repeat(per_block: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    return per_block[torch.arange(shape[0]) // block[0]][:, torch.arange(shape[1]) // block[1]]


def _floor_log2(values: Tensor) -> Tensor:
    return torch.frexp(values.double()).exponent.double() - 1


def _ceil_log2(values: Tensor) -> Tensor:
    significand, exponent = torch.frexp(values.double())
    return exponent.double() - (significand == 0.5).double()
