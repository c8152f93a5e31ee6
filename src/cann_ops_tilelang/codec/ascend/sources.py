"""A step of a chunk's values into registers, from a buffer in UB or through the decoder.

Where a chunk reaches past the matrix, the values are arbitrary and may be NaN.
"""

from dataclasses import dataclass
from typing import Any

import torch

from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.dialect import LANES, Pair
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend import decoders
from cann_ops_tilelang.codec.ascend.tiling import Cast
from cann_ops_tilelang.codec.ascend.windows import Buffer, Expr, Register

Step = Any
"""The one or two registers of a step, as `tiling.Form` describes them."""
Magnitudes = Any
"""The bits of a step without their signs: one register of uint16, or the even and the odd columns in uint32."""


@dataclass(frozen=True)
class Source:
    """Where the values of a chunk are: in `values_ub`, of the cast's `chunk` and `dtype`, or else behind a `reader`."""

    cast: Cast
    values_ub: Buffer
    reader: Any = None


@T.macro
def magnitude_masks(source: Source, count: Expr) -> Magnitudes:
    """Return what `load_magnitudes` keeps of a step: all but the signs, in its first `count` columns."""
    if source.cast.is_16_bit:
        inside = S.update_mask(count, 16)
        whole = S.vdup(0x7FFF, "uint16", inside)
        return (whole,)
    places = S.vshls(S.vci(0, "int32"), 1)
    even = S.vdup(0x7FFFFFFF, "uint32", S.vcmps(places, count, op="lt"))
    odd = S.vdup(0x7FFFFFFF, "uint32", S.vcmps(places, count - 1, op="lt"))
    return even, odd


@T.macro
def load_magnitudes(source: Source, row: Expr, column: Expr, masks: Magnitudes) -> Magnitudes:
    """Return the magnitudes of the step at `column`. As integers they keep their order, with NaN above all."""
    if source.cast.is_16_bit:
        whole = S.vand(T.reinterpret(_load_16_bit(source, row, column), "uint16x128"), masks[0])
        return (whole,)
    values = _load_alternate(source, row, column)
    even = S.vand(T.reinterpret(values[0], "uint32x64"), masks[0])
    odd = S.vand(T.reinterpret(values[1], "uint32x64"), masks[1])
    return even, odd


@T.macro
def load(source: Source, row: Expr, column: Expr, zero: Register) -> Step:
    """Return the step at `column` in the cast's form. `zero` is a register of bf16 zeros."""
    cast = source.cast
    if cast.form == "bf16":
        whole = _load_16_bit(source, row, column)
        return (whole,)
    if cast.form == "alternate":
        first, second = _load_alternate(source, row, column)
    elif cast.dtype == torch.bfloat16:
        first, second = widen(_load_16_bit(source, row, column), zero)
    elif cast.dtype == torch.float16:
        first = S.vcvt(S.vld(source.values_ub[row, column], "UNPK_B16"), "float32")
        second = S.vcvt(S.vld(source.values_ub[row, column + LANES], "UNPK_B16"), "float32")
    elif source.reader is None:
        first, second = S.vld(source.values_ub[row, column]), S.vld(source.values_ub[row, column + LANES])
    else:
        first, second = S.vintlv(*_load_alternate(source, row, column))
    return first, second


def widen(values: Register, zero: Register) -> Pair:
    """Return the two halves of a bf16 register in fp32. `zero` is a register of bf16 zeros."""
    return tuple(T.reinterpret(half, "float32x64") for half in S.vintlv(zero, values))


def _load_16_bit(source: Source, row: Expr, column: Expr) -> Register:
    if source.reader is None:
        return S.vld(source.values_ub[row, column])
    scales = decoders.load_bf16_scales(source.reader, row // source.reader.run, column)
    return S.vmul(decoders.load_e2m1(source.reader, row, column), scales)


@T.macro
def _load_alternate(source: Source, row: Expr, column: Expr) -> Pair:
    if source.reader is None:
        even, odd = A.load(source.values_ub[row, column])
    else:
        scales = decoders.load_scales(source.reader, row // source.reader.run, column)
        even, odd = decoders.load_values(source.reader, None, row, column, scales)
    return even, odd
