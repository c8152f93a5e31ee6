"""A cast and its inverse as one operator, whose gradient passes straight through. They serve `nn.fake_quantize`."""

import torch
from torch import Tensor

from cann_ops_tilelang.codec import layout, recipes
from cann_ops_tilelang.codec.quantized import Quantized
from cann_ops_tilelang.quant import blockwise, mx_arguments
from cann_ops_tilelang.quant.cast_back import decode
from cann_ops_tilelang.quant.common import nvfp4_importance, nvfp4_tensor_scale
from cann_ops_tilelang.quant.dynamic_mx_quant import dequantize, quantized
from cann_ops_tilelang.quant.nvfp4_cast import quantized as as_nvfp4
from cann_ops_tilelang.runtime import Call, gradient_of, operator


def block_round_trip(x: Tensor, fmt: str, block_size: tuple[int, int], round_sf: bool) -> Tensor:
    """Return what `per_block_cast` and then `cast_back` make of a matrix, in its dtype."""
    return _block_round_trip(x, fmt, block_size, round_sf, recipes.clamp_for(fmt))


def mx_round_trip(x: Tensor, dst_type: torch.dtype, block_size: int, scale_alg: int, dst_type_max: float) -> Tensor:
    """Return what `dynamic_mx_quant` and then `dynamic_mx_dequant` make of a tensor's last axis, in its dtype."""
    return _mx_round_trip(x, mx_arguments.type_number("dst_type", dst_type), block_size, scale_alg, dst_type_max)


def nvfp4_round_trip(x: Tensor) -> Tensor:
    """Return what `nvfp4_cast` and then `nvfp4_cast_back` make of a layer's weight, in its dtype."""
    return _nvfp4_round_trip(x, nvfp4_tensor_scale(x), nvfp4_importance(x))


@operator()
def _block_round_trip(
    call: Call, x: Tensor, fmt: str, block_size: tuple[int, int], round_sf: bool, clamp: float
) -> Tensor:
    element, block = layout.element_format(fmt), layout.block_size("block_size", block_size)
    data, sf = blockwise.cast(call, x, element, block, recipes.from_values(round_sf, clamp), False, False)
    result = call.empty(x.shape, x.dtype)
    decode(call, Quantized(data, sf, element, block, x.shape[0]), result)
    return result


@operator()
def _mx_round_trip(
    call: Call, x: Tensor, dst_type: int, block_size: int, scale_alg: int, dst_type_max: float
) -> Tensor:
    axis, element, how = mx_arguments.quantization(x, -1, "rint", dst_type, block_size, scale_alg, dst_type_max)
    y, mxscale = quantized(call, x, axis, element, how, block_size)
    result = call.empty(x.shape, x.dtype)
    dequantize(call, y, mxscale, axis, element, block_size, result)
    return result


@operator()
def _nvfp4_round_trip(call: Call, x: Tensor, tensor_scale: Tensor, importance: Tensor) -> Tensor:
    pair, result = as_nvfp4(call, x, tensor_scale, importance), call.empty(x.shape, x.dtype)
    decode(call, pair, result)
    return result


@gradient_of(_block_round_trip, "result")
@gradient_of(_mx_round_trip, "result")
def _straight_through(grad: Tensor) -> Tensor:
    return grad


@gradient_of(_nvfp4_round_trip, "result")
def _straight_through_nvfp4(grad: Tensor) -> tuple[Tensor, None, None]:
    return grad, None, None
