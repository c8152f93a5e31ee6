"""Judging one output against its expected value."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from cann_ops_tilelang.codec.formats import E2M1, Format
from cann_ops_tilelang.evaluation.case import OUTLIER, Arguments, Operator
from cann_ops_tilelang.quant import mx_arguments, reference

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Below this size, one bf16 element that rounds the other way can exceed a tolerance.
_SMALL = 1 << 14
# Of a fused cast's codes, a few and one in `_RARE` may be a step off. Where a block's maximum rounds the other way, its
# scale may double, which one block in millions does. So one code or scale in `_SMALL` may be further off.
_FEW_CODES, _RARE = 16, 1 << 12
_SCALE_NOISE = 2.0**-18


@dataclass(frozen=True)
class Mismatch:
    """Why two tensors differ, and the first element that does."""

    reason: str
    index: tuple[int, ...] | None = None


def diff(actual: Tensor, expected: Tensor) -> float:
    """Return `Σ(x - y)² / Σ(x² + y²)` in float64, or 0 if both are all zero."""
    x, y = actual.double().flatten(), expected.double().flatten()
    energy = float(x.dot(x) + y.dot(y))
    return float((x - y).square_().sum()) / energy if energy else 0.0


def bits(tensor: Tensor) -> Tensor:
    """View a tensor as integers of its element size."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def copy_to(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Unlike `Tensor.to`, this keeps all strides, and so the padding of column-major scales."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride(), device=device).copy_(tensor)


def on_cpu(tensor: Tensor) -> Tensor:
    """Return a result for `mismatch`."""
    return tensor if tensor.is_cpu else copy_to(tensor, "cpu")


def mismatch(
    actual: Tensor, expected: Tensor, tolerance: float | None = None, decodes: bool = False, outlier: float = OUTLIER
) -> Mismatch | None:
    """Compare two CPU tensors: their bytes and strides, or with a tolerance their values.

    With a tolerance or with `decodes`, a NaN equals any other NaN, and nothing else.
    """
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return Mismatch(f"is {actual.dtype} {tuple(actual.shape)}, expected {expected.dtype} {tuple(expected.shape)}")
    if actual.numel() and _significant_strides(actual) != _significant_strides(expected):
        return Mismatch(f"has strides {actual.stride()}, expected {expected.stride()}")
    differs = bits(actual) != bits(expected)
    if decodes or tolerance is not None:
        differs &= ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return None
    if tolerance is None:
        return _located(differs, "differ")

    finite = actual.isfinite() & expected.isfinite()
    x, y = (tensor.where(finite, 0).double() for tensor in (actual, expected))
    typical = float(y.norm()) / math.sqrt(y.numel())
    outliers = (differs & ~finite) | ((x - y).abs_() > y.abs().add_(typical).mul_(outlier))
    if outliers.any():
        return _located(outliers, "are far off")
    error = diff(x, y)
    if error < tolerance:
        return None
    if actual.dtype == torch.bfloat16 and actual.numel() < _SMALL:
        differs &= (x != y) & ((bits(actual).int() - bits(expected).int()).abs() > 1)
        return _located(differs, "are more than one step off") if differs.any() else None
    return _located(differs, f"differ, and diff = {error:.3g} is not below {tolerance:g}")


def judge(operator: Operator, arguments: Arguments, name: str, actual: Tensor | None, expected: Tensor | None) -> str:
    """Return what is wrong with an operator's output, or an empty string."""
    if actual is None or expected is None:
        return "" if actual is expected else f"{name} is {'missing' if actual is None else 'there, expected None'}"
    if name in operator.partials and actual.dtype == expected.dtype:
        actual, expected = actual.double().sum(0).float(), expected.double().sum(0).float()
    if operator.fuses_cast and name in ("data", "sf"):
        found = _cast_mismatch(actual, expected)
    else:
        tolerance = operator.tolerance if expected.is_floating_point() else None
        found = mismatch(actual, expected, tolerance, operator.decodes, operator.outlier)
    if found is None:
        return ""
    if found.index is None:
        return f"{name} {found.reason}"
    place = str(list(found.index))
    if operator.block is not None:
        place += f", in block {list(operator.block(arguments, name, expected, found.index))}"
    element = mx_arguments.element_format("dst_type", arguments["dst_type"]) if "dst_type" in arguments else E2M1
    got, wanted = (_show(tensor[found.index], name, element) for tensor in (actual, expected))
    return f"{name}: {found.reason}; the first is {place}: got {got}, expected {wanted}"


def _cast_mismatch(actual: Tensor, expected: Tensor) -> Mismatch | None:
    """Compare the codes or scales of values whose last bits differ, a few of which then round the other way."""
    found = mismatch(actual, expected)
    if found is None or found.index is None:
        return found
    if actual.dtype == torch.float32:
        error = ((actual - expected) / expected).abs_().nan_to_num_(math.inf)
        error.masked_fill_(bits(actual) == bits(expected), 0)
        is_off, is_far = error > _SCALE_NOISE, error > OUTLIER
    elif actual.itemsize == 1:
        steps = (_ranks(actual) - _ranks(expected)).abs_().amax(0)
        is_off, is_far = steps > 0, steps > 1
    else:
        is_off = is_far = actual != expected
    if int(is_far.sum()) > actual.numel() // _SMALL:
        return _located(is_far, "are far off")
    return _located(is_off, "differ") if int(is_off.sum()) > _FEW_CODES + actual.numel() // _RARE else None


def _ranks(codes: Tensor) -> Tensor:
    """Number e4m3 or e2m1 codes in the order of their values. A new first axis has those of each byte."""
    byte = codes.view(torch.uint8).short()
    fields, sign = (torch.stack([byte & 15, byte >> 4]), 8) if codes.dtype == torch.int8 else (byte[None], 128)
    return fields.where(fields < sign, sign - fields)


def _located(wrong: Tensor, what: str) -> Mismatch:
    first = torch.unravel_index(wrong.flatten().to(torch.uint8).argmax(), wrong.shape)
    return Mismatch(f"{int(wrong.sum())} of {wrong.numel()} elements {what}", tuple(map(int, first)))


def _significant_strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _show(value: Tensor, name: str, nibbles: Format) -> str:
    """Give an element as bits, and as the numbers that they stand for."""
    if value.is_floating_point():
        numbers = [repr(float(value))]
    elif name in ("sf", "mxscale"):
        numbers = [f"2^{byte - 127}" if byte < 255 else "nan" for byte in value.reshape(1).view(torch.uint8).tolist()]
    elif value.itemsize == 1:
        numbers = [repr(number) for number in reference.decode(value.reshape(1), nibbles).tolist()]
    else:
        numbers = [str(int(value))]
    return f"0x{int(bits(value)) % 256**value.itemsize:0{2 * value.itemsize}x} ({', '.join(numbers)})"
