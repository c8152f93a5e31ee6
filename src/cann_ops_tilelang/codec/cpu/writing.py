"""The second pass over a tile, which writes its codes or its rounded values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import elements, matrix, pairs, scales, stochastic, tiles
from cann_ops_tilelang.codec.cpu.tiles import Operands, Tile
from cann_ops_tilelang.codec.cpu.variants import Cast
from cann_ops_tilelang.codec.formats import Format, Rounding


@dataclass(frozen=True)
class Factors:
    """Each gives a vector for the tile's `i`th row of blocks and an `offset` into its columns."""

    scale: Callable[[V.Expr, V.Expr], V.Expr]
    multiplier: Callable[[V.Expr, V.Expr], V.Expr]
    offset: Callable[[V.Expr, V.Expr], V.Expr]
    """In place of the multiplier, where the tile is encoded in 16-bit lanes."""
    offsets: Callable[[V.Expr, V.Expr], pairs.Pair]
    """The same for a pair."""
    digest: Callable[[V.Expr, V.Expr], V.Expr] | None = None
    """For stochastic rounding, unless each element is a block."""


@dataclass(frozen=True)
class _Line:
    """One row of a tile, which is in its `i`th row of blocks."""

    cast: Cast
    operands: Operands
    tile: Tile
    factors: Factors
    table: V.Buffer
    i: V.Expr
    row: V.Expr


@T.macro
def narrow(cast: Cast, operands: Operands, multipliers: V.Buffer, blocks: V.Expr) -> V.Expr:
    """If all of a tile's multipliers suit the steps on bf16 bits, replace them by what those take, and say so."""
    is_narrow = False
    if cast.may_stay_narrow(operands.values.dtype) or cast.may_round_narrow(operands.values.dtype):
        is_narrow = scales.are_moderate(multipliers, blocks)
        for vector in T.serial(T.if_then_else(is_narrow, V.ceil_div(blocks, V.lanes()), 0)):
            power, element = V.load(multipliers[vector * V.lanes()], V.lanes()), cast.target.format
            offset = elements.smallest_normal(power, element) if cast.writes == "values" else _offset(cast, power)
            V.store(multipliers[vector * V.lanes()], offset, V.lanes())
    return is_narrow


@T.macro
def write_elements(
    cast: Cast, operands: Operands, tile: Tile, down: V.Expr, factors: Factors, is_narrow: V.Expr
) -> None:
    """Read the tile again, and write its codes or its values."""
    table = pairs.alloc_encoding_table(cast.target.format)
    may_pair = pairs.can_encode(cast.target.format)
    for i in T.serial(down):
        for row in tiles.rows_of(tile, i):
            line = _Line(cast, operands, tile, factors, table, i, row)
            if cast.writes == "values" and is_narrow:
                for start, length in V.spans(tile.columns, 2 * V.lanes()):
                    _round_narrow(line, start, length)
            elif cast.writes == "values":
                for offset, count in V.vectors(tile.columns):
                    _round_trip(line, offset, count)
            elif is_narrow:
                pairs.sweep(tile.columns, may_pair, partial(_encode_pair, line, True), partial(_encode, line, True))
            else:
                # Where it is the rare case, it is not worth the time to compile.
                is_usual = may_pair and not cast.may_stay_narrow(operands.values.dtype)
                pairs.sweep(tile.columns, is_usual, partial(_encode_pair, line, False), partial(_encode, line, False))


@T.macro
def _round_trip(line: _Line, offset: V.Expr, count: V.Expr) -> None:
    operands, row, column = line.operands, line.row, line.tile.left + offset
    tiles.prefetch(operands, line.tile, row, column)
    product = V.load(operands.values.at(row, column), count) * V.from_bits(line.factors.multiplier(line.i, offset))
    value = elements.round_to_format(product, line.cast.target.format) * V.from_bits(line.factors.scale(line.i, offset))
    V.store_mostly_exact(operands.values.at(row, column), value, count)


@T.macro
def _round_narrow(line: _Line, start: V.Expr, length: V.Expr) -> None:
    tiles.prefetch(line.operands, line.tile, line.row, line.tile.left + start, 2 * V.lanes())
    for offset, count in V.vectors(length):
        at = line.row, line.tile.left + start + offset
        x, smallest = (
            V.keep(V.load_bits(line.operands.values.at(*at), count)),
            line.factors.offset(line.i, start + offset),
        )
        V.store(line.operands.values.at(*at), elements.round_bfloats(x, smallest, line.cast.target.format), count)


def _bfloats(line: _Line, is_narrow: bool, offset: V.Expr, count: V.Expr) -> V.Expr:
    """Return the bf16 bits to encode: the values, or unless `is_narrow` their products with the multipliers."""
    cast, operands, column = line.cast, line.operands, line.tile.left + offset
    if is_narrow:
        return V.keep(V.load_bits(operands.values.at(line.row, column), count))
    x, multiplier = matrix.load(operands.values.at(line.row, column), count), line.factors.multiplier(line.i, offset)
    uniform = None
    if cast.rounding == "stochastic":
        keys = stochastic.keys(line.row * operands.columns + column)
        digest = line.factors.digest(line.i, offset) if line.factors.digest else stochastic.terms(x, keys)
        uniform = stochastic.uniform(digest, keys)
    return V.keep(elements.cut_product(x, V.from_bits(multiplier), cast.target.format, cast.rounding, uniform))


def _how(cast: Cast, is_narrow: bool) -> tuple[Format, Rounding, bool]:
    return cast.target.format, "round" if cast.rounding == "round" else "rint", cast.has_given_scales or not is_narrow


def _offset(cast: Cast, multiplier: V.Expr) -> V.Expr:
    return elements.bfloat_offset(multiplier, cast.target.format) + pairs.addend(cast.target.format, cast.rounding)


def _unit(cast: Cast) -> V.Expr:
    return V.halves(_offset(cast, V.float_bits(1.0)))


@T.macro
def _encode(line: _Line, is_narrow: bool, offset: V.Expr, count: V.Expr) -> None:
    cast, operands, column = line.cast, line.operands, line.tile.left + offset
    tiles.prefetch(operands, line.tile, line.row, column)
    raised = line.factors.offset(line.i, offset) if is_narrow else _unit(cast)
    power = raised - V.halves(pairs.addend(cast.target.format, cast.rounding))
    codes = elements.encode_bfloats(_bfloats(line, is_narrow, offset, count), power, *_how(cast, is_narrow))
    matrix.store_codes(operands.data, cast.target.format, line.row, column, codes, count, operands.bypasses_cache)


@T.macro
def _encode_pair(line: _Line, is_narrow: bool, offset: V.Expr) -> V.Expr:
    cast, operands, column, lanes = line.cast, line.operands, line.tile.left + offset, V.lanes()
    tiles.prefetch(operands, line.tile, line.row, column, 2 * lanes)
    x = _bfloats(line, is_narrow, offset, lanes), _bfloats(line, is_narrow, offset + lanes, lanes)
    powers = line.factors.offsets(line.i, offset) if is_narrow else [_unit(cast)] * 2
    may_tie = not is_narrow or operands.values.mantissa > cast.target.format.mantissa or cast.target.format.bits < 8
    codes, is_doubtful = pairs.encode(x, powers, *_how(cast, is_narrow), line.table, may_tie)
    if not is_doubtful:
        matrix.store_codes(
            operands.data, cast.target.format, line.row, column, codes, 2 * lanes, operands.bypasses_cache
        )
    return is_doubtful
