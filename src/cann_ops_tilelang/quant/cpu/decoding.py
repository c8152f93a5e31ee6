"""Reading a quantized matrix as vectors of fp32."""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.cpu.language as T

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.quant.cpu import elements, scales
from cann_ops_tilelang.quant.cpu.variants import TILE_BLOCKS, WHOLE_ROW, Encoding

Consumer = Callable[[V.Expr, V.Expr, V.Expr, V.Expr], None]
"""A macro that takes a vector's row, its first column, its values and their count. The other lanes are unspecified."""


class Reader(NamedTuple):
    """A quantized input."""

    encoding: Encoding
    data: V.Buffer
    sf: V.Buffer
    table: V.Buffer

    def at(self, row: V.Expr, column: V.Expr) -> V.Expr:
        """Return the byte that holds a code."""
        return self.data[row, V.div(column, self.encoding.format.per_byte)]


def reader(encoding: Encoding, data: V.Buffer, sf: V.Buffer) -> Reader:
    """Prepare to read a matrix, once a task."""
    if encoding.format.bits == 8:
        entries = [V.float_bits(value) >> 16 for value in elements.lowest_values(encoding.format)]
    else:
        entries = [V.float_bits(value) for value in elements.nibble_values(encoding.format)]
    return Reader(encoding, data, sf, elements.alloc_table(entries))


@T.macro
def decode_row(source: Reader, row: V.Expr, i: V.Expr, left: V.Expr, right: V.Expr, consume: Consumer) -> None:
    """Decode a row, which is in row `i` of the blocks. `left` is a multiple of the vector's length."""
    encoding, width = source.encoding, source.encoding.width
    if width == 1:
        for offset, count in V.vectors(V.keep(right - left)):
            scale = scales.read_adjacent(source.sf, encoding, i, left + offset, count)
            consume(row, left + offset, _values(source, row, left + offset, count, scale), count)
    else:
        run = T.alloc_local((TILE_BLOCKS + 1,), "int32")  # a piece may start inside a block
        longest = right if width == WHOLE_ROW else TILE_BLOCKS * width
        for piece in T.serial(V.keep(V.ceil_div(right - left, longest))):
            start = V.keep(left + piece * longest)
            stop = V.keep(T.min(start + longest, right))
            first, blocks = V.keep(scales.block_of(encoding, start)), V.keep(scales.block_count(encoding, stop))
            scales.read_run(source.sf, encoding, i, first, blocks - first, run)
            for offset, count in V.vectors(V.keep(stop - start)):
                scale = scales.spread(run, -first, width, start + offset, blocks)
                consume(row, start + offset, _values(source, row, start + offset, count, scale), count)


def _values(source: Reader, row: V.Expr, column: V.Expr, count: V.Expr, scale: V.Expr) -> V.Expr:
    element, first = source.encoding.format, source.at(row, column)
    if element.bits == 8:
        return elements.decode_bytes(V.load_bits(first, count), element, source.table) * V.from_bits(scale)
    return V.from_bits(V.lookup(source.table[0], V.load_nibbles(first, count))) * V.from_bits(scale)
