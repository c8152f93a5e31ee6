"""The rules for the arguments of MX quantization, which the operators and their references share."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from cann_ops_tilelang.codec.formats import E1M2, E2M1, E4M3, E5M2, Format, Recipe, Rounding
from cann_ops_tilelang.codec.layout import VALUE_DTYPES
from cann_ops_tilelang.runtime import check

# torch_npu's integers. 23 and 24 are PyTorch's own numbers for the two dtypes.
_BY_NUMBER = {23: E5M2, 24: E4M3, 291: E5M2, 292: E4M3, 296: E2M1, 297: E1M2}
_NUMBERS = {torch.float8_e5m2: 291, torch.float8_e4m3fn: 292, torch.float4_e2m1fn_x2: 296}

_ALGORITHMS = {E4M3: (0, 1), E5M2: (0, 1), E2M1: (0, 2), E1M2: (0,)}
_MAX_RANK = 7


def type_number(name: str, value: Any) -> int:
    """Return torch_npu's integer for a dtype or such an integer."""
    if isinstance(value, torch.dtype):
        value = _NUMBERS.get(value, value)
    if not isinstance(value, int):
        raise ValueError(_wrong_type(name, value))
    return value


def element_format(name: str, number: int) -> Format:
    """Return the format that has this integer."""
    for known, element in _BY_NUMBER.items():
        if number == known:  # a symbolic integer cannot be hashed
            return element
    raise ValueError(_wrong_type(name, number))


def blocked_axis(name: str, shape: Sequence[int], axis: int, block_size: int) -> int:
    """Check the rank, the axis and the block size, and return the axis counted from the front."""
    rank = len(shape)
    if not 1 <= rank <= _MAX_RANK:
        raise ValueError(f"{name} must have 1 to {_MAX_RANK} axes, got shape {tuple(shape)}")
    if not -rank <= axis < rank:
        raise ValueError(f"axis must be from {-rank} to {rank - 1}, got {axis}")
    if not 32 <= block_size <= 1024 or block_size % 32:
        raise ValueError(f"block_size must be a multiple of 32 up to 1024, got {block_size}")
    return int(axis % rank)


def scale_shape(shape: Sequence[int], axis: int, block_size: int) -> tuple[int, ...]:
    """Return the shape of `mxscale` for values of `shape`."""
    pairs = (shape[axis] + 2 * block_size - 1) // (2 * block_size)
    return (*shape[:axis], pairs, *shape[axis + 1 :], 2)


def quantization(
    x: Tensor, axis: int, round_mode: str, dst_type: int, block_size: int, scale_alg: int, dst_type_max: float
) -> tuple[int, Format, Recipe]:
    """Check the arguments of `dynamic_mx_quant`, and return its axis, format and recipe."""
    check.dtype("x", x, VALUE_DTYPES)
    axis = blocked_axis("x", x.shape, axis, block_size)
    element = element_format("dst_type", dst_type)
    if element.bits == 4 and x.shape[-1] % 2:
        raise ValueError(f"x must have an even last axis for dst_type {element.name}, got shape {tuple(x.shape)}")
    modes = ("rint", "round", "floor") if element.bits == 4 else ("rint",)
    check.one_of(f"round_mode with dst_type {element.name}", round_mode, modes)
    check.one_of(f"scale_alg with dst_type {element.name}", scale_alg, _ALGORITHMS[element])
    rounding = cast(Rounding, round_mode)

    if scale_alg != 2:
        if dst_type_max != 0:
            raise ValueError(f"dst_type_max must be 0 unless scale_alg is 2, got {dst_type_max}")
        return axis, element, Recipe("mx_ceil" if scale_alg == 1 else "mx_floor", element.largest, rounding)
    if block_size != 32:
        raise ValueError(f"block_size must be 32 with scale_alg=2, got {block_size}")
    if not (dst_type_max == 0 or 6 <= dst_type_max <= 12):
        raise ValueError(f"dst_type_max must be 0, or from 6 to 12, got {dst_type_max}")
    significand, exponent = math.frexp(dst_type_max or 6)
    bound = math.ldexp(round(significand * 2**24), exponent - 24)  # as fp32
    return axis, element, Recipe("mx_ceil" if bound in (6, 7) else "mx_ceil_normal", bound, rounding)


def dequantization(
    y: Tensor, mxscale: Tensor, axis: int, src_type: int, block_size: int, out_dtype: torch.dtype
) -> tuple[int, Format, tuple[int, ...]]:
    """Check the arguments of `dynamic_mx_dequant`, and return its axis, its format and the shape of its result."""
    element = element_format("src_type", src_type)
    own_dtype = torch.float4_e2m1fn_x2 if element == E2M1 else element.float_dtype
    check.dtype(f"y with src_type {element.name}", y, (own_dtype, torch.uint8) if own_dtype else (torch.uint8,))
    axis = blocked_axis("y", y.shape, axis, block_size)
    shape = (*y.shape[:-1], y.shape[-1] * element.per_byte)
    check.tensor("mxscale", mxscale, (torch.uint8, torch.float8_e8m0fnu), scale_shape(shape, axis, block_size))
    check.one_of("out_dtype", out_dtype, VALUE_DTYPES)
    return axis, element, shape


def _wrong_type(name: str, value: Any) -> str:
    return (
        f"{name} must be torch.float8_e4m3fn (24, 292), torch.float8_e5m2 (23, 291), torch.float4_e2m1fn_x2 (296) "
        f"or 297 for e1m2, got {value!r}"
    )
