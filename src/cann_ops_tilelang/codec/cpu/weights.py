"""Decoding weights for a product, straight from a checkpoint's layout.

A product decodes far more than it writes, so these steps are shorter than those of `decoding`. They give fp32 values
that are too small by the format's `unit`, which the product makes up for once, in its sums.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import elements
from cann_ops_tilelang.codec.formats import E2M1, E4M3_IN_FP32
from cann_ops_tilelang.codec.weight_format import WeightFormat

E4M3_UNIT = 256.0
"""An e4m3 code's fields, moved into those of an fp16, give its value over this. Subnormal codes need no more."""

_SMALLEST_E8M0 = 0x00400000  # 2^-127, which is subnormal


def unit(weight_format: WeightFormat) -> float:
    """Return the factor that the decoded values lack."""
    return E4M3_UNIT if weight_format.is_e4m3 else 1.0


def code_storage(weight_format: WeightFormat) -> str:
    return "uint8" if weight_format.is_e2m1 else V.storage(weight_format.codes)


@dataclass(frozen=True)
class Row:
    """Where one row's codes and scales begin."""

    codes: V.Expr
    scales: V.Expr


@dataclass(frozen=True)
class Matrix:
    """One of a stack of weights `(height, width)`, whose codes and scales are flat buffers."""

    format: WeightFormat
    codes: V.Buffer
    scales: V.Buffer
    index: V.Expr
    height: V.Expr
    width: V.Expr
    scale_values: V.Buffer
    """The value of each one-byte scale."""
    nibble_bytes: list[V.Buffer]
    """The low and the high byte of each e2m1 code's bf16."""

    def row(self, n: V.Expr) -> Row:
        down, across = self.format.block_rows, self.format.block_columns
        block_row = self.index * V.ceil_div(self.height, down) + V.div(n, down)
        first = V.div((self.index * self.height + n) * self.width, 2 if self.format.is_e2m1 else 1)
        return Row(V.keep(first), V.keep(block_row * V.ceil_div(self.width, across)))

    def code(self, row: Row, column: V.Expr) -> V.Expr:
        """Return the element of `codes` that holds a code."""
        return self.codes[row.codes + V.div(column, 2 if self.format.is_e2m1 else 1)]

    def stored_scale(self, row: Row, column: V.Expr) -> V.Expr:
        return self.scales[row.scales + V.div(column, self.format.block_columns)]

    def scale(self, row: Row, column: V.Expr) -> V.Expr:
        stored = self.stored_scale(row, column)
        return stored if self.scale_values is None else self.scale_values[T.cast(stored, "int64")]


def matrix(
    weight_format: WeightFormat, codes: V.Buffer, scales: V.Buffer, index: V.Expr, height: V.Expr, width: V.Expr
) -> Matrix:
    """Prepare to read a weight, once a task. The compiler drops the tables that a kernel does not use."""
    values = _scale_table(weight_format.scales) if weight_format.scale_storage == "uint8" else None
    bfloats = [V.float_bits(value) >> 16 for value in elements.nibble_values(E2M1)] if weight_format.is_e2m1 else []
    tables = [elements.alloc_table([each >> shift & 0xFF for each in bfloats], "int8") for shift in (0, 8) if bfloats]
    return Matrix(weight_format, codes, scales, index, height, width, values, tables)


