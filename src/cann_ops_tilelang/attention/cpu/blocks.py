"""The steps of attention over spans, for one head's *block* of queries and a block of keys.

Queries lie along the lanes, so that a softmax needs no step across them, and keys and values are broadcast as they
are. A *panel* is such a transposed matrix: its first strip of queries for every row, then the second, and so on.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from cann_ops_tilelang.attention.cpu import tiles
from cann_ops_tilelang.attention.cpu.tiles import ROWS, View
from cann_ops_tilelang.attention.operands import WIDEST_SPAN_HEAD, SpanOperands
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T

QUERIES, KEYS = 128, 72
_PANEL_ROWS = WIDEST_SPAN_HEAD + 33  # with room for whole tiles and whole vectors


def arguments(operands: SpanOperands) -> tuple[Tensor | float, ...]:
    """Return the kernels' common arguments, from `q` to `scale`."""
    return *map(adjacent, operands[:3]), operands.spans, operands.scale


def adjacent(tensor: Tensor) -> Tensor:
    """Return a tensor whose last stride is 1."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def work(operands: SpanOperands) -> int:
    """Return the traffic in bytes that takes about as long as the forward."""
    return operands.q.numel() * (operands.k.shape[1] + 16) // 4


def declare(name: str, dtype: torch.dtype) -> V.Buffer:
    """Declare a tensor `(batch, tokens, heads, size)` whose rows may lie anywhere."""
    strides = V.sizes(*(f"{name}_stride_{axis}" for axis in "bth"))
    return T.StridedTensor(V.sizes(*(f"{name}_{axis}" for axis in "bthd")), (*strides, 1), V.storage(dtype))


@dataclass(frozen=True)
class Rows:
    """`count` tokens of one head, from `first`."""

    tensor: V.Buffer
    sequence: V.Expr
    head: V.Expr
    first: V.Expr
    count: V.Expr

    @property
    def size(self) -> V.Expr:
        return self.tensor.shape[3]

    def at(self, row: V.Expr, column: V.Expr) -> V.Expr:
        return self.tensor[self.sequence, self.first + row, self.head, column]


@dataclass(frozen=True)
class Panel:
    """Rows of `QUERIES` columns."""

    values: V.Buffer
    rows: int

    def strip(self, column: V.Expr) -> View:
        """Return the matrix that starts at a column, and ends with its strip."""
        width = tiles.strip()
        return View(self.values, V.keep(V.div(column, width) * (self.rows * width) + V.mod(column, width)), width)


def new_panel(rows: int = _PANEL_ROWS) -> Panel:
    """Allocate a panel, by default for the columns of a head."""
    return Panel(T.alloc_local((rows * QUERIES,), "float32"), rows)


def new_matrix(rows: int, size: V.Expr) -> View:
    """Allocate rows of a head that are not transposed."""
    most = tiles.pitch_of(WIDEST_SPAN_HEAD, V.lanes())
    return View(T.alloc_local((rows * most,), "float32"), 0, V.keep(tiles.pitch_of(size, V.lanes())))


@T.macro
def clear(matrix: View, rows: V.Expr) -> None:
    """Zero some rows, with the gaps between them."""
    for index in T.serial(V.ceil_div(rows * matrix.down, V.lanes())):
        P.store_split(matrix.at(0, index * V.lanes()), V.splat(0.0))


@T.macro
def copy_rows(rows: Rows, matrix: View) -> None:
    """Fill a matrix, whose gaps stay zero."""
    for row in T.serial(rows.count):
        for d, count in V.vectors(rows.size):
            V.prefetch(rows.at(row + 8, d))
            if rows.tensor.dtype == "float32":
                P.store_split(matrix.at(row, d), P.load_split(rows.at(row, d), 4 * count))
            else:
                V.store(matrix.at(row, d), V.load(rows.at(row, d), count), V.lanes())


@T.macro
def transpose_in(rows: Rows, columns: V.Expr, factor: V.Expr, panel: Panel) -> None:
    """Fill `columns` of a panel with the rows times a factor, and then zeros."""
    lanes = V.lanes()
    square, turned = T.alloc_local((lanes,), V.FLOATS), T.alloc_local((lanes,), V.FLOATS)
    for top, _ in V.pieces(columns, lanes):
        strip = panel.strip(top)
        for d, count in V.pieces(rows.size, lanes):
            for lane in T.serial(lanes):
                square[lane] = V.splat(0.0)
                if top + lane < rows.count:
                    square[lane] = V.load(rows.at(top + lane, d), count) * V.splat(factor)
            P.transpose(turned[0], square[0])
            for lane in T.serial(lanes):
                P.store_split(strip.at(d + lane, 0), turned[P.split_place(lane)])


@T.macro
def transpose_out(panel: Panel, factors: V.Buffer, rows: Rows) -> None:
    """Write a panel's columns, each times its factor."""
    lanes = V.lanes()
    square, turned = T.alloc_local((lanes,), V.FLOATS), T.alloc_local((lanes,), V.FLOATS)
    for top, queries in V.pieces(rows.count, lanes):
        strip = panel.strip(top)
        for d, count in V.pieces(rows.size, lanes):
            for lane in T.serial(lanes):
                square[P.split_place(lane)] = P.load_split(strip.at(d + lane, 0))
            P.transpose(turned[0], square[0])
            for lane in T.serial(queries):
                V.store(rows.at(top + lane, d), turned[lane] * V.splat(factors[top + lane]), count)


