"""The casts as a competent user would write them in fp32 PyTorch: the rivals in benchmarks, eager and compiled.

They cover what is benchmarked, which is finite matrices, e4m3 and e2m1, and rounding to nearest.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cann_ops_tilelang.codec.formats import NEIGHBOURS
from cann_ops_tilelang.codec.layout import scale_layout
from cann_ops_tilelang.codec.quantized import QuantTensor
from cann_ops_tilelang.codec.reference import SCALE_FLAGS
from cann_ops_tilelang.quant import reference_swiglu
from cann_ops_tilelang.quant.cast_back import OUTPUT_DTYPES

Block = tuple[int, int]

_LARGEST = {"e4m3": 448.0, "e2m1": 6.0}
_CLAMPS = {"e4m3": 1e-4, "e2m1": 6 * 2.0**-126}
_MX_FORMATS = {292: ("e4m3", 8), 296: ("e2m1", 2)}
_E2M1_VALUES = [sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


def per_block_cast(x: Tensor, fmt: str, block_size: Block, round_sf: bool, **flags: bool) -> QuantTensor:
    blocks = _blocks(x.float(), block_size)
    sf, multiplier = _scales(blocks, fmt, round_sf)
    return _encode(_matrix(blocks * multiplier, x.shape), fmt), _store(sf, block_size, **flags)


def per_block_cast_with_sf_only(x: Tensor, fmt: str, block_size: Block, round_sf: bool, **flags: bool) -> Tensor:
    return _store(_scales(_blocks(x.float(), block_size), fmt, round_sf)[0], block_size, **flags)


def per_block_cast_with_precomputed_sf(x: Tensor, fmt: str, block_size: Block, sf: Tensor, **flags: bool) -> Tensor:
    blocks = _blocks(x.float(), block_size)
    return _encode(_matrix(blocks * (1 / _load(sf, block_size, blocks)), x.shape), fmt)


def per_block_cast_lossless(
    x: QuantTensor, fmt: str, x_block_size: Block, out_block_size: Block, round_sf: bool, **flags: bool
) -> QuantTensor:
    values = _dequantize(x, x_block_size)
    ratio = out_block_size[0] // x_block_size[0], out_block_size[1] // x_block_size[1]
    sf = _blocks(x[1], ratio).amax((1, 3), keepdim=True) / 64
    data = _matrix(_blocks(values, out_block_size) / sf, values.shape).to(torch.float8_e4m3fn)
    return data, _store(sf, out_block_size, **flags)


def cast_back(x: QuantTensor, fmt: str, x_block_size: Block) -> Tensor:
    return _dequantize(x, x_block_size).to(OUTPUT_DTYPES[fmt])


def per_token_cast(
    x: Any, num_per_channels: int, stochastic_cast: bool, x_block_size: Block | None = None, **arguments: Any
) -> QuantTensor:
    values = x if x_block_size is None else _dequantize(x, x_block_size)
    return per_block_cast(values, block_size=(1, num_per_channels), **arguments)


def per_token_cast_with_sf_only(num_per_channels: int, **arguments: Any) -> Tensor:
    return per_block_cast_with_sf_only(block_size=(1, num_per_channels), **arguments)


def per_token_cast_with_precomputed_sf(num_per_channels: int, **arguments: Any) -> Tensor:
    return per_block_cast_with_precomputed_sf(block_size=(1, num_per_channels), **arguments)


def per_token_cast_back(x: QuantTensor, fmt: str, num_per_channels: int) -> Tensor:
    return cast_back(x, fmt, (1, num_per_channels))


def per_token_cast_and_cast_back(x: Tensor, fmt: str, num_per_channels: int, round_sf: bool) -> None:
    blocks = _blocks(x.float(), (1, num_per_channels))
    sf, multiplier = _scales(blocks, fmt, round_sf)
    scaled = blocks * multiplier
    rounded = scaled.to(torch.float8_e4m3fn).float() if fmt == "e4m3" else _e2m1_values(_e2m1_codes(scaled))
    x.copy_(_matrix(rounded * sf, x.shape))


def per_channel_cast(x: Any, num_per_tokens: int, num_per_channels: int | None, **arguments: Any) -> QuantTensor:
    values = x if num_per_channels is None else _dequantize(x, (1, num_per_channels))
    return per_block_cast(values, block_size=(num_per_tokens, 1), **arguments)


def dynamic_mx_quant(x: Tensor, axis: int, dst_type: int, block_size: int, **defaults: Any) -> tuple[Tensor, Tensor]:
    (fmt, emax), block = _MX_FORMATS[dst_type], (block_size, 1) if axis == 0 else (1, block_size)
    blocks = _blocks(x.float(), block)
    exponent = ((blocks.abs().amax((1, 3), keepdim=True).view(torch.int32) >> 23) - emax).clamp_min(0)
    y = _encode(_matrix(blocks * ((254 - exponent) << 23).view(torch.float32), x.shape), fmt)
    return y if fmt == "e4m3" else y.view(torch.uint8), _pairs(exponent[:, 0, :, 0], block).to(torch.uint8)


def dynamic_mx_dequant(
    y: Tensor, mxscale: Tensor, axis: int, src_type: int, block_size: int, out_dtype: torch.dtype
) -> Tensor:
    values, block = _decode(y), (block_size, 1) if axis == 0 else (1, block_size)
    blocks = _blocks(values, block)
    return _matrix(blocks * _powers(mxscale.int(), block, blocks), values.shape).to(out_dtype)


def nvfp4_cast(x: Tensor, tensor_scale: Tensor, search: bool, importance: Tensor | None) -> QuantTensor:
    blocks = _blocks(x.float(), (1, 16))
    sf = (blocks.abs().amax(3, keepdim=True) / 6 / tensor_scale).clamp(2.0**-9, 448).to(torch.float8_e4m3fn)
    if search:
        codes = (sf.view(torch.uint8) + torch.tensor(NEIGHBOURS, device=x.device)).clamp(1, 126).to(torch.uint8)
        candidates = codes.view(torch.float8_e4m3fn).float()
        scaled = blocks[..., None] * (1 / (candidates * tensor_scale))[..., None, :]
        squares = (scaled - _e2m1_values(_e2m1_codes(scaled))).square()
        if importance is not None:
            squares *= _blocks(importance[None], (1, 16))[..., None]
        errors = sum(squares.unbind(3)) * candidates.square()
        sf = codes.gather(3, errors.argmin(3, keepdim=True)).view(torch.float8_e4m3fn)
    return _encode(_matrix(blocks * (1 / (sf.float() * tensor_scale)), x.shape), "e2m1"), sf[:, 0, :, 0]


def nvfp4_cast_back(x: QuantTensor, fmt: str, tensor_scale: Tensor) -> Tensor:
    return cast_back((x[0], x[1].float() * tensor_scale), fmt, (1, 16))


def swiglu_forward_and_per_token_cast(x: Tensor, fmt: str, num_per_channels: int, **options: Any) -> QuantTensor:
    flags = {name: options.pop(name) for name in SCALE_FLAGS}
    y = reference_swiglu.swiglu_forward(x, "fp32", **options, precision=torch.float32)
    return per_block_cast(y, fmt, (1, num_per_channels), **flags)


def swiglu_backward_and_per_token_cast(
    x: QuantTensor, fmt: str, num_per_channels: int, **options: Any
) -> tuple[Any, ...]:
    flags, block = {name: options.pop(name) for name in SCALE_FLAGS}, (1, num_per_channels)
    x_grad, *others = reference_swiglu.swiglu_backward(
        _dequantize(x, block), fmt="fp32", **options, precision=torch.float32
    )
    return x_grad.bfloat16(), per_block_cast(x_grad, fmt, block, **flags), *others


def _blocks(x: Tensor, block: Block) -> Tensor:
    """View a matrix as `(block row, row, block column, column)`."""
    rows, columns = min(block[0], x.shape[0]), block[1]
    padding = (0, -x.shape[1] % columns, 0, -x.shape[0] % rows)
    return (F.pad(x, padding) if any(padding) else x).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))


def _matrix(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]].contiguous()


def _scales(blocks: Tensor, fmt: str, round_sf: bool) -> tuple[Tensor, Tensor]:
    amax = blocks.abs().amax((1, 3), keepdim=True).clamp_min(_CLAMPS[fmt])
    if not round_sf:
        return amax / _LARGEST[fmt], torch.full_like(amax, _LARGEST[fmt]) / amax
    sf = (((amax / _LARGEST[fmt]).view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return sf, 1 / sf


def _e2m1_codes(x: Tensor) -> Tensor:
    size = x.abs()
    passed = [size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5]
    return sum((step.to(torch.uint8) for step in passed), x.signbit().to(torch.uint8) * 8)


def _encode(x: Tensor, fmt: str) -> Tensor:
    if fmt == "e4m3":
        return x.clamp(-448, 448).to(torch.float8_e4m3fn)
    codes = _e2m1_codes(x)
    return (codes[:, 0::2] | (codes[:, 1::2] << 4)).view(torch.int8)


def _decode(data: Tensor) -> Tensor:
    if data.dtype == torch.float8_e4m3fn:
        return data.float()
    return _e2m1_values(torch.stack([data & 15, (data >> 4) & 15], -1).flatten(1))


def _dequantize(x: QuantTensor, block: Block) -> Tensor:
    values = _decode(x[0])
    blocks = _blocks(values, block)
    return _matrix(blocks * _load(x[1], block, blocks), values.shape)


def _pairs(exponents: Tensor, block: Block, count: int = 2) -> Tensor:
    """Put neighbouring blocks' exponents on a last axis of two, or of `count`."""
    if block[1] == 1:
        padded = F.pad(exponents, (0, 0, 0, -len(exponents) % count))
        return padded.unflatten(0, (-1, count)).transpose(1, 2).contiguous()
    return F.pad(exponents, (0, -exponents.shape[1] % count)).unflatten(1, (-1, count))


