"""The quantizing kernel, behind the block, token, channel and MX casts.

A task is one tile of whole blocks. A first pass finds their maxima, from which come the scales, and a second pass
encodes the values. A tile that is too large for UB streams through it in chunks, once for each pass.
"""

from dataclasses import dataclass

from cann_ops_tilelang.backends.ascend.dialect import LANES, PrimFunc
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.quant.ascend import decoders, encoders, peaks, scales, sources
from cann_ops_tilelang.quant.ascend.decoders import Tile
from cann_ops_tilelang.quant.ascend.tiling import STAGES, STEP, Cast
from cann_ops_tilelang.quant.ascend.windows import COLUMNS, ROWS, Buffer, Expr, Window, declare_rows


@dataclass(frozen=True)
class _Operands:
    """The kernel's tensors and numbers, and its buffers in UB."""

    cast: Cast
    x: Buffer
    x_sf: Buffer
    result: Buffer
    columns: Expr
    limits: scales.Limits
    source: sources.Source
    tables: scales.Tables
    result_ub: Buffer

    def versions(self) -> dict[Buffer, int]:
        own = {} if self.result_ub is None else {self.result_ub: STAGES}
        return self.source.versions() | self.tables.versions() | own


def quantize(cast: Cast) -> PrimFunc:
    """`x` is a stack of `batches` matrices of `period` rows, each with its own words of scales.

    `result` has the codes, or the dequantized values and may then be `x`. Unused tensors are passed as `None`.
    """
    window = Window(cast.target, cast.tile)
    x_type, x_sf_type = sources.declare(cast)
    result_dtype = str(x_type.dtype) if cast.writes == "values" else "uint8"
    unused = T.Tensor((1, 1), "uint8")
    result_type = unused if cast.writes == "scales" else declare_rows("result", result_dtype)
    sf_type = unused if cast.writes == "values" else window.declare("sf")
    result_shape = cast.chunk[ROWS], cast.chunk[COLUMNS] // _per_entry(cast)
    writes_scales = cast.writes != "values" and not cast.has_given_scales
    cast_tile = _cast_at_once if cast.chunk == cast.tile else _cast_in_chunks
    # Tiles follow the words of the target, as if it were being read.
    grid = decoders.Reader(window, 1, None, None, None)

    @T.prim_func
    def quantize(
        x: x_type,
        x_sf: x_sf_type,
        result: result_type,
        sf: sf_type,
        batches: T.int32,
        period: T.int32,
        least: T.int32,
        threshold: T.int32,
        shift: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            columns = sources.width(cast, x)
            source, tables = sources.allocate(cast), scales.allocate(cast)
            result_ub = None if cast.writes == "scales" else T.alloc_shared(result_shape, result_dtype)
            limits = scales.Limits(least, threshold, shift)
            operands = _Operands(cast, x, x_sf, result, columns, limits, source, tables, result_ub)
            T.annotate_buffer_versions(operands.versions())

            down, across = T.ceildiv(period, cast.tile[ROWS]), T.ceildiv(columns, cast.tile[COLUMNS])
            for index in T.Persistent([batches * down * across], cores, core, group_size=1, num_stages=STAGES):
                if cast.writes != "scales":
                    T.assume_no_conflict(result)
                if writes_scales:
                    T.assume_no_conflict(sf)
                tile = decoders.locate(grid, index, period, columns)
                if cast.has_given_scales:
                    scales.fetch(tables, sf, tile)
                cast_tile(operands, tile)
                if writes_scales:
                    scales.send(tables, sf, tile)

    return quantize


@T.macro
def _cast_at_once(operands: _Operands, tile: Tile) -> None:
    cast, source, tables = operands.cast, operands.source, operands.tables
    sources.fetch(source, operands.x, operands.x_sf, tile)
    with T.SimdVF():
        sources.prepare(source, tile)
        if not cast.has_given_scales:
            peaks.find(source, tile, 0, tables.peaks_ub)
            S.mem_bar("VST_VLD")
        scales.derive(tables, tile, operands.limits)
        if cast.writes != "scales":
            S.mem_bar("VST_VLD")
            _encode(operands, tile, 0)
    if cast.writes != "scales":
        _send(operands, tile)


@T.macro
def _cast_in_chunks(operands: _Operands, tile: Tile) -> None:
    cast, source, tables = operands.cast, operands.source, operands.tables
    across = T.ceildiv(tile.width, cast.chunk[COLUMNS]) if cast.chunk[COLUMNS] < cast.tile[COLUMNS] else 1
    chunks = T.ceildiv(tile.height, cast.chunk[ROWS]) * across
    if not cast.has_given_scales:
        with T.SimdVF():
            peaks.clear(tables.peaks_ub)
        for number in T.serial(chunks):
            chunk, block_row = _locate_chunk(cast, tile, number, across)
            sources.fetch(source, operands.x, operands.x_sf, chunk)
            with T.SimdVF():
                sources.prepare(source, chunk)
                peaks.find(source, chunk, block_row, tables.peaks_ub)
    with T.SimdVF():
        scales.derive(tables, tile, operands.limits)
    if cast.writes != "scales":
        for number in T.serial(chunks):
            T.assume_no_conflict(operands.result)
            chunk, block_row = _locate_chunk(cast, tile, number, across)
            sources.fetch(source, operands.x, operands.x_sf, chunk)
            with T.SimdVF():
                sources.prepare(source, chunk)
                _encode(operands, chunk, block_row)
            _send(operands, chunk)


def _locate_chunk(cast: Cast, tile: Tile, number: Expr, across: Expr) -> tuple[Tile, Expr]:
    """Return a chunk by its number in the tile, and the row of the tile's blocks that it lies in."""
    rows, columns = cast.chunk
    down, right = T.truncdiv(number, across) * rows, T.truncmod(number, across) * columns
    height, width = T.min(rows, tile.height - down), T.min(columns, tile.width - right)
    return Tile(tile.top + down, tile.left + right, height, width, tile.rows_before), down // cast.target.block[ROWS]


def _per_entry(cast: Cast) -> int:
    """Return how many columns share an entry of the result."""
    return cast.target.format.per_byte if cast.writes == "codes" else 1


@T.macro
def _send(operands: _Operands, chunk: Tile) -> None:
    per_entry = _per_entry(operands.cast)
    row, start, count = chunk.rows_before + chunk.top, chunk.left // per_entry, chunk.width // per_entry
    T.copy(operands.result_ub[: chunk.height, :count], operands.result[row : row + chunk.height, start : start + count])


@T.macro
def _encode(operands: _Operands, chunk: Tile, block_row: Expr) -> None:
    """The second pass, over a chunk that starts in this row of its tile's blocks."""
    cast, tables, result_ub = operands.cast, operands.tables, operands.result_ub
    zero = S.vdup(0.0, "bfloat16")
    for run in peaks.runs(cast, chunk):
        for step in peaks.steps(chunk):
            slot = peaks.slot_of(cast, block_row + run, step)
            multipliers = scales.load(cast, tables.multipliers_ub, slot)
            factors = scales.load(cast, tables.factors_ub, slot) if cast.writes == "values" else None
            finite = encoders.finite_lanes(cast, multipliers)
            for k in peaks.rows(cast, chunk, run):
                row, column = run * cast.run + k, step * STEP
                scaled = encoders.scale(cast, sources.load(operands.source, row, column, zero), multipliers, finite)
                if cast.writes == "values":
                    encoders.store_values(cast, result_ub, row, column, scaled, factors, zero)
                elif cast.rounding == "stochastic":
                    position = T.uint32(chunk.top + row) * T.uint32(operands.columns) + T.uint32(chunk.left + column)
                    first = encoders.round_stochastically(scaled[0], cast.target.format, position)
                    second = encoders.round_stochastically(scaled[1], cast.target.format, position + T.uint32(LANES))
                    encoders.store_codes(cast, result_ub, row, column, (first, second), zero)
                else:
                    encoders.store_codes(cast, result_ub, row, column, scaled, zero)
