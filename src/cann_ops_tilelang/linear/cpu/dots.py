"""Dot products of a few rows of `x` with weights that are decoded to fp32 in registers: e4m3, and plain ones."""

from typing import NamedTuple

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import weights
from cann_ops_tilelang.codec.cpu.weights import Matrix, Row
from cann_ops_tilelang.codec.formats import E4M3_IN_FP32
from cann_ops_tilelang.codec.weight_format import WeightFormat
from cann_ops_tilelang.linear.cpu.steps import ROWS, Tile, fetch_ahead, step_column

_RAISED_EXPONENT = 110


class FloatDots(NamedTuple):
    """The method's sizes and steps."""

    is_tiny: bool
    """Whether codes are decoded by `tiny_e4m3_pair`. Each row of `x` is then raised, so that no product underflows."""
    pairs: int
    """A step's pairs of vectors, each from one register of e4m3 codes. If there are several, they share a scale."""

    @property
    def step_vectors(self) -> int:
        return 2 * self.pairs

    @property
    def prepared_vectors(self) -> int:
        return self.step_vectors

    def suits(self, weight_format: WeightFormat, width: int, lanes: int) -> bool:
        """Tell whether each vector of a row's steps has one scale, as far as it is new."""
        block, step = weight_format.block_columns, self.step_vectors * lanes
        return width >= step and (block % step == 0 or block % lanes == width % lanes == 0)

    def unit(self, weight_format: WeightFormat) -> float:
        """Return the factor that the sums lack, beside their row's."""
        return 1.0 if self.is_tiny else weights.unit(weight_format)

    def prepare(self, x: V.Buffer, first: V.Expr, width: V.Expr, prepared: V.Buffer, place: V.Expr) -> None:
        """Write a row of `x` in the order of the decoded weights."""
        _prepare(x, first, width, prepared, place, self)

    def multiply(self, tile: Tile, tokens: int) -> None:
        """Fill a tile's sums."""
        _multiply(tile, tokens, self)


@T.macro
def _prepare(x: V.Buffer, first: V.Expr, width: V.Expr, prepared: V.Buffer, place: V.Expr, method: FloatDots) -> None:
    lanes, columns = V.lanes(), method.step_vectors * V.lanes()
    steps, pair = V.keep(V.ceil_div(width, columns)), T.alloc_local((2,), V.FLOATS)
    multiplier = _raising_multiplier(x, first, width) if method.is_tiny else V.splat(1.0)
    for step, index in T.grid(steps, method.pairs):
        column = V.keep(step_column(width, step, method.step_vectors) + index * 2 * lanes)
        target = V.keep(place + step * columns + index * 2 * lanes)
        for half in (0, 1):
            values, repeated = V.load(x[first + column + half * lanes], lanes), step * columns - column - half * lanes
            pair[half] = V.if_less(V.lane_indices(), repeated, 0.0, values * multiplier)
        for half in (0, 1):
            if method.is_tiny:
                P.store_split(prepared[target + half * lanes], V.side_by_side(pair[0], pair[1], half))
                P.store_split(prepared[target + half * lanes], V.load(prepared[target + half * lanes], lanes))
            else:
                P.store_split(prepared[target + half * lanes], pair[half])
    factor = V.splat(1 / E4M3_IN_FP32 if method.is_tiny else 1.0) / multiplier
    P.store_split(prepared[place + steps * columns], factor)


@T.macro
def _raising_multiplier(x: V.Buffer, first: V.Expr, width: V.Expr) -> V.Expr:
    """Return the power of two that takes a row's largest magnitude near 2^110, but is at least 2^-7."""
    lanes = V.lanes()
    peaks, each, peak = T.alloc_local((1,), V.INTS), T.alloc_local((lanes,), "int32"), T.alloc_local((1,), "int32")
    peaks[0] = V.splat(0)
    for offset, count in V.vectors(width):
        peaks[0] = V.maximum(peaks[0], V.magnitude_bits(V.load(x[first + offset], count)))
    V.store(each[0], peaks[0], lanes)
    peak[0] = 0
    for lane in T.serial(lanes):
        peak[0] = T.max(peak[0], each[lane])
    exponent = T.max(T.min(254 + _RAISED_EXPONENT - (peak[0] >> 23), 254), 120)
    return V.keep(V.splat(V.from_bits(exponent << 23)))


