"""Dot products of a few rows of `x` with weights that are decoded to fp32 in registers: e4m3, and plain ones."""

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import weights
from cann_ops_tilelang.codec.cpu.weights import Matrix, WeightFormat
from cann_ops_tilelang.linear.cpu.steps import ROWS, Tile, fetch_ahead, step_column

STEP_VECTORS = 2
"""A step takes one register of e4m3 codes."""
PREPARED_VECTORS = 2


def suits(weight_format: WeightFormat, width: int, lanes: int) -> bool:
    """Tell whether each vector of a row's steps has one scale, as far as it is new."""
    block, step = weight_format.block_columns, STEP_VECTORS * lanes
    return width >= step and (block % step == 0 or block % lanes == width % lanes == 0)


def unit(weight_format: WeightFormat) -> float:
    """Return the factor that the sums lack."""
    return weight_format.unit


@T.macro
def prepare(x: V.Buffer, first: V.Expr, repeated: V.Expr, prepared: V.Buffer, place: V.Expr) -> None:
    """Write one step of a row of `x` in split order, with zeros for its first `repeated` elements."""
    lanes = V.lanes()
    for half in (0, 1):
        values = V.load(x[first + half * lanes], lanes)
        P.store_split(prepared[place + half * lanes], V.if_less(V.lane_indices(), repeated - half * lanes, 0.0, values))


@T.macro
def multiply(tile: Tile, tokens: int) -> None:
    """Fill a tile's sums. With more than two tokens, the rows go in two passes so that the sums stay in registers."""
    weight, lanes = tile.weight, V.lanes()
    height = ROWS if tokens <= 2 or lanes == 32 else ROWS // 2
    sums = T.alloc_local((height, tokens), V.FLOATS)
    pair, peak = T.alloc_local((2,), V.FLOATS), T.alloc_local((1,), V.OCTETS)
    for part in T.serial(ROWS // height):
        rows = [tile.row(part * height + r) for r in list(range(height))]
        for r in T.unroll(height):
            for t in T.unroll(tokens):
                sums[r, t] = V.splat(0.0)
        peak[0] = V.octets(0)
        for step in T.serial(tile.steps):
            column = step_column(weight, step, STEP_VECTORS)
            fetch_ahead(tile, part * tile.steps + step, height, STEP_VECTORS)
            for r, row in enumerate(rows):
                _decode(weight, row, column, pair, peak)
                for t in T.unroll(tokens):
                    for half in (0, 1):
                        x = P.load_split(tile.prepared[tile.place(t, step, PREPARED_VECTORS) + half * lanes])
                        sums[r, t] = P.dot(pair[half], x, sums[r, t])
        for r in T.unroll(height):
            for t in T.unroll(tokens):
                tile.sums[tile.token + t, tile.lane + part * height + r] = sums[r, t]
        if weight.format.is_e4m3:  # noqa: SIM102 (this one is decided when the kernel is built)
            if V.has_negative(peak[0] + V.octets(1)):
                _spoil_rows_with_nan(tile, part * height, height, tokens)


@T.macro
def _decode(weight: Matrix, row: weights.Row, column: V.Expr, pair: V.Buffer, peak: V.Buffer) -> None:
    """A NaN code only leaves its mark in `peak`, which takes a third of the work of decoding it."""
    lanes = V.lanes()
    if weight.format.is_e4m3:
        codes = V.keep(V.load_unordered(weight.code(row, column)))
        peak[0] = V.maximum(codes & V.octets(0x7F), peak[0])
        values = weights.e4m3_pair(codes, False)
        shares_scale = weight.format.block_columns % (2 * lanes) == 0
        for half in (0, 1):
            last = column + (2 * lanes if shares_scale else (half + 1) * lanes) - 1
            pair[half] = values[half] * V.splat(weight.scale(row, last))
    else:
        for half in (0, 1):
            pair[half] = V.load(weight.code(row, column + half * lanes), lanes)


@T.macro
def _spoil_rows_with_nan(tile: Tile, top: V.Expr, height: int, tokens: int) -> None:
    for r in T.serial(height):
        row = tile.row(top + r)
        for step in T.serial(tile.steps):
            codes = V.load_unordered(tile.weight.code(row, step_column(tile.weight, step, STEP_VECTORS)))
            if V.has_negative((codes & V.octets(0x7F)) + V.octets(1)):
                for t in T.serial(tokens):
                    tile.sums[tile.token + t, tile.lane + top + r] = V.splat(float("nan"))
