"""The forward of attention over spans. A task is one head's block of queries, and its softmax runs along the keys."""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.cpu import blocks, tiles
from cann_ops_tilelang.attention.cpu.blocks import KEYS, QUERIES, Rows
from cann_ops_tilelang.attention.cpu.tiles import View
from cann_ops_tilelang.attention.operands import SpanOperands
from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.functions import decay
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call

_LOWEST = torch.finfo(torch.float32).min


def forward(call: Call, *, operands: SpanOperands, out: Tensor, lse: Tensor) -> None:
    batch, tokens, heads, _ = out.shape
    if out.numel():
        tasks = batch * heads * -(-tokens // QUERIES)
        attend_to_spans(out.dtype)(tasks, blocks.work(operands), *blocks.arguments(operands), out, lse)


@cpu.kernel
def attend_to_spans(dtype: torch.dtype) -> V.PrimFunc:
    @T.prim_func
    def attend_to_spans(
        task: T.int64,
        q: blocks.declare("q", dtype),
        k: blocks.declare("k", dtype),
        v: blocks.declare("v", dtype),
        spans: P.flat("spans", "int32"),
        scale: T.float32,
        out: blocks.declare("out", dtype),
        lse: P.flat("lse", "float32"),
    ) -> None:
        with T.Kernel(1):
            (_, tokens, heads, size), value_size = q.shape, v.shape[3]
            parts = V.keep(V.ceil_div(tokens, QUERIES))
            # Late queries see the most keys, so they go first.
            top, head = V.keep((parts - 1 - V.mod(task, parts)) * QUERIES), V.keep(V.mod(V.div(task, parts), heads))
            sequence, key_head = V.keep(V.div(task, parts * heads)), V.keep(V.div(head * k.shape[2], heads))
            count, first_query = V.keep(T.min(QUERIES, tokens - top)), V.keep(sequence * tokens + top)
            seen = blocks.read_spans(spans, first_query, count)
            queries, sums, scores = blocks.new_panel(), blocks.new_panel(), blocks.new_panel(KEYS)
            keys, values = blocks.new_matrix(KEYS + 1, size), blocks.new_matrix(KEYS + 1, value_size)
            peaks, totals, factors = [T.alloc_local((QUERIES,), "float32") for _ in "ptf"]

            blocks.transpose_in(Rows(q, sequence, head, top, count), seen.columns, scale, queries)
            blocks.clear_panel(sums, seen.columns, value_size)
            for matrix in (keys, values):
                blocks.clear(matrix, KEYS)
            for column in T.serial(QUERIES):
                peaks[column], totals[column] = _LOWEST, 1.0

            for offset, own in V.pieces(seen.end - seen.start, KEYS):
                first = V.keep(seen.start + offset)
                blocks.copy_rows(Rows(k, sequence, key_head, first, own), keys)
                blocks.copy_rows(Rows(v, sequence, key_head, first, own), values)
                for strip, _ in V.pieces(seen.columns, tiles.strip()):
                    blocks.score(keys, own, size, queries, strip, scores)
                    for lane, _ in V.pieces(tiles.strip(), V.lanes()):
                        part = scores.strip(strip + lane)
                        blocks.hide(seen, first, own, strip + lane, part)
                        _soften(part, own, strip + lane, peaks, totals, factors)
                    blocks.add_weighted(values, own, value_size, scores, strip, factors, sums)

            for column in T.serial(count):
                factors[column] = 1.0 / totals[column]
                lse[(first_query + column) * heads + head] = peaks[column] + V.libm("logf", totals[column])
            blocks.transpose_out(sums, factors, Rows(out, sequence, head, top, count))

    return attend_to_spans


@T.macro
def _soften(scores: View, keys: V.Expr, column: V.Expr, peaks: V.Buffer, totals: V.Buffer, factors: V.Buffer) -> None:
    """For a vector of queries, turn scores into weights, and find by what factor the earlier ones shrink."""
    running, earlier = T.alloc_local((1,), V.FLOATS), V.keep(P.load_split(peaks[column]))
    running[0] = earlier
    for key in T.serial(keys):
        running[0] = V.maximum(P.load_split(scores.at(key, 0)), running[0])
    peak = V.keep(running[0])
    factor = V.keep(decay(earlier - peak))
    running[0] = P.load_split(totals[column]) * factor
    for key in T.serial(keys):
        weight = V.keep(decay(P.load_split(scores.at(key, 0)) - peak))
        running[0] = running[0] + weight
        P.store_split(scores.at(key, 0), weight)
    P.store_split(peaks[column], peak)
    P.store_split(totals[column], running[0])
    P.store_split(factors[column], factor)