@dataclass(frozen=True)
class Spans:
    """Those of a block of queries, which has `columns` in whole strips."""

    columns: V.Expr
    firsts: V.Buffer
    ends: V.Buffer
    start: V.Expr
    """Of the first block of keys. These lie alike for all queries, so that none's result depends on its neighbours."""
    end: V.Expr
    common: tuple[V.Expr, V.Expr]
    """The span of the keys that all see."""


@T.macro
def read_spans(spans: V.Buffer, first_query: V.Expr, count: V.Expr) -> Spans:
    """The spare columns repeat the last query's."""
    firsts, ends = T.alloc_local((QUERIES,), "int32"), T.alloc_local((QUERIES,), "int32")
    columns, bounds = V.keep(V.ceil_div(count, tiles.strip()) * tiles.strip()), T.alloc_local((4,), "int32")
    bounds[0], bounds[1], bounds[2], bounds[3] = 2**31 - 1, 0, 0, 2**31 - 1
    for column in T.serial(columns):
        query = V.keep(first_query + T.min(column, count - 1))
        firsts[column], ends[column] = spans[2 * query], spans[2 * query + 1]
        bounds[2], bounds[3] = T.max(bounds[2], firsts[column]), T.min(bounds[3], ends[column])
        if firsts[column] < ends[column]:
            bounds[0], bounds[1] = T.min(bounds[0], firsts[column]), T.max(bounds[1], ends[column])
    lowest, end, latest, earliest = [V.keep(T.cast(bounds[index], "int64")) for index in (0, 1, 2, 3)]
    return Spans(columns, firsts, ends, V.keep(V.div(T.min(lowest, end), KEYS) * KEYS), end, (latest, earliest))


@T.macro
def score(keys: View, count: V.Expr, depth: V.Expr, panel: Panel, column: V.Expr, scores: Panel) -> None:
    """Fill one strip of `scores` with the products of the keys and a panel."""
    right, result = panel.strip(column), scores.strip(column)
    for top, _ in V.pieces(count, ROWS):
        tile = tiles.zeros()
        tiles.add_outer_products(tile, depth, keys.moved(top), right)
        for i in T.unroll(ROWS):
            for v, offset in enumerate(tiles.offsets()):
                P.store_split(result.at(top + i, offset), tile[i, v])


@T.macro
def hide(spans: Spans, first_key: V.Expr, count: V.Expr, column: V.Expr, scores: View) -> None:
    """In one vector of queries, make the scores of unseen keys minus infinity."""
    if first_key < spans.common[0] or first_key + count > spans.common[1]:
        first, end = [V.keep(V.bits(P.load_split(each[column]))) for each in (spans.firsts, spans.ends)]
        for key in T.serial(count):
            own = V.if_less(first_key + key, end, P.load_split(scores.at(key, 0)), -torch.inf)
            P.store_split(scores.at(key, 0), V.if_less(first_key + key, first, -torch.inf, own))


@T.macro
def add_weighted(
    keys: View, count: V.Expr, size: V.Expr, weights: Panel, column: V.Expr, factors: V.Buffer | None, sums: Panel
) -> None:
    """Add to one strip of `sums` the keys or values under their weights, after scaling each column by its factor."""
    right, result = weights.strip(column), sums.strip(column)
    for top, _ in V.pieces(size, ROWS):
        tile = tiles.zeros()
        tiles.add_outer_products(tile, count, keys.transposed().moved(top), right)
        for i in T.unroll(ROWS):
            for v, offset in enumerate(tiles.offsets()):
                factor = 1.0 if factors is None else P.load_split(factors[column + offset])
                P.store_split(
                    result.at(top + i, offset), V.fma(factor, P.load_split(result.at(top + i, offset)), tile[i, v])
                )


@T.macro
def clear_panel(panel: Panel, columns: V.Expr, size: V.Expr) -> None:
    """Zero the rows that tiles and transpositions touch, for a head of this size."""
    for column, _ in V.pieces(columns, tiles.strip()):
        clear(panel.strip(column), size + V.lanes())
