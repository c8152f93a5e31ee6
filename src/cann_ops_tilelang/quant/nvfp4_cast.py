"""NVFP4 and its inverse: e2m1 codes, an e4m3 scale for each 16 of a row, and an fp32 scale for the tensor."""

import torch
from torch import Tensor

from cann_ops_tilelang.codec import layout
from cann_ops_tilelang.codec.formats import E2M1, NVFP4_GROUP, Recipe
from cann_ops_tilelang.codec.quantized import Quantized, QuantTensor
from cann_ops_tilelang.quant import blockwise
from cann_ops_tilelang.quant.cast_back import dequantized
from cann_ops_tilelang.runtime import Call, check, operator

_BLOCK = 1, NVFP4_GROUP


def nvfp4_cast(
    x: Tensor, tensor_scale: Tensor, *, search: bool = True, importance: Tensor | None = None
) -> QuantTensor:
    """Quantize a matrix to NVFP4, so that `x[t, d] ≈ data[t, d] * sf[t, d // 16] * tensor_scale`.

    For a group of 16 columns whose largest magnitude is a, in fp32:

        sf   = a / 6 / tensor_scale               rounded to the nearest e4m3 number above zero; saturating
        data = x * (1 / (sf * tensor_scale))      rounded to nearest, ties to even; saturating; zero keeps its sign

    A group that holds a NaN or an infinity gets a NaN scale and zero codes. Codes and scales carry no gradient.

    Args:
        x: `(tokens, hidden)`, bf16, fp16 or fp32, with an even `hidden`. The last group may be short.
        tensor_scale: `()` or `(1,)` fp32, such as `nvfp4_tensor_scale` gives. It must be from 2^-100 to 2^118, which
            is not checked, since that would wait for the device.
        search: Try that `sf`, its two neighbours, and the e4m3 numbers 4, 5 and 6 steps above it, which take a to about
            4. Take the one under which the group's squared error is least; the smallest of equals. On normal data that
            saves a quarter of the squared error.
        importance: `(hidden,)` fp32, by which the search multiplies each column's squared error; by default 1. For a
            layer's weight, give `nvfp4_importance(x)`, or the mean squares of its inputs if you have measured them. It
            must be finite and not negative, which is not checked.

    Returns:
        `(data, sf)`: `(tokens, hidden / 2)` int8 with the even column in the low nibble, and
        `(tokens, ceil(hidden / 16))` `float8_e4m3fn`.
    """
    if search is True and importance is None and isinstance(x, Tensor):
        importance = x.new_ones(x.shape[-1:], dtype=torch.float32)
    return _nvfp4_cast(x, tensor_scale, search, importance)


def nvfp4_cast_back(x: QuantTensor, fmt: str, tensor_scale: Tensor) -> Tensor:
    """Invert `nvfp4_cast`: `result[t, d] = data[t, d] * (sf[t, d // 16] * tensor_scale)` in fp32, rounded to `fmt`.

    Codes and scales get no gradient, so the result is outside autograd.

    Args:
        x: `(data, sf)` as `nvfp4_cast` returns them. The codes may be uint8 too.
        fmt: The result's type: `"bf16"`, `"fp16"` or `"fp32"`.
        tensor_scale: `()` or `(1,)` fp32.
    """
    return _nvfp4_cast_back(*layout.split_pair(x), fmt, tensor_scale)


@operator()
def _nvfp4_cast(
    call: Call, x: Tensor, tensor_scale: Tensor, search: bool, importance: Tensor | None
) -> tuple[Tensor, Tensor]:
    if search != (importance is not None):
        raise ValueError(f"importance is for a search, and only for that, but search is {search}")
    pair = quantized(call, x, tensor_scale, importance)
    return pair.data, pair.sf


@operator()
def _nvfp4_cast_back(call: Call, data: Tensor, sf: Tensor, fmt: str, tensor_scale: Tensor) -> Tensor:
    rows, width = check.axes("data", data, (torch.int8, torch.uint8), "tokens", "hidden / 2")
    check.dtype("sf", sf, (torch.float8_e4m3fn,))
    layout.given_scales(sf, (rows, 2 * width), _BLOCK)
    return dequantized(call, Quantized(data, sf, E2M1, _BLOCK, rows, tensor_scale=_checked(tensor_scale)), fmt)


def quantized(call: Call, x: Tensor, tensor_scale: Tensor, importance: Tensor | None) -> Quantized:
    """Check the arguments of `nvfp4_cast`, and cast. Without `importance` there is no search."""
    shape, tensor_scale = layout.values(x), _checked(tensor_scale)
    if importance is not None:
        check.tensor("importance", importance, check.FP32, (shape[1],))
        importance = importance.contiguous()
    data = layout.codes(call, shape, E2M1)
    target, sf = layout.target(call, shape, E2M1, _BLOCK, data, torch.float8_e4m3fn, column_major=False)
    target = target._replace(tensor_scale=tensor_scale, importance=importance)
    blockwise.quantize(call, x, target, Recipe("e4m3" if importance is None else "searched"))
    return Quantized(data, sf, E2M1, _BLOCK, shape[0], tensor_scale=tensor_scale)


def _checked(tensor_scale: Tensor) -> Tensor:
    """A kernel takes it as a vector of one."""
    check.tensor("tensor_scale", tensor_scale, check.FP32, (1,) if tensor_scale.ndim else ())
    return tensor_scale.view(1)
