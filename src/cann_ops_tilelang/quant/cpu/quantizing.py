"""The quantizing kernels, behind the block, token, channel and MX casts.

A task is one tile of whole blocks. It finds their maxima, derives the scales, and reads the tile again, now from the
cache, to encode it. Meanwhile it prefetches the next tile. A quantized tile is first decoded into a buffer.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import tilelang.cpu.language as T
import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.quant.cpu import decoding, elements, matrix, pairs, scales
from cann_ops_tilelang.quant.cpu.variants import TILE_BLOCKS, TILE_COLUMNS, TILE_ELEMENTS, WHOLE_ROW, Cast, Encoding
from cann_ops_tilelang.quant.formats import Format, Rounding


@dataclass(frozen=True)
class _Tile:
    """One task's part of the matrix."""

    top: V.Expr
    rows: V.Expr
    left: V.Expr
    columns: V.Expr
    block_rows: V.Expr
    """The height of a block."""
    first_block_row: V.Expr
    """The tile's first row of blocks, as the scale tensor counts them."""
    is_lowest: V.Expr
    is_rightmost: V.Expr
    next_down: V.Expr
    """From an element to its counterpart in the next tile, in rows."""
    next_right: V.Expr


@dataclass(frozen=True)
class _Operands:
    dtype: torch.dtype
    value: Callable[[V.Expr, V.Expr], V.Expr]
    """Gives the element of that dtype that holds the value of a row and a column of the tile's."""
    stored: Callable[[V.Expr, V.Expr], V.Expr]
    """Gives the same in the input, for any row and column."""
    data: V.Buffer
    sf: V.Buffer
    columns: V.Expr
    bound: V.Expr
    stream: V.Expr


@dataclass(frozen=True)
class _Factors:
    """Each gives a vector for the tile's `i`th row of blocks and an `offset` into its columns."""

    scale: Callable[[V.Expr, V.Expr], V.Expr]
    multiplier: Callable[[V.Expr, V.Expr], V.Expr]
    offset: Callable[[V.Expr, V.Expr], V.Expr]
    """In place of the multiplier, where the tile is encoded in 16-bit lanes."""
    offsets: Callable[[V.Expr, V.Expr], pairs.Pair]
    """The same for a pair."""


@dataclass(frozen=True)
class _Line:
    """One row of a tile, which is in its `i`th row of blocks."""

    cast: Cast
    operands: _Operands
    tile: _Tile
    factors: _Factors
    table: V.Buffer | None
    i: V.Expr
    row: V.Expr


def quantize(cast: Cast) -> V.PrimFunc:
    encoding = cast.source if isinstance(cast.source, Encoding) else None

    @T.prim_func
    def quantize(
        task: T.int64,
        x: matrix.declare("x", cast.source),
        x_sf: scales.declare("x_sf", encoding),
        data: matrix.declare("data", cast.target),
        sf: scales.declare("sf", cast.target),
        x_block_rows: T.int64,
        period: T.int64,
        columns: T.int64,
        block_rows: T.int64,
        tile_rows: T.int64,
        tile_columns: T.int64,
        bound: T.float32,
        stream: T.int64,
    ) -> None:
        with T.Kernel(1):
            tile = _locate(cast, task, period, columns, block_rows, tile_rows, tile_columns)
            if encoding is None:
                at = _elements_of(x)
                _quantize(cast, _Operands(cast.source, at, at, data, sf, columns, bound, stream), tile)
            else:
                source = decoding.reader(encoding, x, x_sf, x_block_rows, x.shape[0])
                operands = _Operands(torch.float32, source.at, source.at, data, sf, columns, bound, stream)
                _requantize(cast, source, operands, tile)

    return quantize


def _quantize(cast: Cast, operands: _Operands, tile: _Tile) -> None:
    (_quantize_columns if cast.target.width == 1 else _quantize_blocks)(cast, operands, tile)


