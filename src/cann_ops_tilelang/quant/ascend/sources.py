"""The input of a cast, plain or a quantized pair: a chunk of it into UB, and a step of that into registers.

Where a chunk reaches past the matrix, the values are arbitrary and may be NaN.
"""

from dataclasses import dataclass
from typing import Any

import torch

from cann_ops_tilelang.backends.ascend import vector
from cann_ops_tilelang.backends.ascend.dialect import LANES, Pair
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.quant.ascend import decoders
from cann_ops_tilelang.quant.ascend.decoders import Tile
from cann_ops_tilelang.quant.ascend.storage import Storage
from cann_ops_tilelang.quant.ascend.tiling import STAGES, Cast
from cann_ops_tilelang.quant.ascend.windows import Buffer, Expr, Register, declare_rows

Step = Any
"""The one or two registers of a step, as `tiling.Form` describes them."""
Magnitudes = Any
"""The bits of a step without their signs: one register of uint16, or the even and the odd columns in uint32."""


@dataclass(frozen=True)
class Source:
    """The buffers of one chunk. A plain matrix has `values_ub`, and a pair has `reader`."""

    cast: Cast
    values_ub: Buffer
    reader: Any

    def versions(self) -> dict[Buffer, int]:
        """Return the entries for `T.annotate_buffer_versions`."""
        return {self.values_ub: STAGES} if self.reader is None else self.reader.versions(STAGES)


def declare(cast: Cast) -> tuple[Buffer, Buffer]:
    """Return the annotations of the parameters `x` and `x_sf`. A plain matrix leaves the second unused."""
    if isinstance(cast.source, Storage):
        return decoders.declare(cast.source, "x", "x_sf")
    return declare_rows("x", vector.element(cast.source)), T.Tensor((1, 1), "float32")


def width(cast: Cast, x: Buffer) -> Expr:
    """Return the columns of the values."""
    return x.shape[1] * (cast.source.format.per_byte if isinstance(cast.source, Storage) else 1)


@T.macro
def allocate(cast: Cast) -> Source:
    """Allocate the buffers for a chunk."""
    if isinstance(cast.source, Storage):
        source = Source(cast, None, decoders.allocate(cast.source, cast.chunk, vector.element(cast.dtype)))
    else:
        values_ub = T.alloc_shared(cast.chunk, vector.element(cast.source))
        source = Source(cast, values_ub, None)
    return source


@T.macro
def fetch(source: Source, x: Buffer, x_sf: Buffer, chunk: Tile) -> None:
    """Copy a chunk into UB."""
    if source.reader is None:
        row, left, height, columns = chunk.rows_before + chunk.top, chunk.left, chunk.height, chunk.width
        T.copy(x[row : row + height, left : left + columns], source.values_ub[:height, :columns])
    else:
        decoders.fetch(source.reader, x, x_sf, chunk)


@T.macro
def prepare(source: Source, chunk: Tile) -> None:
    """Make a fetched chunk ready for the loads below."""
    if source.reader is not None:
        decoders.spread_scales(source.reader, chunk)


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
        even, odd = vector.load(source.values_ub[row, column])
    else:
        scales = decoders.load_scales(source.reader, row // source.reader.run, column)
        even, odd = decoders.load_values(source.reader, None, row, column, scales)
    return even, odd
