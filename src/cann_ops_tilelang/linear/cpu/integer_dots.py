"""Dot products of a few rows of `x` with e2m1 weights, in integers.

Twice an e2m1 value is a small integer, and each *group* of 16 elements of `x` is rounded to int16 under one power of
two. A 32-bit lane adds up one group's products exactly, and only that sum is converted and scaled. A step takes one
group for each even lane, in the order of `P.word_runs`.
"""

from typing import NamedTuple

import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import elements, weights
from cann_ops_tilelang.codec.cpu.weights import Matrix
from cann_ops_tilelang.codec.formats import E2M1
from cann_ops_tilelang.codec.weight_format import WeightFormat
from cann_ops_tilelang.linear.cpu.steps import ROWS, Tile, fetch_ahead, step_column

_STEP = 8  # in vectors: two registers of codes
_PREPARED = 5  # in vectors: eight registers of int16, then the groups' powers of two
_GROUP = 16
_ROUNDER = 1.5 * 2.0**23  # adding it leaves the nearest integer in the low bits
_FRACTION_BITS = 14
_CODE_UNIT = 2.0**-9  # a weight is doubled, and lies in the high byte of its lane
_SMALLEST_EXPONENT = _FRACTION_BITS + 1


class IntegerDots(NamedTuple):
    """The method's sizes and steps."""

    step_vectors: int = _STEP
    prepared_vectors: int = _PREPARED

    def suits(self, weight_format: WeightFormat, width: int, lanes: int) -> bool:
        """Tell whether a row has a whole step, and its last step starts with a block."""
        return width >= _STEP * lanes and width % weight_format.block_columns == 0

    def unit(self, weight_format: WeightFormat) -> float:
        """Return the factor that the sums lack, beside their row's."""
        return 1.0 if weight_format.scales == torch.uint8 else weights.E4M3_UNIT

    def prepare(self, x: V.Buffer, first: V.Expr, width: V.Expr, prepared: V.Buffer, place: V.Expr) -> None:
        """Write a row of `x` as integers."""
        lanes = V.lanes()
        steps = V.keep(V.ceil_div(width, _STEP * lanes))
        for step in V.loop(steps):
            column = step_column(width, step, _STEP)
            _prepare(x, first + column, step * _STEP * lanes - column, prepared, place + step * _PREPARED * lanes)
        T.evaluate(P.store_split(prepared[place + steps * _PREPARED * lanes], V.splat(1.0)))

    def multiply(self, tile: Tile, tokens: int) -> None:
        """Fill a tile's sums."""
        _multiply(tile, tokens)


def _element(register: int, half: int) -> int:
    """Return which of a group's elements meets a half of its lane in one of the eight registers of weights."""
    word, nibble, byte = register // 4, register // 2 % 2, register % 2
    return 8 * word + 4 * half + 2 * byte + nibble


