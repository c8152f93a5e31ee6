"""The ways to fill the block and the panel of `tiles`, from a weight or from activations."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import weights
from cann_ops_tilelang.codec.cpu.weights import Matrix, Row
from cann_ops_tilelang.codec.weight_format import WeightFormat
from cann_ops_tilelang.linear.cpu.tiles import Slice, panel_rows

_ROWS_AHEAD = 12


@dataclass(frozen=True)
class Rows:
    """`count` rows of a matrix, from `first`."""

    matrix: Matrix
    first: V.Expr
    count: V.Expr
    factor_of: Callable[[V.Expr], V.Expr] | None = None
    """Gives a further scale for each row of the matrix."""

    def row(self, index: V.Expr) -> Row:
        """Past the last row, that one is repeated."""
        return self.matrix.row(self._clamped(index))

    def factor(self, index: V.Expr) -> V.Expr:
        return 1.0 if self.factor_of is None else self.factor_of(self._clamped(index))

    def _clamped(self, index: V.Expr) -> V.Expr:
        return V.keep(self.first + T.min(index, self.count - 1))


def activations(values: V.Buffer, dtype: torch.dtype, width: V.Expr, first: V.Expr, count: V.Expr) -> Rows:
    """Return some rows of a flat matrix of floats."""
    return Rows(weights.matrix(WeightFormat(dtype), values, None, 0, first + count, width), first, count)


def _bfloats(rows: Rows, values: V.Expr) -> V.Expr:
    """A code times a one-byte scale fits a bf16 exactly."""
    needs_rounding = rows.matrix.format.scales == torch.float32 or rows.factor_of is not None
    return V.round_to_bfloat(values) if needs_rounding else V.high_halves(V.bits(values))


@T.macro
def _words(rows: Rows, part: Slice, word: V.Expr, values: list[V.Expr]) -> V.Expr:
    """Return the words of one or two rows' vectors, where rows run along the depth."""
    if part.per_word == 1:
        return values[0]
    low, high = [V.keep(V.as_high_halves(_bfloats(rows, each))) for each in values]
    kept = [V.splat(-T.cast(2 * word + half < part.length, "int32")) for half in (0, 1)]
    return V.from_bits((V.shift_right_unsigned(low, 16) & kept[0]) | (high & kept[1]))


@T.macro
def fill_panel(rows: Rows, is_split: bool, part: Slice, top: V.Expr) -> None:
    """The rows run along i, and their columns along the depth."""
    lanes, height, matrix = V.lanes(), panel_rows(part.unit), rows.matrix
    for r in T.serial(height):
        row = rows.row(top + r)
        for d, count in V.spans(part.length, 2 * lanes):
            V.prefetch(matrix.code(row, part.start + d + height * matrix.width), 2 * lanes)
            for half, values in enumerate(weights.decode_pair(matrix, row, part.start + d, count, 1.0)):
                word = V.div(d + half * lanes, part.per_word)
                if part.per_word == 2:
                    P.store_halves(part.panel[r, word], _bfloats(rows, values))
                elif is_split:
                    P.store_split(part.panel[r, word], values)
                else:
                    V.store(part.panel[r, word], values, lanes)


@T.macro
def fill_panel_by_word(rows: Rows, left: V.Expr, part: Slice, top: V.Expr) -> None:
    """For the fp32 unit, do the work of `fill_panel_transposed` without turning. Each store runs into the next word."""
    lanes, matrix, column = V.lanes(), rows.matrix, V.keep(left + top)
    count = V.keep(T.min(lanes, matrix.width - column))
    for word in T.serial(part.words):
        row = rows.row(part.start + word)
        V.prefetch(matrix.code(row, column + 2 * lanes))
        if matrix.codes.dtype == "float32":
            P.store_split(part.panel[word, 0], P.load_split(matrix.code(row, column), 4 * count))
        else:
            V.store(part.panel[word, 0], V.load(matrix.code(row, column), count), lanes)


@T.macro
def fill_panel_transposed(rows: Rows, left: V.Expr, part: Slice, top: V.Expr) -> None:
    """The rows of activations run along the depth, and their columns from `left` along i."""
    lanes, matrix = V.lanes(), rows.matrix
    square, turned = T.alloc_local((lanes,), V.FLOATS), T.alloc_local((lanes,), V.FLOATS)
    column = V.keep(left + top)
    count = V.keep(T.min(lanes, matrix.width - column))
    for first, words in V.pieces(part.words, lanes):
        for offset in T.serial(words):
            own = [rows.row(part.start + (first + offset) * part.per_word + k) for k in (0, 1)[: part.per_word]]
            for row in own:
                V.prefetch(matrix.code(row, column + lanes))
            square[offset] = _words(
                rows, part, first + offset, [V.load(matrix.code(row, column), count) for row in own]
            )
        P.transpose(turned[0], square[0])
        for r in T.serial(panel_rows(part.unit)):
            P.store_split(part.panel[r, first], turned[P.split_place(r)])


@T.macro
def fill_block(rows: Rows, left: V.Expr, columns: V.Expr, part: Slice) -> None:
    """The rows run along the depth, and their `columns` from `left` along j."""
    lanes, matrix = V.lanes(), rows.matrix
    for word in T.serial(part.words):
        indices = [part.start + word * part.per_word + k for k in (0, 1)[: part.per_word]]
        own = [(rows.row(index), rows.factor(index)) for index in indices]
        for k, count in V.spans(columns, 2 * lanes):
            for row, _ in own:
                V.prefetch(matrix.code(row, left + k + _ROWS_AHEAD * matrix.width), 2 * lanes)
            pairs = [weights.decode_pair(matrix, row, left + k, count, factor) for row, factor in own]
            part.block[part.place(V.div(k, lanes), word)] = _words(rows, part, word, [pair[0] for pair in pairs])
            if count > lanes:
                part.block[part.place(V.div(k, lanes) + 1, word)] = _words(
                    rows, part, word, [pair[1] for pair in pairs]
                )


@T.macro
def fill_block_transposed(rows: Rows, part: Slice) -> None:
    """The rows of activations run along j, and their columns along the depth. Both count in split order."""
    lanes, matrix = V.lanes(), rows.matrix
    square = T.alloc_local((lanes,), V.FLOATS)
    for first, _ in V.pieces(rows.count, lanes):
        for d, count in V.spans(part.length, lanes * part.per_word):
            for r in T.serial(lanes):
                row = rows.row(first + r)
                V.prefetch(matrix.code(row, part.start + d + lanes * matrix.width), lanes * part.per_word)
                if part.per_word == 1:
                    square[r] = V.load(matrix.code(row, part.start + d), count)
                else:
                    square[r] = P.load_split(matrix.code(row, part.start + d), 2 * count)
            P.transpose(part.block[part.place(V.div(first, lanes), V.div(d, part.per_word))], square[0])