def _powers(pairs: Tensor, block: Block, blocks: Tensor) -> Tensor:
    exponents = pairs.transpose(1, 2).flatten(0, 1) if block[1] == 1 else pairs.flatten(1)
    return (exponents[: blocks.shape[0], None, : blocks.shape[2], None] << 23).view(torch.float32)


def _store(sf: Tensor, block: Block, use_packed_ue8m0: bool, use_tma_aligned_col_major_sf: bool = False) -> Tensor:
    sf = sf[:, 0, :, 0]
    if use_packed_ue8m0:
        word = scale_layout("cuda" if sf.is_cuda else None).word
        first, *others = _pairs(sf.view(torch.int32) >> 23, block, word.itemsize).unbind(-1)
        sf = sum((byte << 8 * place for place, byte in enumerate(others, 1)), first).to(word)
    return sf.T.contiguous().T if use_tma_aligned_col_major_sf else sf.contiguous()


def _load(sf: Tensor, block: Block, blocks: Tensor) -> Tensor:
    if sf.dtype == torch.float32:
        return sf[:, None, :, None]
    return _powers(
        torch.stack([(sf.int() >> 8 * place) & 255 for place in range(sf.dtype.itemsize)], -1), block, blocks
    )


def _e2m1_values(codes: Tensor) -> Tensor:
    return torch.tensor(_E2M1_VALUES, device=codes.device)[codes.int()]
