"""The forward of sparse attention. A task is a group of one query's heads, and its softmax runs along the chunks."""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.cpu import chunks, tiles
from cann_ops_tilelang.attention.cpu import heads as rows_of
from cann_ops_tilelang.attention.cpu.chunks import CHUNK, HEAD_LANES, MOST_HEADS, Slots
from cann_ops_tilelang.attention.cpu.tiles import View
from cann_ops_tilelang.attention.operands import WIDEST_HEAD, Operands
from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.functions import decay
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call

_LARGEST = torch.finfo(torch.float32).max


def forward(call: Call, *, operands: Operands, out: Tensor, lse: Tensor) -> None:
    batch, tokens, heads, size = out.shape
    if queries := batch * tokens:
        group = chunks.group_size(queries, heads)
        attend(out.dtype)(
            queries * -(-heads // group),
            chunks.work(operands, queries),
            *chunks.arguments(operands),
            group,
            out,
            lse,
            cpu.should_stream(out, size * out.itemsize),
        )


@cpu.kernel
def attend(dtype: torch.dtype) -> V.PrimFunc:
    lanes, element = V.lanes(), V.storage(dtype)
    room = MOST_HEADS * tiles.pitch_of(WIDEST_HEAD, lanes)

    @T.prim_func
    def attend(
        task: T.int64,
        q: P.flat("q", element),
        kv: P.flat("kv", element),
        indices: P.flat("indices", "int32"),
        sinks: P.flat("sinks", "float32"),
        cos_sin: P.flat("cos_sin", "float32"),
        tokens: T.int64,
        heads: T.int64,
        size: T.int64,
        rows: T.int64,
        slots: T.int64,
        index_words: T.int64,
        has_sinks: T.int64,
        rotated: T.int64,
        scale: T.float32,
        norm_eps: T.float32,
        group: T.int64,
        out: P.flat("out", element),
        lse: P.flat("lse", "float32"),
        streams: T.int64,
    ) -> None:
        with T.Kernel(1):
            groups, pitch = V.keep(V.ceil_div(heads, group)), V.keep(tiles.pitch_of(size, lanes))
            query, top = V.keep(V.div(task, groups)), V.keep(V.mod(task, groups) * group)
            own, first_head = V.keep(T.min(group, heads - top)), V.keep(query * heads + top)
            form, row = rows_of.form_of(dtype, size, cos_sin, query, rotated, norm_eps), rows_of.new_row()
            chunk, scores = chunks.start(form, own), chunks.new_scores()
            queries = View(T.alloc_local((room,), "float32"), 0, pitch)
            sums = View(T.alloc_local((room,), "float32"), 0, pitch)
            weights = View(T.alloc_local((CHUNK * HEAD_LANES,), "float32"), 0, HEAD_LANES)
            peaks, totals = T.alloc_local((HEAD_LANES,), "float32"), T.alloc_local((HEAD_LANES,), "float32")
            factors = T.alloc_local((HEAD_LANES,), "float32")

            # A sink is the first score. Without one, the lowest number stands there until a key displaces it.
            for head in T.serial(HEAD_LANES):
                peaks[head] = -_LARGEST
                totals[head] = 1.0
            if has_sinks != 0:
                for head, count in V.pieces(own, lanes):
                    sink = V.minimum(_LARGEST, V.maximum(-_LARGEST, V.load(sinks[top + head], count)))
                    V.store(peaks[head], sink, lanes)
            for head in T.serial(own):
                rows_of.prepare_query(form, row, q, first_head + head, queries, head)
            rows_of.clear(form, queries, own, chunk.heads)
            rows_of.clear(form, sums, 0, chunk.heads)

            while chunk.next_slot[0] < slots:
                named = Slots(indices, V.keep(query * slots), slots, index_words)
                keys = chunks.advance(chunk, named, kv, V.keep(V.div(query, tokens) * rows))
                if keys > 0:
                    chunks.score(chunk, keys, queries, scores)
                    for head, _ in V.pieces(chunk.heads, lanes):
                        _soften(scores, keys, head, scale, weights, peaks, totals, factors)
                    chunks.add_weighted(chunk, keys, weights, factors, sums)

            for head in T.serial(own):
                rows_of.get(form, row, sums, head)
                rows_of.rotate(form, row, -1.0)
                rows_of.write(form, row, V.keep(1.0 / totals[head]), out, first_head + head, streams)
                lse[first_head + head] = peaks[head] + V.libm("logf", totals[head])

    return attend


@T.macro
def _soften(
    scores: V.Buffer,
    keys: V.Expr,
    head: V.Expr,
    scale: V.Expr,
    weights: View,
    peaks: V.Buffer,
    totals: V.Buffer,
    factors: V.Buffer,
) -> None:
    """For a vector of heads, give a chunk its weights, and find by what factor the earlier ones shrink."""
    lanes, v, running = V.lanes(), V.keep(V.div(head, V.lanes())), T.alloc_local((1,), V.FLOATS)
    earlier = V.keep(V.load(peaks[head], lanes))
    running[0] = earlier
    for key in T.serial(keys):
        running[0] = V.maximum(scores[key, v] * V.splat(scale), running[0])
    peak = V.keep(running[0])
    factor = V.keep(decay(earlier - peak))
    running[0] = V.load(totals[head], lanes) * factor
    for key in T.serial(keys):
        weight = V.keep(decay(scores[key, v] * V.splat(scale) - peak))
        running[0] = running[0] + weight
        V.store(weights.at(key, head), weight, lanes)
    V.store(peaks[head], peak, lanes)
    V.store(totals[head], running[0], lanes)
    V.store(factors[head], factor, lanes)
