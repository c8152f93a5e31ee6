"""Launchers of the quantizing kernel."""

import struct

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.quant.ascend import tiling
from cann_ops_tilelang.quant.ascend.storage import LONGEST_SIDE, Storage, in_rows, operands
from cann_ops_tilelang.quant.formats import Format, Recipe
from cann_ops_tilelang.quant.types import Quantized
from cann_ops_tilelang.runtime import Call

_QUANTIZE = f"{__package__}.quantizing"

_MANTISSA_BITS = 23
_MANTISSA = (1 << _MANTISSA_BITS) - 1


def quantize(call: Call, source: Tensor | Quantized, target: Quantized, how: Recipe) -> None:
    data, sf, storage = operands(target)
    _cast(call, source, data, sf, storage, target.period, how, "codes")


def compute_scales(call: Call, x: Tensor, sf: Tensor, element: Format, block: tuple[int, int], how: Recipe) -> None:
    rows, columns = x.shape
    no_data = torch.empty((rows, columns // element.per_byte), dtype=torch.uint8, device="meta")
    _, words, storage = operands(Quantized(no_data, sf, element, block, rows))
    _cast(call, x, None, words, storage, rows, how, "scales")


def round_trip(call: Call, x: Tensor, element: Format, group: int, how: Recipe) -> None:
    if max(x.shape) > LONGEST_SIDE:
        raise NotImplementedError(f"Ascend takes at most {LONGEST_SIDE} values along a side, got {tuple(x.shape)}")
    _cast(call, x, in_rows(x), None, Storage(element, (1, group), 1, False), x.shape[0], how, "values")


def _cast(
    call: Call,
    source: Tensor | Quantized,
    result: Tensor | None,
    sf: Tensor | None,
    target: Storage,
    period: int,
    how: Recipe,
    writes: tiling.Writes,
) -> None:
    rows, columns = source.shape
    kind: torch.dtype | Storage
    if isinstance(source, Tensor):
        x, x_sf, kind = in_rows(source), None, source.dtype
    else:
        x, x_sf, kind = operands(source)
    rule, *limits = _rule(target.format, how)
    cast = tiling.choose(kind, target, rule, how.rounding, writes, columns)
    ascend.kernel(_QUANTIZE, "quantize", cast)(x, x_sf, result, sf, rows // period, period, *limits, call.cores)


def _rule(element: Format, how: Recipe) -> tuple[tiling.Rule, int, int, int]:
    """Return the kernel's rule for a recipe, and the three numbers of `scales.Limits`.

    No power of two needs a division. `log2(a / bound)` rounded up is a difference of exponents, plus one if the
    significand of `a` is the larger. A normal fp32 quotient rounds too finely to change that.
    """
    if how.scaling in ("given", "given_exponent"):
        return how.scaling, 0, 0, 0
    if how.scaling == "mx_floor":
        headroom = element.emax << _MANTISSA_BITS
        return "low_power" if element.bits == 8 else "power", 0, headroom, -headroom
    has_clamp = how.scaling in ("exact", "ceil")
    bound = element.largest if has_clamp else how.bound
    shift = _bits(1.0) - _bits(bound) + _MANTISSA
    normal = _bits(bound * 2.0**-126)
    if has_clamp:
        return "exact" if how.scaling == "exact" else "power", _bits(how.bound), 0, shift
    if how.scaling == "mx_ceil":
        # A subnormal quotient is coarser: the number just above `bound * 2^-127` still gives 2^-127.
        return "power", 0, _bits(bound * 2.0**-127) + 2, shift
    # Just below a power of two the quotient is a tie, which rounds up to the smallest normal number.
    return "power", 0, normal - (normal & _MANTISSA == 0), shift


def _bits(value: float) -> int:
    """Return the bits of the fp32 number nearest to a positive `value`."""
    return int.from_bytes(struct.pack("<f", value), "little")