@T.macro
def _scale_table(dtype: torch.dtype) -> V.Buffer:
    lanes = V.lanes()
    table = T.alloc_local((256,), "float32")
    for vector in T.serial(256 // lanes):
        codes = V.lane_indices() + V.splat(vector * lanes)
        if dtype == torch.uint8:
            V.store(table[vector * lanes], e8m0_values(codes), lanes)
        else:
            value = V.from_bits(((codes & 0x7F) << 20) | ((codes >> 7) << 31)) * V.splat(1 / E4M3_IN_FP32)
            V.store(table[vector * lanes], V.if_equal(codes & 0x7F, 0x7F, math.nan, value), lanes)
    return table


@T.macro
def e8m0_values(codes: V.Expr) -> V.Expr:
    """Return the values of E8M0 codes in int32 lanes."""
    value = V.keep(V.from_bits(V.maximum(codes << 23, _SMALLEST_E8M0)))
    return V.fma(value, 0.0, value)  # code 255 has the bits of infinity, and means NaN


@T.macro
def fp16_bits(shifted: V.Expr, keeps_nan: bool) -> V.Expr:
    """Return the fp16 bits of signed e4m3 codes that were shifted left by 7. Unless it is kept, NaN becomes 480."""
    finite = V.keep(shifted & V.halves(0xBF80))
    # Only in a NaN do all fields overflow into the exponent's spare bit.
    return finite | ((finite + V.halves(0x80)) & V.halves(0x4000)) if keeps_nan else finite


def e4m3_pair(codes: V.Expr, keeps_nan: bool) -> list[V.Expr]:
    """Return the pair of vectors of the e4m3 codes that `P.load_octets` gave."""
    evens, odds = P.shifted_even_octets(codes, 7), P.as_halves(codes) >> V.halves(1)
    return P.from_fp16(V.keep(fp16_bits(evens, keeps_nan)), V.keep(fp16_bits(odds, keeps_nan)))


def tiny_e4m3_pair(codes: V.Expr) -> list[V.Expr]:
    """Return the even and the odd of those codes times `E4M3_IN_FP32`, with 480 for NaN.

    This takes no conversion, but a subnormal code gives a subnormal fp32.
    """
    shifted = P.shifted_even_octets(codes, 4), P.as_halves(codes) >> V.halves(4)
    return [V.keep(V.from_bits(V.as_high_halves(each & V.halves(0x87F0)))) for each in shifted]


def decode_pair(weight: Matrix, row: Row, column: V.Expr, count: V.Expr, factor: V.Expr) -> list[V.Expr]:
    """Return `count` scaled weights times `factor` in a pair of vectors. Zeros follow, unless a scale is not finite.

    `column` is a multiple of a pair's length. A plain weight takes no factor.
    """
    lanes, first = V.lanes(), weight.code(row, column)
    if weight.format.scales is None:
        return [V.load(first, count), V.load(weight.code(row, column + lanes), count - lanes)]
    if weight.format.is_e4m3:
        values = e4m3_pair(V.keep(P.load_octets(first, count)), keeps_nan=True)
    else:
        nibbles = V.keep(V.load_nibble_pair(first, count))
        low, high = (V.keep(V.lookup(table[0], nibbles)) for table in weight.nibble_bytes)
        values = [V.from_bits(V.as_high_halves(bfloats)) for bfloats in V.unpack(low, high)]
    is_whole = isinstance(count, int)
    scales = [_scale_vector(weight, row, column + half * lanes, is_whole, factor) for half in (0, 1)]
    return [value * scale for value, scale in zip(values, scales, strict=True)]


def _scale_at(weight: Matrix, row: Row, column: V.Expr, is_inside: bool, factor: V.Expr, lane: V.Expr) -> V.Expr:
    return weight.scale(row, column + lane if is_inside else T.min(column + lane, weight.width - 1)) * factor


@T.macro
def _scale_vector(weight: Matrix, row: Row, column: V.Expr, is_inside: bool, factor: V.Expr) -> V.Expr:
    lanes, block = V.lanes(), weight.format.block_columns
    scale = partial(_scale_at, weight, row, column, is_inside, factor)
    if block % lanes == 0:
        return V.splat(scale(0))
    if 2 * block == lanes:
        return V.if_less(V.lane_indices(), block, scale(0), scale(block))
    spread = T.alloc_local((lanes,), "float32")
    for lane in T.serial(lanes):
        spread[lane] = scale(lane)
    return V.keep(V.load(spread[0], lanes))