@T.macro
def _multiply(tile: Tile, tokens: int, method: FloatDots) -> None:
    """With more than two tokens, the rows go in two passes so that the sums stay in registers."""
    height = ROWS if tokens <= 2 or V.lanes() == 32 else ROWS // 2
    sums, peak = T.alloc_local((height, tokens), V.FLOATS), T.alloc_local((1,), V.OCTETS)
    for part in T.serial(P.opaque(ROWS // height)):
        rows = [tile.row(part * height + r) for r in list(range(height))]
        _clear(sums)
        peak[0] = V.octets(0)
        for step in T.serial(tile.steps):
            _step(tile, rows, part * tile.steps + step, step, sums, peak, method)
        for r in T.unroll(height):
            for t in T.unroll(tokens):
                tile.sums[tile.token + t, tile.lane + part * height + r] = P.even_lanes(sums[r, t])
        if tile.weight.format.is_e4m3 and V.has_negative(peak[0] + V.octets(1)):
            _spoil_rows_with_nan(tile, part * height, height, tokens)


@T.macro
def _clear(sums: V.Buffer) -> None:
    for r in T.unroll(sums.shape[0]):
        for t in T.unroll(sums.shape[1]):
            sums[r, t] = V.splat(0.0)


@T.macro
def _step(
    tile: Tile, rows: list[Row], turn: V.Expr, step: V.Expr, sums: V.Buffer, peak: V.Buffer, method: FloatDots
) -> None:
    """The products under one scale are added up first, and scaled once."""
    weight, lanes, tokens = tile.weight, V.lanes(), sums.shape[1]
    column, unscaled = step_column(weight.width, step, method.step_vectors), T.alloc_local(sums.shape, V.FLOATS)
    _clear(unscaled)
    for index in T.serial(P.opaque(method.pairs) if method.pairs > 1 else 1):
        fetch_ahead(tile, turn * method.pairs + index, len(rows), 2)
        for r, row in enumerate(rows):
            pair = _decode(weight, row, column + index * 2 * lanes, peak, method.is_tiny)
            for t in T.unroll(tokens):
                for half in (0, 1):
                    place = tile.place(t, step, method.step_vectors) + (2 * index + half) * lanes
                    unscaled[r, t] = P.dot(pair[half], P.load_split(tile.prepared[place]), unscaled[r, t])
                    if method.pairs == 1 and (half or weight.format.block_columns % (2 * lanes)):
                        sums[r, t] = _scaled(weight, row, column + (half + 1) * lanes - 1, unscaled[r, t], sums[r, t])
                        unscaled[r, t] = V.splat(0.0)
    if method.pairs > 1:
        for r, row in enumerate(rows):
            for t in T.unroll(tokens):
                last = column + method.step_vectors * lanes - 1
                sums[r, t] = _scaled(weight, row, last, unscaled[r, t], sums[r, t])


def _scaled(weight: Matrix, row: Row, column: V.Expr, unscaled: V.Expr, sums: V.Expr) -> V.Expr:
    return sums + unscaled if weight.format.scales is None else V.fma(unscaled, weight.scale(row, column), sums)


@T.macro
def _decode(weight: Matrix, row: Row, column: V.Expr, peak: V.Buffer, is_tiny: bool) -> list[V.Expr]:
    """A NaN code only leaves its mark in `peak`, which takes a third of the work of decoding it."""
    if not weight.format.is_e4m3:
        return [V.keep(each) for each in weights.decode_pair(weight, row, column, 2 * V.lanes(), 1.0)]
    codes = V.keep(V.load_unordered(weight.code(row, column)))
    peak[0] = V.maximum(codes & V.octets(0x7F), peak[0])
    return weights.tiny_e4m3_pair(codes) if is_tiny else [V.keep(each) for each in weights.e4m3_pair(codes, False)]


@T.macro
def _spoil_rows_with_nan(tile: Tile, top: V.Expr, height: int, tokens: int) -> None:
    for r in T.serial(P.opaque(height)):
        row = tile.row(top + r)
        for index in T.serial(V.ceil_div(tile.weight.width, 2 * V.lanes())):
            codes = V.load_unordered(tile.weight.code(row, step_column(tile.weight.width, index, 2)))
            if V.has_negative((codes & V.octets(0x7F)) + V.octets(1)):
                for t in T.serial(tokens):
                    tile.sums[tile.token + t, tile.lane + top + r] = V.splat(float("nan"))
