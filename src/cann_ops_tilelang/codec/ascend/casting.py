"""The steps of a cast that follow its producer.

A task is one tile of whole blocks. A first pass finds their maxima, from which come the scales, and a second pass
encodes the values. A tile that is too large for UB streams through it in chunks, once for each pass. A kernel that
`launching.cast` can run has this form:

    @T.prim_func
    def kernel(x: declare_rows("x", "bfloat16"), factor: T.float32) -> None:
        target = casting.parameters(cast)
        with T.Kernel(target.cores) as core:
            casting.run(target, core, producer)
"""

from dataclasses import dataclass

from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.ascend import decoders, encoders, peaks, scales, sources, stochastic
from cann_ops_tilelang.codec.ascend.decoders import Tile
from cann_ops_tilelang.codec.ascend.producers import Producer
from cann_ops_tilelang.codec.ascend.tiling import STAGES, STEP, Cast
from cann_ops_tilelang.codec.ascend.windows import (
    COLUMNS,
    ROWS,
    Buffer,
    Expr,
    Window,
    declare_rows,
    tensor_scale_parameter,
)


@dataclass(frozen=True)
class Parameters:
    """The codec's part of a kernel's parameters. The values are a stack of `batches` matrices of `period` rows."""

    cast: Cast
    result: Buffer
    """The codes, or the dequantized values. Like `sf`, it is passed as `None` where it is unused."""
    sf: Buffer
    batches: Expr
    period: Expr
    limits: scales.Limits
    cores: Expr
    tensor_scale: Buffer
    importance: Buffer


@dataclass(frozen=True)
class Operands:
    """The kernel's parameters, and its buffers in UB."""

    cast: Cast
    result: Buffer
    limits: scales.Limits
    producer: Producer
    tables: scales.Tables
    result_ub: Buffer

    def versions(self) -> dict[Buffer, int]:
        own = {} if self.result_ub is None else {self.result_ub: STAGES}
        return self.producer.versions | self.tables.versions() | own


def parameters(cast: Cast) -> Parameters:
    """Append them to the kernel that is being traced, whose own must have other names."""
    unused = T.Tensor((1, 1), "uint8")
    result = builder.arg("result", unused if cast.writes == "scales" else declare_rows("result", _result_dtype(cast)))
    sf = builder.arg("sf", unused if cast.writes == "values" else Window(cast.target, cast.tile).declare("sf"))
    names = "batches", "period", "least", "threshold", "shift", "cores"
    batches, period, *limits, cores = (builder.arg(name, T.int32()) for name in names)
    tensor_scale, declared = tensor_scale_parameter(cast.target), T.Tensor((T.dynamic("importance_size"),), "float32")
    importance = builder.arg("importance", declared) if cast.rule == "searched" else None
    return Parameters(cast, result, sf, batches, period, scales.Limits(*limits), cores, tensor_scale, importance)


@T.macro
def run(target: Parameters, core: Expr, producer: Producer) -> None:
    """Cast one core's tiles."""
    cast, operands = target.cast, allocate(target, producer)
    T.annotate_buffer_versions(operands.versions())
    # Tiles follow the words of the target, as if it were being read.
    grid = decoders.Reader(operands.tables.window, 1, None, None, None)

    down, across = T.ceildiv(target.period, cast.tile[ROWS]), T.ceildiv(producer.columns, cast.tile[COLUMNS])
    for index in T.Persistent([target.batches * down * across], target.cores, core, group_size=1, num_stages=STAGES):
        assume_no_conflict(target)
        cast_tile(target, operands, decoders.locate(grid, index, target.period, producer.columns))


@T.macro
def allocate(target: Parameters, producer: Producer) -> Operands:
    """Allocate the buffers for `cast_tile`."""
    cast = target.cast
    tables = scales.allocate(cast, target.tensor_scale)
    result_shape = cast.chunk[ROWS], cast.chunk[COLUMNS] // _per_entry(cast)
    result_ub = None if cast.writes == "scales" else T.alloc_shared(result_shape, _result_dtype(cast))
    return Operands(cast, target.result, target.limits, producer, tables, result_ub)


@T.macro
def assume_no_conflict(target: Parameters) -> None:
    """Tell the scheduler that the turns of a loop write different tiles."""
    if target.cast.writes != "scales":
        T.assume_no_conflict(target.result)
    if _writes_scales(target.cast):
        T.assume_no_conflict(target.sf)


