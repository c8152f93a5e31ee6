"""Dequantization of a block, token or channel cast."""

import torch
from torch import Tensor

from cann_ops_tilelang.codec import layout, limits
from cann_ops_tilelang.codec.quantized import Quantized, QuantTensor
from cann_ops_tilelang.quant.ascend import cast_back as ascend
from cann_ops_tilelang.quant.cpu import cast_back as cpu
from cann_ops_tilelang.quant.cuda import cast_back as cuda
from cann_ops_tilelang.runtime import Call, Launchers, check, operator

OUTPUT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

_launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)


def cast_back(x: QuantTensor, fmt: str, x_block_size: tuple[int, int], x_special_fmt: None = None) -> Tensor:
    """Dequantize a pair: `result[t, d] = data[t, d] * sf[t // rows, d // columns]` in fp32, then rounded to `fmt`.

    Codes and scales get no gradient, so the result is outside autograd.

    Args:
        x: `(data, sf)` as `per_block_cast` returns them. The scales may be row-major or column-major, and fp32, e4m3,
            or packed in int16 or int32. A packed byte 0 means zero, and 0xff NaN.
        fmt: The result's type: `"bf16"`, `"fp16"` or `"fp32"`.
        x_block_size: `(rows, columns)` of a block. Those at the edges may be partial.
        x_special_fmt: Must be `None`.
    """
    _refuse_special_format(x_special_fmt)
    return _cast_back(*layout.split_pair(x), fmt, x_block_size)


def per_token_cast_back(x: QuantTensor, fmt: str, num_per_channels: int, x_special_fmt: None = None) -> Tensor:
    """Dequantize the result of `per_token_cast`. It is `cast_back` with blocks of `(1, num_per_channels)`."""
    _refuse_special_format(x_special_fmt)
    return _per_token_cast_back(*layout.split_pair(x), fmt, num_per_channels)


@operator()
def _cast_back(call: Call, data: Tensor, sf: Tensor, fmt: str, x_block_size: tuple[int, int]) -> Tensor:
    return dequantized(call, layout.pair(data, sf, layout.block_size("x_block_size", x_block_size)), fmt)


@operator()
def _per_token_cast_back(call: Call, data: Tensor, sf: Tensor, fmt: str, num_per_channels: int) -> Tensor:
    return dequantized(call, layout.pair(data, sf, (1, layout.group_size("num_per_channels", num_per_channels))), fmt)


def dequantized(call: Call, source: Quantized, fmt: str) -> Tensor:
    """Return the values of a checked pair."""
    check.one_of("fmt", fmt, OUTPUT_DTYPES)
    result = call.empty(source.shape, OUTPUT_DTYPES[fmt])
    decode(call, source, result)
    return result


def decode(call: Call, source: Quantized, result: Tensor) -> None:
    """Fill a contiguous matrix with the values of a checked pair."""
    limits.require_block(call, source.block, result.shape[1])
    if result.numel():
        _launch(call, source=source, result=result)


def _refuse_special_format(x_special_fmt: object) -> None:
    if x_special_fmt is not None:
        raise ValueError(f"x_special_fmt must be None, got {x_special_fmt!r}")