@T.macro
def _requantize(cast: Cast, source: decoding.Reader, operands: _Operands, tile: _Tile) -> None:
    """Under scales that are powers of two the values fit bf16, whose encoder is the faster. Otherwise start again."""
    is_done = False
    if cast.may_stay_narrow(torch.bfloat16):
        narrow = replace(operands, dtype=torch.bfloat16, value=_alloc_tile(tile, torch.bfloat16))
        is_done = _decode_tile(source, narrow, tile)
        if is_done:
            _quantize(cast, narrow, tile)
    if not is_done:
        wide = replace(operands, value=_alloc_tile(tile, torch.float32))
        _decode_tile(source, wide, tile)
        _quantize(cast, wide, tile)


def _alloc_tile(tile: _Tile, dtype: torch.dtype) -> Callable[[V.Expr, V.Expr], V.Expr]:
    buffer = T.alloc_local((TILE_ELEMENTS,), V.storage(dtype))
    return lambda row, column: buffer[(row - tile.top) * tile.columns + column - tile.left]


@T.macro
def _decode_tile(source: decoding.Reader, operands: _Operands, tile: _Tile) -> V.Expr:
    """Fill `operands.value`, and tell whether that was exact."""
    lost = T.alloc_local((1,), V.INTS)
    lost[0] = V.splat(0)
    corners = tile.top, tile.top + tile.rows, tile.left, tile.left + tile.columns
    decoding.decode(source, *corners, partial(_hold, operands, lost), operands.dtype == torch.bfloat16)
    return V.keep(T.cast(V.has_bits(lost[0], 0xFFFF), "int32")) == 0


@T.macro
def _hold(operands: _Operands, lost: V.Buffer, row: V.Expr, column: V.Expr, values: V.Expr, count: V.Expr) -> None:
    if operands.dtype == torch.float32 or values.dtype == V.HALVES:
        V.store(operands.value(row, column), values, count)
    else:
        lost[0] = lost[0] | V.bits(values)
        V.store(operands.value(row, column), V.high_halves(V.bits(values)), count)


@T.macro
def _locate(
    cast: Cast,
    task: V.Expr,
    period: V.Expr,
    columns: V.Expr,
    block_rows: V.Expr,
    tile_rows: V.Expr,
    tile_columns: V.Expr,
) -> _Tile:
    """Number the tiles from left to right, then downwards, then by batch."""
    across = V.keep(V.ceil_div(columns, tile_columns))
    down = V.keep(V.ceil_div(period, tile_rows))
    band = V.keep(V.div(task, across))
    batch = V.keep(V.div(band, down))
    top = V.keep((band - batch * down) * tile_rows)
    left = V.keep((task - band * across) * tile_columns)
    rows = V.keep(T.min(tile_rows, period - top))
    is_rightmost = left + tile_columns >= columns
    return _Tile(
        top=V.keep(batch * period + top),
        rows=rows,
        left=left,
        columns=V.keep(T.min(tile_columns, columns - left)),
        block_rows=block_rows,
        first_block_row=V.keep(
            batch * scales.padded(cast.target, V.ceil_div(period, block_rows)) + V.div(top, block_rows)
        ),
        is_lowest=top + tile_rows >= period,
        is_rightmost=is_rightmost,
        next_down=V.keep(T.if_then_else(is_rightmost, rows, 0)),
        next_right=V.keep(T.if_then_else(is_rightmost, -left, tile_columns)),
    )


