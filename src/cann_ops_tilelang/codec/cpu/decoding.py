"""Reading a quantized matrix as vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import elements, pairs, scales
from cann_ops_tilelang.codec.cpu.variants import TILE_BLOCKS, WHOLE_ROW, Encoding
from cann_ops_tilelang.codec.formats import E2M1

Consumer = Callable[[V.Expr, V.Expr, V.Expr, V.Expr], None]
"""A macro that takes a vector's row, its first column, its values and their count. The other lanes are unspecified.

The values are fp32, or bf16 bits in int16 lanes.
"""

_PIECE_COLUMNS = 8192  # where blocks are one column wide


@dataclass(frozen=True)
class Reader:
    """A quantized input, whose blocks start anew every `period` rows."""

    encoding: Encoding
    data: V.Buffer
    sf: V.Buffer
    block_rows: V.Expr
    period: V.Expr
    table: V.Buffer
    pair_tables: list[V.Buffer]
    tensor_scale: V.Buffer
    may_round: bool = False
    """Whether the consumer rounds to bf16, so that values may come so."""

    def at(self, row: V.Expr, column: V.Expr) -> V.Expr:
        """Return the byte that holds a code."""
        return self.data[row, V.div(column, self.encoding.format.per_byte)]


@dataclass(frozen=True)
class _Piece:
    """Some columns of one row of blocks. The functions take a distance from its first column."""

    left: V.Expr
    scale: Callable[[V.Expr, V.Expr], V.Expr]
    is_moderate: V.Expr
    """Whether all its scales suit `pairs.decode`."""
    offsets: Callable[[V.Expr], pairs.Pair]
    odd_offsets: Callable[[V.Expr], pairs.Pair] = lambda _: ()


def reader(
    encoding: Encoding,
    data: V.Buffer,
    sf: V.Buffer,
    block_rows: V.Expr,
    period: V.Expr,
    tensor_scale: V.Buffer = None,
    may_round: bool = False,
) -> Reader:
    """Prepare to read a matrix, once a task. `tensor_scale` is from `scales.tensor_scale_parameter`."""
    element = encoding.format
    if element.bits == 8:
        table = elements.alloc_byte_table(element)
    else:
        table = elements.alloc_table([V.float_bits(value) for value in elements.nibble_values(element)], "int32")
    return Reader(
        encoding, data, sf, block_rows, period, table, pairs.alloc_decoding_tables(element), tensor_scale, may_round
    )


@T.macro
def decode(
    source: Reader, top: V.Expr, bottom: V.Expr, left: V.Expr, right: V.Expr, consume: Consumer, may_pair: bool
) -> None:
    """Decode a rectangle. `left` is a multiple of a pair's length."""
    width = source.encoding.width
    longest = {1: _PIECE_COLUMNS, WHOLE_ROW: right}.get(width, TILE_BLOCKS * width)
    for first in T.serial(top, bottom):
        in_batch = V.keep(V.mod(first, source.period))
        in_block = V.keep(V.mod(in_batch, source.block_rows))
        if first == top or in_block == 0:
            end = V.keep(T.min(bottom, first + T.min(source.block_rows - in_block, source.period - in_batch)))
            per_batch = scales.padded(source.encoding, V.ceil_div(source.period, source.block_rows))
            i = V.keep(V.div(first, source.period) * per_batch + V.div(in_batch, source.block_rows))
            for distance, columns in V.pieces(right - left, longest):
                start = V.keep(left + distance)
                piece = (_columns_piece if width == 1 else _blocks_piece)(source, i, start, columns, may_pair)
                for row in T.serial(first, end):
                    operands = source, piece, consume, row
                    pairs.sweep(columns, piece.is_moderate, partial(_paired, *operands), partial(_single, *operands))


