"""MX quantization and its inverse: one power-of-two scale for each block of one axis."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.codec import layout
from cann_ops_tilelang.codec.formats import Format, Recipe
from cann_ops_tilelang.codec.quantized import Quantized, Target
from cann_ops_tilelang.quant import blockwise, mx_arguments
from cann_ops_tilelang.quant.cast_back import decode
from cann_ops_tilelang.runtime import Call, operator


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
    """Quantize to an MX format, with the calling convention of `torch_npu.npu_dynamic_mx_quant`.

    Each block gets a byte s, and its elements are `x / 2^(s - 127)`, rounded once and saturated. Zero keeps its sign,
    and subnormals count. A block that holds a NaN or an infinity gets `s = 0xff` and zero codes.

    Args:
        x: bf16, fp16 or fp32, with 1 to 7 axes. The last must be even for a 4-bit format.
        axis: The axis that is cut into blocks. The last block may be short.
        round_mode: `"rint"` (ties to even); for 4-bit formats also `"round"` (ties away from zero) and `"floor"`.
        dst_type: `torch.float8_e4m3fn`, `torch.float8_e5m2`, `torch.float4_e2m1fn_x2`, or torch_npu's integer for
            one of them; 297 is e1m2.
        block_size: A multiple of 32 up to 1024.
        scale_alg: With a the block's largest magnitude, 0 or `None` (OCP) takes `floor(log2(a))` less the format's
            largest exponent. 1 (cuBLAS, 8-bit formats) rounds a over the format's largest value up to a power of two.
            2 (dynamic range, e2m1 in blocks of 32) does so for `a / dst_type_max`.
        dst_type_max: With `scale_alg=2`, from 6 to 12; 0 means 6.

    Returns:
        `(y, mxscale)`. `y` has the shape of `x` in an 8-bit dtype, or is uint8 with the last axis halved and the even
        element in the low nibble, whatever `axis` is. `mxscale` is uint8: with `x` seen as `[pre, n, post]`, the scale
        of block b is `mxscale[i, b // 2, j, b % 2]`, and an odd block count is padded with 0.
        Neither carries a gradient.
    """
    dst_type = mx_arguments.type_number("dst_type", dst_type)
    scale_alg = 0 if scale_alg is None else scale_alg
    return _dynamic_mx_quant(x, axis, round_mode, dst_type, block_size, scale_alg, dst_type_max)


def dynamic_mx_dequant(
    y: Tensor,
    mxscale: Tensor,
    *,
    axis: int = -1,
    src_type: torch.dtype | int = torch.float4_e2m1fn_x2,
    block_size: int = 32,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Invert `dynamic_mx_quant`: each element is its code's value times `2^(s - 127)`, rounded once to `out_dtype`.

    A scale of 0xff makes its whole block NaN, and a product that is too large becomes infinite. The result is
    outside autograd.

    Args:
        y: The codes, as uint8 or in the dtype of `src_type`.
        mxscale: The scales, as uint8 or `float8_e8m0fnu`.
        axis: As when quantizing, and so are `src_type` (there `dst_type`) and `block_size`.
        out_dtype: bf16, fp16 or fp32.
    """
    return _dynamic_mx_dequant(y, mxscale, axis, mx_arguments.type_number("src_type", src_type), block_size, out_dtype)


@operator()
def _dynamic_mx_quant(
    call: Call,
    x: Tensor,
    axis: int,
    round_mode: str,
    dst_type: int,
    block_size: int,
    scale_alg: int,
    dst_type_max: float,
) -> tuple[Tensor, Tensor]:
    axis, element, how = mx_arguments.quantization(x, axis, round_mode, dst_type, block_size, scale_alg, dst_type_max)
    return quantized(call, x, axis, element, how, block_size)


@operator()
def _dynamic_mx_dequant(
    call: Call, y: Tensor, mxscale: Tensor, axis: int, src_type: int, block_size: int, out_dtype: torch.dtype
) -> Tensor:
    axis, element, shape = mx_arguments.dequantization(y, mxscale, axis, src_type, block_size, out_dtype)
    result = call.empty(shape, out_dtype)
    dequantize(call, y, mxscale, axis, element, block_size, result)
    return result


def quantized(call: Call, x: Tensor, axis: int, element: Format, how: Recipe, block_size: int) -> tuple[Tensor, Tensor]:
    """Return `y` and `mxscale` for checked arguments."""
    shape = x.shape
    y = call.empty((*shape[:-1], shape[-1] // element.per_byte), element.float_dtype or torch.uint8)
    mxscale = call.empty(mx_arguments.scale_shape(shape, axis, block_size), torch.uint8)
    if call.is_real and y.numel():
        pair = _as_matrix(call, y, mxscale, element, shape, axis, block_size)
        target = Target(pair.shape, element, pair.block, pair.period, pair.data, pair.sf, len(pair.sf), mx=True)
        blockwise.quantize(call, x.reshape(pair.shape), target, how)
    return y, mxscale


def dequantize(
    call: Call, y: Tensor, mxscale: Tensor, axis: int, element: Format, block_size: int, result: Tensor
) -> None:
    """Fill `result` with the values of checked codes and scales."""
    if call.is_real and result.numel():
        source = _as_matrix(
            call, y.view(torch.uint8), mxscale.view(torch.uint8), element, result.shape, axis, block_size
        )
        decode(call, source, result.view(source.shape))


def _as_matrix(
    call: Call, y: Tensor, mxscale: Tensor, element: Format, shape: Sequence[int], axis: int, block_size: int
) -> Quantized:
    """Describe an MX tensor as a token cast, or off the last axis as a stack of channel casts.

    Either way its interleaved scales are the packed scales of that cast, in 16-bit words.
    """
    batches, length, trailing = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    words = layout.as_words(call, mxscale, torch.int16)
    if trailing == 1:
        return Quantized(y.reshape(batches, -1), words.view(batches, -1), element, (1, block_size), batches, mx=True)
    return Quantized(
        y.reshape(batches * length, -1), words.view(-1, trailing), element, (block_size, 1), length, mx=True
    )