@T.macro
def _quantize_blocks(cast: Cast, operands: _Operands, tile: _Tile) -> None:
    """Blocks that are wider than one column. They are numbered row by row within the tile."""
    target = cast.target
    across = V.keep(scales.block_count(target, tile.columns))
    down = V.keep(V.ceil_div(tile.rows, tile.block_rows))
    first = V.keep(scales.block_of(target, tile.left))
    block_scales = T.alloc_local((TILE_BLOCKS,), "int32")
    multipliers = T.alloc_local((TILE_BLOCKS,), "int32")

    if cast.has_given_scales:
        for i in T.serial(down):
            scales.read_run(operands.sf, target, tile.first_block_row + i, first, across, block_scales, i * across)
        for block, count in V.vectors(down * across):
            V.store(multipliers[block], scales.multipliers_of(V.load(block_scales[block], count), cast.scaling), count)
    else:
        slots = V.alloc_slots(TILE_BLOCKS, matrix.magnitude_type(operands.dtype))
        vector_count = V.keep(V.ceil_div(down * across, V.lanes()))
        for block in T.serial(down * across, vector_count * V.lanes()):
            V.clear_slot(slots, block)
        for i in T.serial(down):
            for row in _rows_of(tile, i):
                _gather_maxima(cast, operands, tile, row, slots, i * across, row == tile.top + i * tile.block_rows)
        for vector in T.serial(vector_count):
            block = vector * V.lanes()
            scale, multiplier = scales.from_maxima(
                matrix.fp32_bits(V.slot_maxima(slots, block)), target.format, cast.scaling, operands.bound
            )
            V.store(block_scales[block], scale, V.lanes())
            V.store(multipliers[block], multiplier, V.lanes())
        if cast.writes != "values":
            for i in T.serial(down):
                scales.write_run(
                    operands.sf,
                    target,
                    tile.first_block_row + i,
                    first,
                    across,
                    block_scales,
                    i * across,
                    tile.is_rightmost,
                )

    if cast.writes != "scales":
        factors = _Factors(
            lambda i, offset: scales.spread(block_scales, i * across, target.width, offset, across),
            lambda i, offset: scales.spread(multipliers, i * across, target.width, offset, across),
            lambda i, offset: scales.spread_halves(multipliers, i * across, target.width, offset, across),
            lambda i, offset: scales.spread_pair(multipliers, i * across, target.width, offset, across),
        )
        _write_elements(cast, operands, tile, down, factors, _narrow(cast, operands, multipliers, down * across))


@T.macro
def _gather_maxima(
    cast: Cast, operands: _Operands, tile: _Tile, row: V.Expr, slots: V.Buffer, first: V.Expr, is_top: V.Expr
) -> None:
    """Raise the slot of each block that crosses one row of the tile."""
    width = cast.target.width
    is_short = 0 < width <= 128  # then one burst of prefetches serves a block, with no line fetched twice
    peak = T.alloc_local((1,), matrix.magnitude_type(operands.dtype))
    for start, length in [(0, tile.columns)] if width == WHOLE_ROW else V.spans(tile.columns, width):
        peak[0] = matrix.zero_magnitudes(operands.dtype)
        if cast.writes == "scales" and is_short:
            _prefetch(operands, tile, row, tile.left + start, width)
        for offset, count in V.vectors(length):
            column = tile.left + start + offset
            if cast.writes == "scales" and not is_short:
                _prefetch(operands, tile, row, column)
            peak[0] = V.maximum(peak[0], matrix.load_magnitudes(operands.value(row, column), count))
        V.raise_slot(slots, first + scales.block_of(cast.target, start), peak[0], is_top)


