"""Reading a matrix, plain or quantized, as vectors of fp32, and writing codes."""

from typing import NamedTuple

import tilelang.cpu.language as T
import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.quant.cpu import elements, scales
from cann_ops_tilelang.quant.cpu.variants import Encoding
from cann_ops_tilelang.quant.formats import Format


class Reader(NamedTuple):
    """A kernel's input. A plain one has only `data`."""

    data: V.Buffer
    encoding: Encoding | None
    sf: V.Buffer = None
    columns: V.Expr = None
    table: V.Buffer = None

    @property
    def per_byte(self) -> int:
        """How many values share an element of `data`."""
        return self.encoding.format.per_byte if self.encoding else 1


def declare(name: str, kind: torch.dtype | Encoding) -> V.Buffer:
    """Declare values or codes, whose rows may be spaced apart."""
    rows, width, pitch = V.sizes(f"{name}_rows", f"{name}_width", f"{name}_pitch")
    return T.StridedTensor((rows, width), (pitch, 1), "uint8" if isinstance(kind, Encoding) else V.storage(kind))


def encoding_of(kind: torch.dtype | Encoding) -> Encoding | None:
    """Return the encoding of a matrix, or `None` if it is plain."""
    return kind if isinstance(kind, Encoding) else None


def reader(kind: torch.dtype | Encoding, data: V.Buffer, sf: V.Buffer, columns: V.Expr) -> Reader:
    """Prepare to read a matrix, once a task."""
    if not isinstance(kind, Encoding):
        return Reader(data, None)
    if kind.format.bits == 8:
        entries = [V.float_bits(value) >> 16 for value in elements.lowest_values(kind.format)]
    else:
        entries = [V.float_bits(value) for value in elements.nibble_values(kind.format)]
    return Reader(data, kind, sf, columns, elements.alloc_table(entries))


@T.macro
def load(source: Reader, row: V.Expr, block_row: V.Expr, column: V.Expr, count: V.Expr, aligned: bool = True) -> V.Expr:
    """Return `count` values. If the matrix is quantized, `block_row` is the row's, and the other lanes unspecified."""
    encoding = source.encoding
    if encoding is None:
        values = V.load(source.data[row, column], count)
    else:
        if encoding.format.bits == 8:
            unscaled = elements.decode_bytes(
                V.load_bits(source.data[row, column], count), encoding.format, source.table
            )
        else:
            unscaled = V.from_bits(V.lookup(source.table[0], V.load_nibbles(source.data[row, V.div(column, 2)], count)))
        values = unscaled * V.from_bits(_scales(source, encoding, block_row, column, count, aligned))
    return values


def magnitude_type(source: Reader) -> str:
    """Return the vector type of `load_magnitudes`. Those of bf16 values need only their own 16 bits."""
    return V.HALVES if source.data.dtype == V.storage(torch.bfloat16) else V.INTS


def zero_magnitudes(source: Reader) -> V.Expr:
    """Return zeros of that type."""
    return V.halves(0) if magnitude_type(source) == V.HALVES else V.splat(0)


def load_magnitudes(
    source: Reader, row: V.Expr, block_row: V.Expr, column: V.Expr, count: V.Expr, aligned: bool = True
) -> V.Expr:
    """Like `load`, but return integers that order like the values' magnitudes, with NaN above infinity."""
    if magnitude_type(source) == V.HALVES:
        return V.load_bits(source.data[row, column], count) & V.halves(0x7FFF)
    return V.magnitude_bits(load(source, row, block_row, column, count, aligned))


def fp32_bits(magnitudes: V.Expr) -> V.Expr:
    """Return the fp32 bits of what `load_magnitudes` gave."""
    return V.as_high_halves(magnitudes) if magnitudes.dtype == V.HALVES else magnitudes


def _scales(source: Reader, encoding: Encoding, i: V.Expr, column: V.Expr, count: V.Expr, aligned: bool) -> V.Expr:
    if encoding.width == 1:
        return scales.read_columns(source.sf, encoding, i, column, count)
    blocks = scales.block_count(encoding, source.columns)
    return scales.spread(lambda j: scales.read(source.sf, encoding, i, j), encoding.width, column, blocks, aligned)


def prefetch(source: Reader, row: V.Expr, column: V.Expr) -> V.Expr:
    """Start to fetch one vector's values."""
    return V.prefetch(source.data[row, V.div(column, source.per_byte)])


def store_codes(
    data: V.Buffer, element: Format, row: V.Expr, column: V.Expr, codes: V.Expr, count: V.Expr, stream: V.Expr
) -> V.Expr:
    """Store `count` codes."""
    if element.bits == 8:
        return V.store(data[row, column], codes, count, stream)
    return V.store_nibbles(data[row, V.div(column, 2)], codes, count, stream)