@T.macro
def _blocks_piece(source: Reader, i: V.Expr, left: V.Expr, columns: V.Expr, may_pair: bool) -> _Piece:
    encoding, lanes = source.encoding, V.lanes()
    run = T.alloc_local((TILE_BLOCKS + lanes,), "int32")  # a piece may start inside a block
    offsets = T.alloc_local((TILE_BLOCKS + lanes,), "int32")
    first, blocks = V.keep(scales.block_of(encoding, left)), V.keep(scales.block_count(encoding, left + columns))
    scales.read_run(source.sf, encoding, i, first, blocks - first, run)
    if source.tensor_scale is not None:
        for k in T.serial(blocks - first):
            run[k] = V.bits(V.from_bits(run[k]) * source.tensor_scale[0])
    # An e4m3 scale is seldom a power of two. But e2m1 has only two significands, so two products serve a block.
    is_moderate, rounds = False, source.may_round and encoding.has_e4m3_scales and encoding.format == E2M1
    odd_offsets = T.alloc_local((TILE_BLOCKS + lanes,), "int32") if rounds else offsets
    if may_pair and rounds:
        is_moderate = scales.are_moderate(run, blocks - first, any_significand=True)
        for vector in T.serial(V.keep(V.ceil_div(blocks - first, lanes))):
            scale = V.keep(V.load(run[vector * lanes], lanes))
            V.store(offsets[vector * lanes], pairs.rounded_offset(scale, 1.0), lanes)
            V.store(odd_offsets[vector * lanes], pairs.rounded_offset(scale, 1.5), lanes)
    elif may_pair:
        is_moderate = scales.are_moderate(run, blocks - first)
        for vector in T.serial(V.keep(V.ceil_div(blocks - first, lanes))):
            offset = pairs.decoding_offset(V.load(run[vector * lanes], lanes), encoding.format)
            V.store(offsets[vector * lanes], offset, lanes)
    return _Piece(
        left,
        lambda distance, _: scales.spread(run, -first, encoding.width, left + distance, blocks),
        is_moderate,
        lambda distance: scales.spread_pair(offsets, -first, encoding.width, left + distance, blocks),
        lambda distance: (
            scales.spread_pair(odd_offsets, -first, encoding.width, left + distance, blocks) if rounds else ()
        ),
    )


@T.macro
def _columns_piece(source: Reader, i: V.Expr, left: V.Expr, columns: V.Expr, may_pair: bool) -> _Piece:
    lanes = V.lanes()
    offsets, odd = T.alloc_local((_PIECE_COLUMNS // lanes,), V.HALVES), T.alloc_local((1,), V.INTS)
    is_moderate = False
    if may_pair:
        odd[0] = V.splat(0)
        for vector in T.serial(V.keep(V.div(columns, lanes))):
            scale = scales.read_adjacent(source.sf, source.encoding, i, left + vector * lanes, lanes)
            odd[0] = odd[0] | scales.oddness(scale)
            offsets[vector] = V.low_halves(pairs.decoding_offset(scale, source.encoding.format))
        is_moderate = V.keep(T.cast(V.has_bits(odd[0]), "int32")) == 0
    return _Piece(
        left,
        lambda distance, count: scales.read_adjacent(source.sf, source.encoding, i, left + distance, count),
        is_moderate,
        lambda distance: [offsets[V.div(distance, lanes) + half] for half in (0, 1)],
    )


@T.macro
def _paired(source: Reader, piece: _Piece, consume: Consumer, row: V.Expr, distance: V.Expr) -> V.Expr:
    column, lanes = piece.left + distance, V.lanes()
    operands = piece.offsets(distance), source.encoding.format, source.pair_tables, piece.odd_offsets(distance)
    values, is_doubtful = pairs.decode(lambda k: source.at(row, column + k), *operands)
    if not is_doubtful:
        consume(row, column, values[0], lanes)
        consume(row, column + lanes, values[1], lanes)
    return is_doubtful


@T.macro
def _single(source: Reader, piece: _Piece, consume: Consumer, row: V.Expr, distance: V.Expr, count: V.Expr) -> None:
    element, column = source.encoding.format, piece.left + distance
    if element.bits == 8:
        values = elements.decode_bytes(V.load_bits(source.at(row, column), count), element, source.table)
    else:
        values = V.from_bits(V.lookup(source.table[0], V.load_nibbles(source.at(row, column), count)))
    consume(row, column, values * V.from_bits(piece.scale(distance, count)), count)
