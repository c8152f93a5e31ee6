"""The steps of a cast that follow its producer.

A task is one tile of whole blocks. It finds their maxima, derives the scales, and reads the tile again, now from the
cache, to encode it. Meanwhile it prefetches the next tile. A kernel that `launching.cast` can run has this form:

    @T.prim_func
    def kernel(task: T.int64, x: ..., factor: T.float32) -> None:
        target = casting.parameters(cast)
        with T.Kernel(1):
            casting.run(target, task, producer)
"""

from dataclasses import dataclass
from functools import partial, reduce

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.cpu import matrix, scales, search, stochastic, tiles, writing
from cann_ops_tilelang.codec.cpu.producers import Producer
from cann_ops_tilelang.codec.cpu.tiles import Operands, Tile, Values
from cann_ops_tilelang.codec.cpu.variants import TILE_BLOCKS, TILE_COLUMNS, WHOLE_ROW, Cast
from cann_ops_tilelang.codec.formats import E4M3_SCALINGS

# Rows whose maxima meet in a register before they go to memory, where blocks are one column wide.
_BAND_ROWS = 4


@dataclass(frozen=True)
class Parameters:
    """The codec's part of a kernel's parameters."""

    cast: Cast
    data: V.Buffer
    sf: V.Buffer
    period: V.Expr
    columns: V.Expr
    block_rows: V.Expr
    tile_rows: V.Expr
    tile_columns: V.Expr
    bound: V.Expr
    bypasses_cache: V.Expr
    tensor_scale: V.Buffer
    importance: V.Buffer


def parameters(cast: Cast) -> Parameters:
    """Append them to the kernel that is being traced, whose own must have other names."""
    declared = {
        "data": matrix.declare("data", cast.target),
        "sf": scales.declare("sf", cast.target),
        **{name: T.int64() for name in ("period", "columns", "block_rows", "tile_rows", "tile_columns")},
        "bound": T.float32(),
        "bypasses_cache": T.int64(),
    }
    appended = {name: builder.arg(name, kind) for name, kind in declared.items()}
    tensor_scale = scales.tensor_scale_parameter(cast.target)
    return Parameters(cast, **appended, tensor_scale=tensor_scale, importance=search.importance_parameter(cast))


def run(target: Parameters, task: V.Expr, produce: Producer) -> None:
    """Cast one tile."""
    sizes = target.period, target.columns, target.block_rows, target.tile_rows, target.tile_columns
    tile = tiles.locate(target.cast, task, *sizes)
    produce(tile, partial(quantize, target, tile))


def quantize(target: Parameters, tile: Tile, values: Values) -> None:
    """Cast a tile whose values are in memory."""
    operands = Operands(
        values,
        target.data,
        target.sf,
        target.columns,
        target.bound,
        target.bypasses_cache,
        target.tensor_scale,
        target.importance,
    )
    (_quantize_columns if target.cast.target.width == 1 else _quantize_blocks)(target.cast, operands, tile)


def _rule(
    cast: Cast, operands: Operands, peak: V.Expr, searched: tuple[V.Buffer, V.Buffer] | None = None, first: V.Expr = 0
) -> tuple[V.Expr, V.Expr]:
    """Return the scales and multipliers of a vector of blocks. A search needs the tile's blocks, and the `first`."""
    if cast.scaling not in E4M3_SCALINGS:
        return scales.from_maxima(peak, cast.target.format, cast.scaling, operands.bound)
    peak = V.keep(peak)
    scale = scales.nearest_e4m3(peak, cast.target.format, operands.bound, operands.tensor_scale)
    if searched is not None:
        scale = search.least_error(scale, searched, first, operands.tensor_scale)
    return scales.with_multipliers(scale, peak, operands.tensor_scale)


@T.macro
def _quantize_blocks(cast: Cast, operands: Operands, tile: Tile) -> None:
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
        slots = V.alloc_slots(TILE_BLOCKS, matrix.magnitude_type(operands.values.dtype))
        vector_count = V.keep(V.ceil_div(down * across, V.lanes()))
        for block in T.serial(down * across, vector_count * V.lanes()):
            V.clear_slot(slots, block)
        for i in T.serial(down):
            for row in tiles.rows_of(tile, i):
                _gather_maxima(cast, operands, tile, row, slots, i * across, row == tile.top + i * tile.block_rows)
        searched = search.blocks(operands, tile, across) if cast.scaling == "searched" else None
        for vector in T.serial(vector_count):
            block = vector * V.lanes()
            scale, multiplier = _rule(cast, operands, matrix.fp32_bits(V.slot_maxima(slots, block)), searched, block)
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
        digests = stochastic.digests(operands, tile, target, across) if cast.rounding == "stochastic" else None
        factors = writing.Factors(
            lambda i, offset: scales.spread(block_scales, i * across, target.width, offset, across),
            lambda i, offset: scales.spread(multipliers, i * across, target.width, offset, across),
            lambda i, offset: scales.spread_halves(multipliers, i * across, target.width, offset, across),
            lambda i, offset: scales.spread_pair(multipliers, i * across, target.width, offset, across),
            lambda i, offset: scales.spread(digests, i * across, target.width, offset, across),
        )
        writing.write_elements(
            cast, operands, tile, down, factors, writing.narrow(cast, operands, multipliers, down * across)
        )


