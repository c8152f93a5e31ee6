"""The quantizing kernels, behind the block, token, channel and MX casts.

A task is one tile of whole blocks. It finds their maxima, derives the scales, and reads the tile again, now from the
cache, to encode it. Meanwhile it prefetches the next tile.
"""

from dataclasses import dataclass

import tilelang.cpu.language as T

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.quant.cpu import elements, matrix, scales
from cann_ops_tilelang.quant.cpu.variants import TILE_BLOCKS, TILE_COLUMNS, WHOLE_ROW, Cast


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
    source: matrix.Reader
    source_block_rows: V.Expr
    data: V.Buffer
    sf: V.Buffer
    columns: V.Expr
    bound: V.Expr
    stream: V.Expr


def quantize(cast: Cast) -> V.PrimFunc:
    body = _quantize_columns if cast.target.width == 1 else _quantize_blocks

    @T.prim_func
    def quantize(
        task: T.int64,
        x: matrix.declare("x", cast.source),
        x_sf: scales.declare("x_sf", matrix.encoding_of(cast.source)),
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
            source = matrix.reader(cast.source, x, x_sf, columns)
            body(cast, _Operands(source, x_block_rows, data, sf, columns, bound, stream), tile)

    return quantize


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
    first = 0 if target.width == WHOLE_ROW else V.keep(V.div(tile.left, target.width))
    block_scales = T.alloc_local((TILE_BLOCKS,), "int32")
    multipliers = T.alloc_local((TILE_BLOCKS,), "int32")

    if cast.has_given_scales:
        for i, j in T.grid(down, across):
            block_scales[i * across + j] = scales.read(operands.sf, target, tile.first_block_row + i, first + j)
        for block, count in V.vectors(down * across):
            V.store(multipliers[block], scales.multipliers_of(V.load(block_scales[block], count), cast.scaling), count)
    else:
        slots = V.alloc_slots(TILE_BLOCKS, matrix.magnitude_type(operands.source))
        vector_count = V.keep(V.ceil_div(down * across, V.lanes()))
        for block in T.serial(vector_count * V.lanes()):
            V.clear_slot(slots, block)
        for i in T.serial(down):
            for row in _rows_of(tile, i):
                _gather_maxima(cast, operands, tile, row, slots, i * across)
        for vector in T.serial(vector_count):
            block = vector * V.lanes()
            scale, multiplier = scales.from_maxima(
                matrix.fp32_bits(V.slot_maxima(slots, block)), target.format, cast.scaling, operands.bound
            )
            V.store(block_scales[block], scale, V.lanes())
            V.store(multipliers[block], multiplier, V.lanes())
        if cast.writes != "values":
            for i in T.serial(down):
                scale_of = _entries(block_scales, i * across)
                scales.write_run(
                    operands.sf, target, tile.first_block_row + i, first, across, scale_of, tile.is_rightmost
                )

    if cast.writes != "scales":
        for i in T.serial(down):
            for row in _rows_of(tile, i):
                source_block_row = _source_block_row(operands, row)
                for offset, count in V.vectors(tile.columns):
                    multiplier = scales.spread(_entries(multipliers, i * across), target.width, offset, across, True)
                    x = _load_ahead(operands, tile, row, source_block_row, offset, count)
                    if cast.writes == "codes":
                        _encode(cast, operands, row, tile.left + offset, count, x, multiplier)
                    else:
                        scale = scales.spread(_entries(block_scales, i * across), target.width, offset, across, True)
                        value = elements.round_to_format(x * V.from_bits(multiplier), target.format) * V.from_bits(
                            scale
                        )
                        V.store(operands.source.data[row, tile.left + offset], value, count)


@T.macro
def _gather_maxima(cast: Cast, operands: _Operands, tile: _Tile, row: V.Expr, slots: V.Buffer, first: V.Expr) -> None:
    """Raise the slot of each block that crosses one row of the tile."""
    width, source = cast.target.width, operands.source
    aligned = width % V.lanes() == 0
    source_block_row = _source_block_row(operands, row)
    peak = T.alloc_local((1,), matrix.magnitude_type(source))
    for start, length in [(0, tile.columns)] if width == WHOLE_ROW else V.spans(tile.columns, width):
        # 4-bit codes load by whole bytes, so a block that starts in the middle of one is read from a column earlier.
        lead = V.mod(start, 2) if width % 2 == 1 and source.per_byte == 2 else 0
        peak[0] = matrix.zero_magnitudes(source)
        for offset, count in V.vectors(length + lead):
            column = tile.left + start - lead + offset
            if cast.writes == "scales":
                matrix.prefetch(source, row + tile.next_down, column + tile.next_right)
            magnitude = matrix.load_magnitudes(source, row, source_block_row, column, count, aligned)
            peak[0] = V.maximum(
                peak[0], _between(magnitude, lead, offset, count) if source.encoding is not None else magnitude
            )
        V.raise_slot(slots, first + (V.div(start, width) if width != WHOLE_ROW else 0), peak[0])


@T.macro
def _quantize_columns(cast: Cast, operands: _Operands, tile: _Tile) -> None:
    """One row of blocks that are one column wide. Each lane is a block, so no maximum crosses lanes."""
    target, lanes = cast.target, V.lanes()
    multipliers = T.alloc_local((TILE_COLUMNS // lanes,), V.INTS)
    if cast.has_given_scales:
        for offset, count in V.vectors(tile.columns):
            scale = scales.read_columns(operands.sf, target, tile.first_block_row, tile.left + offset, count)
            multipliers[V.div(offset, lanes)] = scales.multipliers_of(scale, cast.scaling)
    else:
        peaks = T.alloc_local((TILE_COLUMNS // lanes,), matrix.magnitude_type(operands.source))
        block_scales = T.alloc_local((TILE_COLUMNS,), "int32")
        vector_count = V.keep(V.ceil_div(tile.columns, lanes))
        for vector in T.serial(vector_count):
            peaks[vector] = matrix.zero_magnitudes(operands.source)
        for row in _rows_of(tile, 0):
            source_block_row = _source_block_row(operands, row)
            for offset, count in V.vectors(tile.columns):
                if cast.writes == "scales":
                    matrix.prefetch(operands.source, row + tile.next_down, tile.left + offset + tile.next_right)
                magnitude = matrix.load_magnitudes(operands.source, row, source_block_row, tile.left + offset, count)
                peaks[V.div(offset, lanes)] = V.maximum(peaks[V.div(offset, lanes)], magnitude)
        for vector in T.serial(vector_count):
            scale, multiplier = scales.from_maxima(
                matrix.fp32_bits(peaks[vector]), target.format, cast.scaling, operands.bound
            )
            V.store(block_scales[vector * lanes], scale, lanes)
            multipliers[vector] = multiplier
        if cast.writes != "values":
            scale_of = _entries(block_scales, 0)
            scales.write_run(
                operands.sf, target, tile.first_block_row, tile.left, tile.columns, scale_of, tile.is_lowest
            )

    if cast.writes != "scales":
        for row in _rows_of(tile, 0):
            source_block_row = _source_block_row(operands, row)
            for offset, count in V.vectors(tile.columns):
                x = _load_ahead(operands, tile, row, source_block_row, offset, count)
                multiplier = multipliers[V.div(offset, lanes)]
                if cast.writes == "codes":
                    _encode(cast, operands, row, tile.left + offset, count, x, multiplier)
                else:
                    rounded = elements.round_to_format(x * V.from_bits(multiplier), target.format)
                    value = rounded * V.from_bits(V.load(block_scales[offset], lanes))
                    V.store(operands.source.data[row, tile.left + offset], value, count)


@T.macro
def _load_ahead(
    operands: _Operands, tile: _Tile, row: V.Expr, source_block_row: V.Expr, offset: V.Expr, count: V.Expr
) -> V.Expr:
    """Load one vector, and prefetch its counterpart in the next tile."""
    matrix.prefetch(operands.source, row + tile.next_down, tile.left + offset + tile.next_right)
    return matrix.load(operands.source, row, source_block_row, tile.left + offset, count)


@T.macro
def _encode(
    cast: Cast, operands: _Operands, row: V.Expr, column: V.Expr, count: V.Expr, x: V.Expr, multiplier: V.Expr
) -> None:
    element = cast.target.format
    codes = elements.encode(x, V.from_bits(multiplier), element, cast.rounding, row * operands.columns + column)
    matrix.store_codes(operands.data, element, row, column, codes, count, operands.stream)


def _rows_of(tile: _Tile, i: V.Expr) -> V.Expr:
    """Loop over the matrix rows of the tile's `i`th row of blocks."""
    return T.serial(tile.top + i * tile.block_rows, tile.top + T.min((i + 1) * tile.block_rows, tile.rows))


@T.macro
def _source_block_row(operands: _Operands, row: V.Expr) -> V.Expr:
    return V.keep(V.div(row, operands.source_block_rows)) if operands.source.encoding is not None else None


def _entries(buffer: V.Buffer, first: V.Expr) -> V.Expr:
    return lambda index: buffer[first + index]


def _between(magnitude: V.Expr, lead: V.Expr, offset: V.Expr, count: V.Expr) -> V.Expr:
    """Zero the lanes outside a block. Dequantized, they could hold a neighbour's value or its NaN."""
    if not (isinstance(count, int) and count == V.lanes()):
        magnitude = V.if_less(V.lane_indices(), count, magnitude, 0)
    return magnitude if isinstance(lead, int) else V.if_less(V.lane_indices(), T.max(lead - offset, 0), 0, magnitude)
