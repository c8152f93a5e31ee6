"""The indexer's kernels: one transposes the keys, and for each slab of queries one scores them and one chooses."""

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.attention.cpu import tiles
from cann_ops_tilelang.attention.cpu.tiles import ROWS, View
from cann_ops_tilelang.attention.operands import WIDEST_HEAD
from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call

_SLAB_BYTES = 1 << 20
_TASK_KEYS = 256
_LOWEST, _HIGHEST = -(2**31), 2**31 - 1


def choose(call: Call, *, q: Tensor, weights: Tensor, keys: Tensor, counts: Tensor, indices: Tensor) -> None:
    (batch, tokens, heads, size), rows, k = q.shape, keys.shape[1], indices.shape[2]
    if not (queries := batch * tokens):
        return
    lanes = isa.current().lanes
    columns = tiles.strip_columns(lanes)
    strips, parts = max(-(-rows // columns), 1), max(-(-rows // _TASK_KEYS), 1)
    panels = call.empty((batch, strips, -(-size // lanes) * lanes, columns), torch.float32)
    transpose_keys(keys.dtype)(batch * strips, 2 * panels.nbytes, keys, rows, size, strips, panels)

    slab = min(max(_SLAB_BYTES // (4 * strips * columns), config.cpu_threads()), queries)
    ranks = call.empty((slab, strips * columns), torch.int32)
    q, weights, counts = q.contiguous(), weights.contiguous(), counts.contiguous()
    for first in range(0, queries, slab):
        count = min(slab, queries - first)
        common = counts, counts.itemsize // 4, k, first, strips, ranks
        work = count * rows * heads * size // 4
        rank_keys(q.dtype)(count * parts, work, *common, parts, q, weights, panels, tokens, heads, size)
        keep_best()(count, 32 * count * (rows + k), *common, indices)


@cpu.kernel
def transpose_keys(dtype: torch.dtype) -> V.PrimFunc:
    """A task is a strip's worth of keys. They come to lie along the lanes, in split order."""
    lanes, columns = V.lanes(), tiles.strip()

    @T.prim_func
    def transpose_keys(
        task: T.int64,
        keys: P.flat("keys", V.storage(dtype)),
        rows: T.int64,
        size: T.int64,
        strips: T.int64,
        panels: P.flat("panels", "float32"),
    ) -> None:
        with T.Kernel(1):
            sequence, top = V.keep(V.div(task, strips)), V.keep(V.mod(task, strips) * columns)
            panel = View(panels, V.keep(task * V.ceil_div(size, lanes) * lanes * columns), columns)
            square, turned = T.alloc_local((lanes,), V.FLOATS), T.alloc_local((lanes,), V.FLOATS)
            for offset, _ in V.pieces(columns, lanes):
                for d, count in V.pieces(size, lanes):
                    for lane in T.serial(lanes):
                        row = V.keep(top + offset + lane)
                        values = V.load(keys[(sequence * rows + row) * size + d], T.if_then_else(row < rows, count, 0))
                        square[P.split_place(lane)] = values
                    P.transpose(turned[0], square[0])
                    for lane in T.serial(lanes):
                        P.store_split(panel.at(d + lane, offset), turned[P.split_place(lane)])

    return transpose_keys


@cpu.kernel
def rank_keys(dtype: torch.dtype) -> V.PrimFunc:
    """A task is some keys of one query. Its scores become integers in the same order; unseen keys get the lowest."""
    lanes, columns = V.lanes(), tiles.strip()

    @T.prim_func
    def rank_keys(
        task: T.int64,
        counts: P.flat("counts", "int32"),
        count_words: T.int64,
        k: T.int64,
        first_query: T.int64,
        strips: T.int64,
        ranks: P.flat("ranks", "int32"),
        parts: T.int64,
        q: P.flat("q", V.storage(dtype)),
        weights: P.flat("weights", "float32"),
        panels: P.flat("panels", "float32"),
        tokens: T.int64,
        heads: T.int64,
        size: T.int64,
    ) -> None:
        with T.Kernel(1):
            place, start = V.keep(V.div(task, parts)), V.keep(V.mod(task, parts) * _TASK_KEYS)
            query = V.keep(first_query + place)
            seen = V.keep(T.cast(counts[query * count_words], "int64"))
            if seen > k and start < seen:
                own, depth = V.keep(T.min(_TASK_KEYS, seen - start)), V.keep(V.ceil_div(size, lanes) * lanes)
                left = View(T.alloc_local((ROWS * (WIDEST_HEAD + 16),), "float32"), 0, WIDEST_HEAD + 16)
                scores = T.alloc_local((_TASK_KEYS // lanes,), V.FLOATS)
                for v in T.serial(_TASK_KEYS // lanes):
                    scores[v] = V.splat(0.0)
                for top, count in V.pieces(heads, ROWS):
                    head = V.keep(query * heads + top)
                    for i in T.serial(ROWS):
                        for d, width in V.vectors(size):
                            V.store(left.at(i, d), V.load(q[(head + T.min(i, count - 1)) * size + d], width), lanes)
                    for key, _ in V.pieces(own, columns):
                        panel = V.keep((V.div(query, tokens) * strips * columns + start + key) * depth)
                        tile = tiles.zeros()
                        tiles.add_outer_products(tile, size, left, View(panels, panel, columns))
                        for i in T.unroll(ROWS):
                            if i < count:
                                for v, _ in enumerate(tiles.offsets()):
                                    at = V.div(key, lanes) + v
                                    scores[at] = V.fma(weights[head + i], V.maximum(0.0, tile[i, v]), scores[at])
                for key, count in V.pieces(own, lanes):
                    rank = V.if_less(V.lane_indices(), count, _rank(V.keep(scores[V.div(key, lanes)])), _LOWEST)
                    V.store(ranks[place * strips * columns + start + key], rank, lanes)

    return rank_keys


def _rank(score: V.Expr) -> V.Expr:
    """The bits of a negative float count downwards. Adding zero makes -0 equal to 0."""
    bits = V.bits(V.fma(score, 1.0, 0.0))
    return V.if_equal(score, score, bits ^ V.shift_right_unsigned(bits >> 31, 1), _HIGHEST)


@cpu.kernel
def keep_best() -> V.PrimFunc:
    """A task is one query. It finds the k-th highest rank a bit at a time, by counting those that reach a guess."""
    lanes = V.lanes()

    @T.prim_func
    def keep_best(
        place: T.int64,
        counts: P.flat("counts", "int32"),
        count_words: T.int64,
        k: T.int64,
        first_query: T.int64,
        strips: T.int64,
        ranks: P.flat("ranks", "int32"),
        indices: P.flat("indices", "int32"),
    ) -> None:
        with T.Kernel(1):
            query, first = V.keep(first_query + place), V.keep(place * strips * tiles.strip())
            seen = V.keep(T.cast(counts[query * count_words], "int64"))
            if seen <= k:
                for slot in T.serial(k):
                    indices[query * k + slot] = T.cast(T.if_then_else(slot < seen, slot, -1), "int32")
            else:
                # `above` is the count for the lowest guess that failed, which in the end is the bar plus one.
                bar, above, kept = (T.alloc_local((1,), "int64") for _ in "abk")
                reaching = T.alloc_local((1,), V.INTS)
                bar[0], above[0], kept[0] = _LOWEST, 0, 0
                for bit in T.serial(32):
                    guess = V.keep(bar[0] + (T.int64(1) << (31 - bit)))
                    reaching[0] = V.splat(0)
                    for v in T.serial(V.ceil_div(seen, lanes)):
                        some = V.bits(P.load_split(ranks[first + v * lanes]))
                        reaching[0] = reaching[0] + V.if_less(some, guess, 0, 1)
                    count = V.keep(T.cast(V.total(V.to_floats(reaching[0])), "int64"))
                    if count >= k:
                        bar[0] = guess
                    else:
                        above[0] = count
                for key in T.serial(seen):
                    rank = V.keep(T.cast(ranks[first + key], "int64"))
                    is_tied = V.keep(T.cast(rank == bar[0] and above[0] < k, "int64"))
                    if kept[0] < k:
                        indices[query * k + kept[0]] = T.cast(key, "int32")
                    above[0] = above[0] + is_tied
                    kept[0] = kept[0] + is_tied + T.cast(rank > bar[0], "int64")

    return keep_best
