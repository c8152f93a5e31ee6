"""A query's keys, a *chunk* at a time: gathering them, and their two products with a group of its heads.

All heads share the keys, so a query is a matrix product by itself. A chunk is copied once, as fp32, and then read from
the second-level cache. A thread takes neighbouring queries, which find most of a sliding window in its caches too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.attention.cpu import tiles
from cann_ops_tilelang.attention.cpu.heads import Form
from cann_ops_tilelang.attention.cpu.tiles import KEYS, ROWS, View
from cann_ops_tilelang.attention.operands import WIDEST_HEAD, Operands
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T

CHUNK = 72
MOST_HEADS = 48
"""Of a group. At a head size of 512, the backward's three matrices and a chunk then fit in 512 KiB."""
HEAD_LANES = 64
"""`MOST_HEADS` in whole vectors."""


def group_size(queries: int, heads: int) -> int:
    """Return how many heads a task takes. With few queries, the threads share each one's heads."""
    groups = max(-(-heads // MOST_HEADS), config.cpu_threads() // queries)
    return -(-heads // (groups * ROWS)) * ROWS


def arguments(operands: Operands) -> tuple[Tensor | float | None, ...]:
    """Return the kernels' common arguments, from `q` to `norm_eps`."""
    q, kv, indices, sinks, cos_sin, scale, norm_eps = operands
    sizes = *q.shape[1:], kv.shape[1], indices.shape[2], indices.itemsize // 4
    options = sinks is not None, 0 if cos_sin is None else cos_sin.shape[2]
    return q, kv, indices, sinks, cos_sin, *sizes, *options, scale, -1.0 if norm_eps is None else norm_eps


def work(operands: Operands, queries: int) -> int:
    """Return the traffic in bytes that takes about as long as the forward of some queries."""
    _, _, heads, size = operands.q.shape
    return queries * heads * size * (operands.indices.shape[2] + 16) // 2


@dataclass(frozen=True)
class Slots:
    """One query's indices, as 32-bit words of which each has `words`."""

    indices: V.Buffer
    first: V.Expr
    count: V.Expr
    words: V.Expr


@dataclass(frozen=True)
class Chunk:
    """Keys in the order of their slots. It holds the first strip of each, then the second, and so on."""

    form: Form
    values: V.Buffer
    rows: V.Buffer
    """Where in `kv` each came from."""
    next_slot: V.Buffer
    partials: V.Buffer
    heads: V.Expr
    """Of the group, rounded up to whole tiles."""

    @property
    def strip_pitch(self) -> int:
        return CHUNK * tiles.strip() + 16

    def strip(self, index: V.Expr) -> View:
        return View(self.values, V.keep(index * self.strip_pitch), tiles.strip())

    def at(self, key: V.Expr, column: V.Expr) -> V.Expr:
        width = tiles.strip()
        return self.values[V.div(column, width) * self.strip_pitch + key * width + V.mod(column, width)]


@T.macro
def start(form: Form, heads: V.Expr) -> Chunk:
    """Return a chunk that stands before a query's first slot."""
    values = T.alloc_local((WIDEST_HEAD // tiles.strip() * (CHUNK * tiles.strip() + 16),), "float32")
    rows, next_slot = T.alloc_local((CHUNK + 1,), "int64"), T.alloc_local((1,), "int64")
    partials, padded = T.alloc_local((KEYS, HEAD_LANES), V.FLOATS), V.keep(V.ceil_div(heads, ROWS) * ROWS)
    next_slot[0] = 0
    for j in T.serial(KEYS):
        for head in T.serial(padded, V.ceil_div(padded, V.lanes()) * V.lanes()):
            partials[j, head] = V.splat(0.0)
    return Chunk(form, values, rows, next_slot, partials, padded)


@T.macro
def advance(chunk: Chunk, slots: Slots, kv: V.Buffer, first_row: V.Expr) -> V.Expr:
    """Gather the next keys, and return how many there are. `first_row` is that of the query's sequence."""
    size, found = chunk.form.size, T.alloc_local((1,), "int64")
    found[0] = 0
    while chunk.next_slot[0] < slots.count and found[0] < CHUNK:
        word = V.keep((slots.first + chunk.next_slot[0]) * slots.words)
        chunk.rows[found[0]] = first_row + slots.indices[word]
        found[0] = found[0] + T.cast(slots.indices[word + slots.words - 1] >= 0, "int64")
        chunk.next_slot[0] = chunk.next_slot[0] + 1
    count = V.keep(found[0])
    # A tile's spare keys repeat the last, since what the stack held might be slow to multiply.
    for key in T.serial(V.ceil_div(count, KEYS) * KEYS):
        source = V.keep(chunk.rows[T.min(key, count - 1)] * size)
        ahead = V.keep(chunk.rows[T.min(key + 2, count - 1)] * size)
        for v in T.serial(V.div(size, V.lanes()), chunk.form.vectors):
            P.store_split(chunk.at(key, v * V.lanes()), V.splat(0.0))
        for d, columns in V.vectors(size):
            V.prefetch(kv[ahead + d])
            P.store_split(chunk.at(key, d), _as_held(chunk.form, kv[source + d], columns))
    return count


def _as_held(form: Form, first: V.Expr, count: V.Expr) -> V.Expr:
    return P.load_split(first, 4 * count) if form.dtype == torch.float32 else V.load(first, count)


def new_scores() -> V.Buffer:
    """Allocate vectors over the heads, for each key."""
    return T.alloc_local((CHUNK, HEAD_LANES // V.lanes()), V.FLOATS)


@T.macro
def score(chunk: Chunk, count: V.Expr, heads: View, scores: V.Buffer) -> None:
    """Take the product of each key with each row of `heads`."""
    for first, keys in V.pieces(count, KEYS):
        tiles.dots(
            chunk.partials, chunk.form.strips, heads, chunk.heads, chunk.strip(0).moved(first), chunk.strip_pitch
        )
        for j in T.serial(keys):
            for v in T.serial(V.ceil_div(chunk.heads, V.lanes())):
                scores[first + j, v] = P.even_totals(chunk.partials[j, v * V.lanes()])


@T.macro
def add_weighted(chunk: Chunk, count: V.Expr, weights: View, factors: V.Buffer | None, sums: View) -> None:
    """Add to each head's row of `sums` the keys times `weights[key, head]`, after multiplying it by its factor."""
    for s in T.serial(chunk.form.strips):
        keys = chunk.strip(s)
        for top, _ in V.pieces(chunk.heads, ROWS):
            own, tile = sums.moved(top, s * tiles.strip()), tiles.zeros()
            tiles.add_outer_products(tile, count, weights.transposed().moved(top), keys)
            for i in T.unroll(ROWS):
                for v, offset in enumerate(tiles.offsets()):
                    factor = 1.0 if factors is None else factors[top + i]
                    P.store_split(own.at(i, offset), V.fma(factor, P.load_split(own.at(i, offset)), tile[i, v]))
