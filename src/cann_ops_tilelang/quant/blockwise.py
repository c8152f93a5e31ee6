"""The ways to cast a matrix block by block, which the block, token, channel and MX operators share."""

import torch
from torch import Tensor

from cann_ops_tilelang.codec import layout, limits
from cann_ops_tilelang.codec.formats import Format, Recipe
from cann_ops_tilelang.codec.quantized import Quantized, QuantTensor, Target
from cann_ops_tilelang.quant.ascend import blockwise as ascend
from cann_ops_tilelang.quant.cpu import blockwise as cpu
from cann_ops_tilelang.quant.cuda import blockwise as cuda
from cann_ops_tilelang.runtime import Call, Launchers

Source = Tensor | Quantized

_launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)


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
    out_data, out_sf = out or (None, None)
    data, dtype = (
        layout.codes(call, shape, element, out_data),
        layout.scale_dtype(call, how.scaling == "ceil", packed, how.scaling == "e4m3"),
    )
    target, sf = layout.target(call, shape, element, block, data, dtype, column_major, out_sf, "out[1]")
    quantize(call, source, target, how)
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
    dtype = layout.scale_dtype(call, how.scaling == "ceil", packed, how.scaling == "e4m3")
    target, sf = layout.target(call, shape, element, block, None, dtype, column_major, out_sf)
    quantize(call, x, target, how)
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
    if round_sf and sf.dtype == torch.float8_e4m3fn:
        raise ValueError(f"round_sf must be False for an sf of dtype {sf.dtype}")
    data = layout.codes(call, shape, element, out)
    how = Recipe("given" if sf.dtype.is_floating_point and not round_sf else "given_exponent")
    quantize(call, x, Target(shape, element, block, shape[0], data, sf), how)
    return data


def quantize(call: Call, source: Source, target: Target, how: Recipe) -> None:
    """Write a checked target."""
    rows, columns = target.shape
    limits.require_block(call, target.block, columns)
    if isinstance(source, Quantized):
        limits.require_block(call, source.block, columns)
    if rows and columns:
        _launch(call, source=source, target=target, how=how)
