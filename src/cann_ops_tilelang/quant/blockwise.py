"""The three ways to cast a matrix block by block, which the block, token and channel operators share."""

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.quant import layout
from cann_ops_tilelang.quant.formats import E2M1, E4M3, Format, Recipe
from cann_ops_tilelang.quant.types import Quantized, QuantTensor
from cann_ops_tilelang.runtime import Call, check

Source = Tensor | Quantized

_LOWEST_CLAMPS = {element.name: element.largest * 2.0**-126 for element in (E4M3, E2M1)}
_HIGHEST_CLAMP = torch.finfo(torch.float32).max


def clamp_for(fmt: str) -> float:
    """Return the clamp in force, for a public function to pass on. A bad `fmt` is left to the operator's checks."""
    if fmt not in ("e4m3", "e2m1"):
        return 0.0
    # A lower one would allow a subnormal scale and an infinite multiplier; a higher one is no fp32 number.
    return min(max(config.get_amax_clamp_for_quant(fmt), _LOWEST_CLAMPS[fmt]), _HIGHEST_CLAMP)


def recipe(round_sf: bool, clamp: float, stochastic: bool = False) -> Recipe:
    """Return the recipe of a cast that takes its scales from the values."""
    return Recipe("ceil" if round_sf else "exact", clamp, "stochastic" if stochastic else "rint")


def source(x: Tensor, x_sf: Tensor | None, block_name: str, block: tuple[int, int] | None) -> Source:
    """Return the input of a cast that takes a plain matrix, or a pair together with its block size."""
    if x_sf is None and block is None:
        return x
    if x_sf is None or block is None:
        raise ValueError(f"{block_name} must be given when x is a quantized pair, and only then")
    return layout.pair(x, x_sf, layout.block_size(block_name, block))


def cast(
    call: Call,
    source: Source,
    element: Format,
    block: tuple[int, int],
    how: Recipe,
    column_major: bool,
    packed: bool,
    out: QuantTensor | None = None,
) -> QuantTensor:
    """Quantize into new tensors, or into `out`."""
    shape = layout.values(source) if isinstance(source, Tensor) else source.shape
    data = _data(call, shape, element, None if out is None else out[0])
    sf = _scales(call, shape, block, how, column_major, packed, None if out is None else out[1], "out[1]")
    if data.numel():
        call.launch("quantize", source, Quantized(data, sf, element, block, shape[0]), how)
    return data, sf


def scales_only(
    call: Call,
    x: Tensor,
    element: Format,
    block: tuple[int, int],
    how: Recipe,
    column_major: bool,
    packed: bool,
    out_sf: Tensor | None = None,
) -> Tensor:
    """Compute the scales that `cast` would."""
    shape = layout.values(x)
    layout.data_layout(shape, element)
    sf = _scales(call, shape, block, how, column_major, packed, out_sf, "out_sf")
    if sf.numel():
        call.launch("compute_scales", x, sf, element, block, how)
    return sf


def cast_with_scales(
    call: Call,
    x: Tensor,
    element: Format,
    block: tuple[int, int],
    sf: Tensor,
    round_sf: bool,
    packed: bool,
    out: Tensor | None = None,
) -> Tensor:
    """Quantize under the caller's scales."""
    shape = layout.values(x)
    layout.scale_dtype(call, round_sf, packed)
    layout.given_scales(sf, shape, block)
    data = _data(call, shape, element, out)
    if data.numel():
        how = Recipe("given_exponent" if round_sf or sf.dtype != torch.float32 else "given")
        call.launch("quantize", x, Quantized(data, sf, element, block, shape[0]), how)
    return data


def _data(call: Call, shape: tuple[int, int], element: Format, out: Tensor | None) -> Tensor:
    data_shape, dtype = layout.data_layout(shape, element)
    if out is None:
        return call.empty(data_shape, dtype)
    check.output("out", out, (dtype,), data_shape)
    return out


def _scales(
    call: Call,
    shape: tuple[int, int],
    block: tuple[int, int],
    how: Recipe,
    column_major: bool,
    packed: bool,
    out: Tensor | None,
    name: str,
) -> Tensor:
    dtype = layout.scale_dtype(call, how.scaling == "ceil", packed)
    if out is None:
        return layout.new_scales(call, shape, block, dtype, column_major)
    if column_major:
        raise ValueError(f"{name} is written row by row, so use_tma_aligned_col_major_sf must be False")
    check.output(name, out, (dtype,), layout.scale_shape(shape, block, dtype))
    # A single column may have any stride, which must not pass for that of padded scales.
    return out if out.stride(1) == 1 else out.view(-1).view(out.shape)