@T.macro
def cast_tile(target: Parameters, operands: Operands, tile: Tile) -> None:
    """Cast one tile, and copy its results to GM."""
    cast = target.cast
    if cast.has_given_scales:
        scales.fetch(operands.tables, target.sf, tile)
    if cast.rule == "searched":
        T.copy(target.importance[tile.left : tile.left + tile.width], operands.tables.importance_ub[: tile.width])
    (_cast_at_once if cast.chunk == cast.tile else _cast_in_chunks)(operands, tile)
    if _writes_scales(cast):
        scales.send(operands.tables, target.sf, tile)


def _writes_scales(cast: Cast) -> bool:
    return cast.writes != "values" and not cast.has_given_scales


def _result_dtype(cast: Cast) -> str:
    return A.element(cast.dtype) if cast.writes == "values" else "uint8"


@T.macro
def _first_pass(operands: Operands, chunk: Tile, block_row: Expr) -> None:
    producer = operands.producer
    peaks.find(producer.source, chunk, block_row, operands.tables.peaks_ub)
    if operands.cast.has_digests:
        stochastic.add_terms(producer.source, chunk, producer.columns, operands.tables.terms_ub)


@T.macro
def _cast_at_once(operands: Operands, tile: Tile) -> None:
    cast, producer, tables = operands.cast, operands.producer, operands.tables
    producer.fetch(tile)
    with T.SimdVF():
        producer.prepare(tile)
        if not cast.has_given_scales:
            _first_pass(operands, tile, 0)
            S.mem_bar("VST_VLD")
        scales.derive(tables, tile, operands.limits, producer.source)
        if cast.writes != "scales":
            S.mem_bar("VST_VLD")
            _encode(operands, tile, 0)
    if cast.writes != "scales":
        _send(operands, tile)


@T.macro
def _cast_in_chunks(operands: Operands, tile: Tile) -> None:
    cast, producer, tables = operands.cast, operands.producer, operands.tables
    across = T.ceildiv(tile.width, cast.chunk[COLUMNS]) if cast.chunk[COLUMNS] < cast.tile[COLUMNS] else 1
    chunks = T.ceildiv(tile.height, cast.chunk[ROWS]) * across
    if not cast.has_given_scales:
        with T.SimdVF():
            peaks.clear(tables.peaks_ub)
            if cast.has_digests:
                peaks.clear(tables.terms_ub)
        for number in T.serial(chunks):
            chunk, block_row = _locate_chunk(cast, tile, number, across)
            producer.fetch(chunk)
            with T.SimdVF():
                producer.prepare(chunk)
                _first_pass(operands, chunk, block_row)
    with T.SimdVF():
        scales.derive(tables, tile, operands.limits, producer.source)
    if cast.writes != "scales":
        for number in T.serial(chunks):
            T.assume_no_conflict(operands.result)
            chunk, block_row = _locate_chunk(cast, tile, number, across)
            producer.fetch(chunk)
            with T.SimdVF():
                producer.prepare(chunk)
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
def _send(operands: Operands, chunk: Tile) -> None:
    per_entry = _per_entry(operands.cast)
    row, start, count = chunk.rows_before + chunk.top, chunk.left // per_entry, chunk.width // per_entry
    T.copy(operands.result_ub[: chunk.height, :count], operands.result[row : row + chunk.height, start : start + count])


@T.macro
def _encode(operands: Operands, chunk: Tile, block_row: Expr) -> None:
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
                values = sources.load(operands.producer.source, row, column, zero)
                scaled = encoders.scale(cast, values, multipliers, finite)
                if cast.writes == "values":
                    encoders.store_values(cast, result_ub, row, column, scaled, factors, zero)
                elif cast.rounding == "stochastic":
                    digests = scales.load(cast, tables.digests_ub, slot) if cast.has_digests else None
                    numbers = stochastic.numbers(digests, values, chunk, operands.producer.columns, row, column)
                    first = encoders.round_stochastically(scaled[0], cast.target.format, numbers[0])
                    second = encoders.round_stochastically(scaled[1], cast.target.format, numbers[1])
                    encoders.store_codes(cast, result_ub, row, column, (first, second), zero)
                else:
                    encoders.store_codes(cast, result_ub, row, column, scaled, zero)