@T.macro
def _quantize_columns(cast: Cast, operands: _Operands, tile: _Tile) -> None:
    """One row of blocks that are one column wide. Each lane is a block, so no maximum crosses lanes."""
    target, lanes = cast.target, V.lanes()
    vector_count = V.keep(V.ceil_div(tile.columns, lanes))
    block_scales = T.alloc_local((TILE_COLUMNS,), "int32")
    multipliers = T.alloc_local((TILE_COLUMNS,), "int32")
    if cast.has_given_scales:
        for offset, count in V.vectors(tile.columns):
            scale = scales.read_adjacent(operands.sf, target, tile.first_block_row, tile.left + offset, count)
            V.store(multipliers[offset], scales.multipliers_of(scale, cast.scaling), lanes)
    else:
        peaks = T.alloc_local((TILE_COLUMNS // lanes,), matrix.magnitude_type(operands.dtype))
        for vector in T.serial(vector_count):
            peaks[vector] = matrix.zero_magnitudes(operands.dtype)
        for row in _rows_of(tile, 0):
            for offset, count in V.vectors(tile.columns):
                if cast.writes == "scales":
                    _prefetch(operands, tile, row, tile.left + offset)
                magnitude = matrix.load_magnitudes(operands.value(row, tile.left + offset), count)
                peaks[V.div(offset, lanes)] = V.maximum(peaks[V.div(offset, lanes)], magnitude)
        for vector in T.serial(vector_count):
            scale, multiplier = scales.from_maxima(
                matrix.fp32_bits(peaks[vector]), target.format, cast.scaling, operands.bound
            )
            V.store(block_scales[vector * lanes], scale, lanes)
            V.store(multipliers[vector * lanes], multiplier, lanes)
        if cast.writes != "values":
            scales.write_run(
                operands.sf, target, tile.first_block_row, tile.left, tile.columns, block_scales, 0, tile.is_lowest
            )

    if cast.writes != "scales":
        is_narrow = _narrow(cast, operands, multipliers, tile.columns)
        # In the order of a vector's lanes, so that no row has to shuffle them again.
        wide = T.alloc_local((TILE_COLUMNS // lanes,), V.INTS)
        offsets = T.alloc_local((TILE_COLUMNS // lanes,), V.HALVES)
        for vector in T.serial(vector_count):
            wide[vector] = V.load(multipliers[vector * lanes], lanes)
            offsets[vector] = V.low_halves(wide[vector])
        factors = _Factors(
            lambda _, offset: V.load(block_scales[offset], lanes),
            lambda _, offset: wide[V.div(offset, lanes)],
            lambda _, offset: offsets[V.div(offset, lanes)],
            lambda _, offset: [offsets[V.div(offset, lanes) + half] for half in (0, 1)],
        )
        _write_elements(cast, operands, tile, 1, factors, is_narrow)


@T.macro
def _narrow(cast: Cast, operands: _Operands, multipliers: V.Buffer, blocks: V.Expr) -> V.Expr:
    """If all of a tile's multipliers suit `encode_bfloats`, replace them by its offsets, and say so."""
    is_narrow = False
    if cast.may_stay_narrow(operands.dtype):
        is_narrow = scales.are_moderate(multipliers, blocks)
        for vector in T.serial(T.if_then_else(is_narrow, V.ceil_div(blocks, V.lanes()), 0)):
            offset = _offset(cast, V.load(multipliers[vector * V.lanes()], V.lanes()))
            V.store(multipliers[vector * V.lanes()], offset, V.lanes())
    return is_narrow


@T.macro
def _write_elements(
    cast: Cast, operands: _Operands, tile: _Tile, down: V.Expr, factors: _Factors, is_narrow: V.Expr
) -> None:
    """Read the tile again, and write its codes or its values."""
    table = pairs.alloc_encoding_table(cast.target.format)
    may_pair = pairs.can_encode(cast.target.format)
    for i in T.serial(down):
        for row in _rows_of(tile, i):
            line = _Line(cast, operands, tile, factors, table, i, row)
            if cast.writes == "values":
                for offset, count in V.vectors(tile.columns):
                    _round_trip(line, offset, count)
            elif is_narrow:
                pairs.sweep(tile.columns, may_pair, partial(_encode_pair, line, True), partial(_encode, line, True))
            else:
                # Where it is the rare case, it is not worth the time to compile.
                is_usual = may_pair and not cast.may_stay_narrow(operands.dtype)
                pairs.sweep(tile.columns, is_usual, partial(_encode_pair, line, False), partial(_encode, line, False))


@T.macro
def _round_trip(line: _Line, offset: V.Expr, count: V.Expr) -> None:
    operands, row, column = line.operands, line.row, line.tile.left + offset
    _prefetch(operands, line.tile, row, column)
    product = V.load(operands.value(row, column), count) * V.from_bits(line.factors.multiplier(line.i, offset))
    value = elements.round_to_format(product, line.cast.target.format) * V.from_bits(line.factors.scale(line.i, offset))
    V.store_mostly_exact(operands.value(row, column), value, count)


def _bfloats(line: _Line, is_narrow: bool, offset: V.Expr, count: V.Expr) -> V.Expr:
    """Return the bf16 bits to encode: the values, or unless `is_narrow` their products with the multipliers."""
    cast, operands, column = line.cast, line.operands, line.tile.left + offset
    if is_narrow:
        return V.keep(V.load_bits(operands.value(line.row, column), count))
    x, multiplier = V.load(operands.value(line.row, column), count), line.factors.multiplier(line.i, offset)
    position = line.row * operands.columns + column
    return V.keep(elements.cut_product(x, V.from_bits(multiplier), cast.target.format, cast.rounding, position))


def _how(cast: Cast, is_narrow: bool) -> tuple[Format, Rounding, bool]:
    return cast.target.format, "round" if cast.rounding == "round" else "rint", cast.has_given_scales or not is_narrow


def _offset(cast: Cast, multiplier: V.Expr) -> V.Expr:
    return elements.bfloat_offset(multiplier, cast.target.format) + pairs.addend(cast.target.format, cast.rounding)


def _unit(cast: Cast) -> V.Expr:
    return V.halves(_offset(cast, V.float_bits(1.0)))


@T.macro
def _encode(line: _Line, is_narrow: bool, offset: V.Expr, count: V.Expr) -> None:
    cast, operands, column = line.cast, line.operands, line.tile.left + offset
    _prefetch(operands, line.tile, line.row, column)
    raised = line.factors.offset(line.i, offset) if is_narrow else _unit(cast)
    power = raised - V.halves(pairs.addend(cast.target.format, cast.rounding))
    codes = elements.encode_bfloats(_bfloats(line, is_narrow, offset, count), power, *_how(cast, is_narrow))
    matrix.store_codes(operands.data, cast.target.format, line.row, column, codes, count, operands.stream)


@T.macro
def _encode_pair(line: _Line, is_narrow: bool, offset: V.Expr) -> V.Expr:
    cast, operands, column, lanes = line.cast, line.operands, line.tile.left + offset, V.lanes()
    _prefetch(operands, line.tile, line.row, column, 2 * lanes)
    x = _bfloats(line, is_narrow, offset, lanes), _bfloats(line, is_narrow, offset + lanes, lanes)
    powers = line.factors.offsets(line.i, offset) if is_narrow else [_unit(cast)] * 2
    codes, is_doubtful = pairs.encode(x, powers, *_how(cast, is_narrow), line.table)
    if not is_doubtful:
        matrix.store_codes(operands.data, cast.target.format, line.row, column, codes, 2 * lanes, operands.stream)
    return is_doubtful


def _rows_of(tile: _Tile, i: V.Expr) -> V.Expr:
    """Loop over the matrix rows of the tile's `i`th row of blocks."""
    return T.serial(tile.top + i * tile.block_rows, tile.top + T.min((i + 1) * tile.block_rows, tile.rows))


def _prefetch(operands: _Operands, tile: _Tile, row: V.Expr, column: V.Expr, count: int = 0) -> V.Expr:
    """Start to fetch a vector's counterpart in the next tile."""
    return V.prefetch(operands.stored(row + tile.next_down, column + tile.next_right), count)


def _elements_of(x: V.Buffer) -> Callable[[V.Expr, V.Expr], V.Expr]:
    return lambda row, column: x[row, column]
