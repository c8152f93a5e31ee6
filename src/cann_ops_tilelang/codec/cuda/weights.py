"""Reading the operands of a product for the tensor cores, straight from a checkpoint's layout.

A thread fetches a *run* of neighbours in a row, and later decodes it an *octet* of eight at a time. An fp32 value
becomes three bf16 *pieces* that add up to it. Activations are read as a plain weight is.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.cuda.tensor_cores import OCTET, PIECES, WORDS, cut, pack_of
from cann_ops_tilelang.codec.cuda import elements, scales
from cann_ops_tilelang.codec.cuda.variants import Scales
from cann_ops_tilelang.codec.formats import E2M1, E4M3
from cann_ops_tilelang.codec.weight_format import WHOLE, WeightFormat


class Reading(NamedTuple):
    """How a kernel reads its operands."""

    dtype: torch.dtype
    """What the values are rounded to."""
    run: int
    is_ragged: bool
    """Whether a row may end inside a run. Then each element is loaded by itself."""

    @property
    def pieces(self) -> int:
        return PIECES if self.dtype == torch.float32 else 1

    @property
    def piece_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == torch.float32 else self.dtype


@dataclass(frozen=True)
class TensorScale:
    """The further factors of one weight's rows. With no parts there is none."""

    values: C.Buffer
    first: C.Expr
    parts: C.Expr
    part_rows: C.Expr

    def of(self, row: C.Expr) -> C.Expr:
        part = C.keep(T.truncdiv(row, self.part_rows))  # as part of an index, this division would have 64 bits
        return T.if_then_else(self.parts > 0, self.values[self.first + part], 1.0)


@dataclass(frozen=True)
class Matrix:
    """`height` rows from the row `top` on, in a flat buffer whose rows have `width` elements."""

    format: WeightFormat
    reading: Reading
    items: C.Buffer
    """Values, or the bytes of codes."""
    top: C.Expr
    height: C.Expr
    width: C.Expr
    scales: C.Buffer = None
    index: C.Expr = 0
    """The weight's place in its stack."""
    tensor_scale: TensorScale | None = None
    """If the decoded values are to include it."""

    @property
    def per_item(self) -> int:
        return 2 if self.format.is_e2m1 else 1

    @property
    def span(self) -> int:
        """How many neighbours in a run share a scale."""
        return math.gcd(self.format.block_columns, self.reading.run)

    @property
    def needs_no_decoding(self) -> bool:
        return self.format.codes == self.reading.dtype and self.reading.pieces == 1

    def offset(self, row: C.Expr, column: C.Expr, unit: int = 1) -> C.Expr:
        """Return the place of an element, in units that divide the width and the column."""
        return flat_index(self.top + row, T.truncdiv(self.width, unit), T.truncdiv(column, unit))

    def scale_entry(self, row: C.Expr, column: C.Expr) -> C.Expr:
        """Return the scale of an element for `scales.expand`. This does not wait for the load."""
        i, down = _block(row, self.height, self.format.block_rows)
        j, across = _block(column, self.width, self.format.block_columns)
        entry = self.scales[flat_index(self.index * down + i, across, j)]
        return C.bits(entry) if self.scales.dtype == "float32" else T.cast(entry, "uint32")


@dataclass(frozen=True)
class Runs:
    """The registers that hold `count` fetched runs of a matrix."""

    matrix: Matrix
    items: C.Buffer
    entries: C.Buffer
    factors: C.Buffer


def flat_index(row: C.Expr, width: C.Expr, column: C.Expr) -> C.Expr:
    """Return a 64-bit index of 32-bit parts. TileLang would widen their formulas too, which costs many registers."""
    row, width, column = (C.wide(C.keep(T.cast(each, "int32"))) for each in (row, width, column))
    return C.keep(row * width + column)


def _block(position: C.Expr, size: C.Expr, block: int) -> tuple[C.Expr, C.Expr]:
    """Return the block of a row or a column, and the count of those blocks."""
    return (0, 1) if block == WHOLE else (T.truncdiv(position, block), T.truncdiv(size - 1, block) + 1)


