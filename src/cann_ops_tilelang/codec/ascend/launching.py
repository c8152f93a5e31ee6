"""What a launcher needs of the codec to run a cast. `storage` has what it needs to read a quantized pair."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cann_ops_tilelang.codec.ascend import tiling
from cann_ops_tilelang.codec.ascend.storage import Storage, in_rows, require_sides, scale_operands, tensor_scale_of
from cann_ops_tilelang.codec.ascend.tiling import LARGEST_BLOCK_SIDE, LONGEST_WHOLE_ROW, SPAN
from cann_ops_tilelang.codec.formats import Format, Recipe
from cann_ops_tilelang.codec.quantized import Target
from cann_ops_tilelang.runtime import Call

_MANTISSA_BITS = 23
_MANTISSA = (1 << _MANTISSA_BITS) - 1


def cast(
    call: Call,
    kernel_for: Callable[[tiling.Cast], Callable[..., None]],
    inputs: Sequence[Any],
    target: Target,
    how: Recipe,
    dtype: torch.dtype,
    value_bytes: int,
) -> None:
    """Run a kernel that has parameters for `inputs`, and then `casting.parameters`.

    Its producer gives values of `dtype`, and needs `value_bytes` of UB for each, in each stage of the pipeline.
    """
    (rows, columns), data = target.shape, target.data
    if target.sf is None:
        require_sides(call, rows, columns)
        sf, storage = None, Storage(target.format, target.block, 1, False)
    else:
        sf, storage = scale_operands(call, target, target.sf)
    if not tiling.can_tile(target.block, columns):
        call.refuse(
            f"takes blocks that are at most {LARGEST_BLOCK_SIDE} rows high, and whose width is 1, a multiple of {SPAN} "
            f"up to {LARGEST_BLOCK_SIDE}, or a whole row of up to {LONGEST_WHOLE_ROW} columns, "
            f"got blocks of {target.block} in {columns} columns"
        )
    result = None if data is None else in_rows(data if sf is None else data.view(torch.uint8))
    rule, *limits = _rule(target.format, how)
    kernel = kernel_for(tiling.choose(dtype, value_bytes, storage, rule, how.rounding, target.writes, columns))
    sizes = rows // target.period, target.period, *limits, call.cores
    kernel(*inputs, result, sf, *sizes, *tensor_scale_of(target), *target.search_arguments)


def _rule(element: Format, how: Recipe) -> tuple[tiling.Rule, int, int, int]:
    """Return the kernel's rule for a recipe, and the three numbers of `scales.Limits`.

    No power of two needs a division. `log2(a / bound)` rounded up is a difference of exponents, plus one if the
    significand of `a` is the larger. A normal fp32 quotient rounds too finely to change that.
    """
    if how.scaling in ("given", "given_exponent"):
        return how.scaling, 0, 0, 0
    if how.scaling == "e4m3" or how.scaling == "searched":
        return how.scaling, _bits(how.bound), 0, 0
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
    """Return the bits of the fp32 number nearest to a `value` that is not negative."""
    return int.from_bytes(struct.pack("<f", value), "little")