@T.macro
def _prepare(x: V.Buffer, first: V.Expr, repeated: V.Expr, prepared: V.Buffer, place: V.Expr) -> None:
    """Write one step of a row of `x` as integers, with zeros for its first `repeated` elements."""
    lanes = V.lanes()
    starts = elements.alloc_table([_GROUP * run for run in P.word_runs() for _ in (0, 1)], "int32")
    gathered, values = T.alloc_local((8, lanes), x.dtype), T.alloc_local((8,), V.FLOATS)
    peaks = T.alloc_local((1,), V.INTS)
    for lane in T.serial(lanes // 2):
        for register in (0, 1, 2, 3, 4, 5, 6, 7):
            for half in (0, 1):
                gathered[register, 2 * lane + half] = x[first + starts[2 * lane] + _element(register, half)]
    peaks[0] = V.splat(0)
    for register in T.unroll(8):
        values[register] = V.if_less(V.load(starts[0], lanes), repeated, 0.0, V.load(gathered[register, 0], lanes))
        peaks[0] = V.maximum(peaks[0], V.magnitude_bits(values[register]))
    both = V.keep(V.from_bits(peaks[0]))
    peak = V.maximum(V.bits(V.side_by_side(both, both, 0)), V.bits(V.side_by_side(both, both, 1)))
    exponent = V.keep(V.maximum(peak >> 23, _SMALLEST_EXPONENT))
    multiplier = V.keep(V.from_bits((V.splat(254 + _FRACTION_BITS) - exponent) << 23))
    for register in T.unroll(8):
        rounded = V.minimum(values[register] * multiplier, 32767.0) + V.splat(_ROUNDER)
        P.store_halves(prepared[place + register * (lanes // 2)], V.low_halves(V.bits(rounded)))
    power = V.from_bits((exponent - _FRACTION_BITS) << 23) * V.splat(_CODE_UNIT)
    P.store_split(prepared[place + 4 * lanes], V.if_equal(exponent, 255, float("nan"), power))


def _scale_order(weight_format: WeightFormat) -> list[int]:
    """Return the table that puts each lane's E8M0 scale in its low byte, or its e4m3 scale in an int16's high byte."""
    blocks = [run * _GROUP // weight_format.block_columns for run in P.word_runs()]
    if weight_format.scales == torch.uint8:
        return [byte & 0xFF for block in blocks for byte in (block, -1, -1, -1)]
    return [byte & 0xFF for block in blocks * 2 for byte in (-1, block)]


def _scales(weight: Matrix, row: weights.Row, column: V.Expr, order: V.Expr) -> V.Expr:
    count = _STEP * V.lanes() // weight.format.block_columns
    picked = P.pick_bytes(weight.stored_scale(row, column), count, order)
    if weight.format.scales == torch.uint8:
        return weights.e8m0_values(P.as_words(picked))
    fp16 = V.keep(weights.fp16_bits(P.as_halves(picked) >> V.halves(1), True))
    return P.from_fp16(fp16, fp16)[0]


@T.macro
def _multiply(tile: Tile, tokens: int) -> None:
    weight, lanes = tile.weight, V.lanes()
    doubled = elements.alloc_table([int(2 * value) & 0xFF for value in elements.nibble_values(E2M1)], "int8")
    order = V.keep(P.load_octets(elements.alloc_table(_scale_order(weight.format), "int8")[0], 2 * lanes))
    sums, groups = T.alloc_local((tokens,), V.FLOATS), T.alloc_local((tokens,), V.INTS)
    for r in T.serial(P.opaque(ROWS)):
        row = tile.row(r)
        for t in T.unroll(tokens):
            sums[t] = V.splat(0.0)
        for step in T.serial(tile.steps):
            column, place = step_column(weight.width, step, _STEP), V.keep(tile.place(0, step, _PREPARED))
            fetch_ahead(tile, r * tile.steps + step, 1, _STEP)
            for t in T.unroll(tokens):
                groups[t] = V.splat(0)
            for word in (0, 1):
                codes = V.keep(P.as_halves(P.load_words(weight.code(row, column), word)))
                for nibble in (0, 1):
                    nibbles = P.as_octets(V.shift_right_unsigned(codes, 4 * nibble) & V.halves(0x0F0F))
                    both = V.keep(P.as_halves(V.lookup(doubled[0], nibbles)))
                    for byte in (0, 1):
                        values = V.keep(both & V.halves(0xFF00) if byte else both << V.halves(8))
                        offset = (4 * word + 2 * nibble + byte) * (lanes // 2)
                        for t in T.unroll(tokens):
                            x = P.as_halves(P.load_octets(tile.prepared[place + t * tile.pitch + offset], 2 * lanes))
                            groups[t] = P.dot(values, x, groups[t])
            scales = V.keep(_scales(weight, row, column, order))
            for t in T.unroll(tokens):
                power = P.load_split(tile.prepared[place + t * tile.pitch + 4 * lanes])
                sums[t] = V.fma(V.to_floats(groups[t]) * power, scales, sums[t])
        for t in T.unroll(tokens):
            tile.sums[tile.token + t, tile.lane + r] = P.even_lanes(sums[t])