def allocate(matrix: Matrix, count: int) -> Runs:
    values = count * matrix.reading.run
    items = T.alloc_local((values // matrix.per_item,), C.element(matrix.format.item))
    return Runs(matrix, items, T.alloc_local((values // matrix.span,), "uint32"), C.floats(count))


@T.macro
def fetch(runs: Runs, slot: C.Expr, row: C.Expr, column: C.Expr) -> None:
    """Start the loads of the run at `column`, a multiple of its length. Outside the matrix it is zeros."""
    matrix, run = runs.matrix, runs.matrix.reading.run
    items, entries = run // matrix.per_item, run // matrix.span
    pack = min(items, pack_of(runs.items))
    words = run * matrix.format.bits // 32
    for i in T.unroll(words):
        C.words(runs.items)[slot * words + i] = T.uint32(0)
    for i in T.unroll(entries):
        runs.entries[slot * entries + i] = T.uint32(0)
    runs.factors[slot] = 1.0
    if row < matrix.height and column < matrix.width:
        if matrix.reading.is_ragged:
            first = matrix.offset(row, column, matrix.per_item)
            for i in T.unroll(items):
                if column + i * matrix.per_item < matrix.width:
                    runs.items[slot * items + i] = matrix.items[first + i]
        else:
            number = matrix.offset(row, column, run)
            for i in T.unroll(items // pack):
                C.move(runs.items[slot * items + i * pack], matrix.items[number * items + i * pack], pack)
        if not matrix.format.is_plain:
            for i in T.unroll(entries):
                own = T.min(column + i * matrix.span, matrix.width - 1)
                runs.entries[slot * entries + i] = matrix.scale_entry(row, own)
        if matrix.tensor_scale is not None:
            runs.factors[slot] = matrix.tensor_scale.of(row)


@T.macro
def decode(runs: Runs, slot: C.Expr, octet: C.Expr) -> C.Buffer:
    """Return `WORDS` words for each piece of an octet, the largest piece first."""
    matrix, reading = runs.matrix, runs.matrix.reading
    first = slot * reading.run + octet * OCTET
    words = T.alloc_local((reading.pieces * WORDS,), "uint32")
    if matrix.needs_no_decoding:
        for i in T.unroll(WORDS):
            words[i] = C.words(runs.items)[first // 2 + i]
    elif matrix.format.is_e2m1 and reading.dtype == torch.bfloat16 and matrix.tensor_scale is None:
        _decode_pairs(words, C.words(runs.items)[first // OCTET], _scale(runs, first))
    else:
        values = C.floats(OCTET)
        if matrix.format.is_plain:
            C.move(values[0], runs.items[first], OCTET)
        else:
            elements.decode(values, runs.items, first // matrix.per_item, E2M1 if matrix.format.is_e2m1 else E4M3)
            for i in T.unroll(OCTET):
                scale = _scale(runs, first + i)
                values[i] *= scale if matrix.tensor_scale is None else scale * runs.factors[slot]
        if reading.pieces == 1:
            C.move(T.view(words, (OCTET,), C.element(reading.dtype))[0], values[0], OCTET)
        else:
            cut(words, 0, values, 0)
    return words


def _scale(runs: Runs, position: C.Expr) -> C.Expr:
    dtype = runs.matrix.format.scales
    kind = Scales(4 if dtype == torch.uint8 else 1, by_column=False, mx=True, is_e4m3=dtype == torch.float8_e4m3fn)
    return C.from_bits(scales.expand(runs.entries[position // runs.matrix.span], kind))


@T.macro
def _decode_pairs(words: C.Buffer, codes: C.Expr, scale: C.Expr) -> None:
    """Decode e2m1 two at a time in bf16, which holds the scale and its product with any code."""
    scale_pair = C.keep(C.pick_bytes(C.bits(scale), T.uint32(0), T.uint32(0x3232)))
    for i in T.unroll(WORDS):
        byte = C.pick_bytes(codes, T.uint32(0), T.cast(0x4440 + i, "uint32"))
        nibbles = byte * T.uint32(0x1001) & T.uint32(0x000F000F)
        # One copy of a code has its sign in bf16's, and one its other fields. That gives its value over 2^126.
        tiny = nibbles * T.uint32(0x1040) & T.uint32(0x81C081C0)
        words[i] = _multiply_pairs(_multiply_pairs(tiny, T.uint32(0x7E807E80)), scale_pair)


def _multiply_pairs(a: C.Expr, b: C.Expr) -> C.Expr:
    return T.reinterpret(T.mul2(T.reinterpret(a, "bfloat16x2"), T.reinterpret(b, "bfloat16x2")), "uint32")