@T.macro
def _gather_maxima(
    cast: Cast, operands: Operands, tile: Tile, row: V.Expr, slots: V.Buffer, first: V.Expr, is_top: V.Expr
) -> None:
    """Raise the slot of each block that crosses one row of the tile."""
    width = cast.target.width
    is_short = 0 < width <= 128  # then one burst of prefetches serves a block, with no line fetched twice
    peak = T.alloc_local((1,), matrix.magnitude_type(operands.values.dtype))
    for start, length in [(0, tile.columns)] if width == WHOLE_ROW else V.spans(tile.columns, width):
        peak[0] = matrix.zero_magnitudes(operands.values.dtype)
        if cast.writes == "scales" and is_short:
            tiles.prefetch(operands, tile, row, tile.left + start, width)
        for offset, count in V.vectors(length):
            column = tile.left + start + offset
            if cast.writes == "scales" and not is_short:
                tiles.prefetch(operands, tile, row, column)
            peak[0] = V.maximum(peak[0], matrix.load_magnitudes(operands.values.at(row, column), count))
        V.raise_slot(slots, first + scales.block_of(cast.target, start), peak[0], is_top)


@T.macro
def _quantize_columns(cast: Cast, operands: Operands, tile: Tile) -> None:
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
        peaks = T.alloc_local((TILE_COLUMNS // lanes,), matrix.magnitude_type(operands.values.dtype))
        for vector in T.serial(vector_count):
            peaks[vector] = matrix.zero_magnitudes(operands.values.dtype)
        for first, height in V.pieces(tile.rows, _BAND_ROWS):
            band = [V.keep(tile.top + first + T.min(k, height - 1)) for k in range(_BAND_ROWS)]
            for offset, count in V.vectors(tile.columns):
                _raise_peak(cast, operands, tile, band, offset, count, peaks)
        for vector in T.serial(vector_count):
            scale, multiplier = _rule(cast, operands, matrix.fp32_bits(peaks[vector]))
            V.store(block_scales[vector * lanes], scale, lanes)
            V.store(multipliers[vector * lanes], multiplier, lanes)
        if cast.writes != "values":
            scales.write_run(
                operands.sf, target, tile.first_block_row, tile.left, tile.columns, block_scales, 0, tile.is_lowest
            )

    if cast.writes != "scales":
        is_narrow = writing.narrow(cast, operands, multipliers, tile.columns)
        # In the order of a vector's lanes, so that no row has to shuffle them again.
        wide = T.alloc_local((TILE_COLUMNS // lanes,), V.INTS)
        offsets = T.alloc_local((TILE_COLUMNS // lanes,), V.HALVES)
        for vector in T.serial(vector_count):
            wide[vector] = V.load(multipliers[vector * lanes], lanes)
            offsets[vector] = V.low_halves(wide[vector])
        factors = writing.Factors(
            lambda _, offset: V.load(block_scales[offset], lanes),
            lambda _, offset: wide[V.div(offset, lanes)],
            lambda _, offset: offsets[V.div(offset, lanes)],
            lambda _, offset: [offsets[V.div(offset, lanes) + half] for half in (0, 1)],
        )
        writing.write_elements(cast, operands, tile, 1, factors, is_narrow)


@T.macro
def _raise_peak(
    cast: Cast, operands: Operands, tile: Tile, band: list[V.Expr], offset: V.Expr, count: V.Expr, peaks: V.Buffer
) -> None:
    column, vector = tile.left + offset, V.div(offset, V.lanes())
    if cast.writes == "scales":
        for row in band:
            tiles.prefetch(operands, tile, row, column)
    magnitudes = [matrix.load_magnitudes(operands.values.at(row, column), count) for row in band]
    peaks[vector] = V.maximum(peaks[vector], reduce(V.maximum, magnitudes))
