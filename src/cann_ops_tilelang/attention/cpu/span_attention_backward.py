"""The backward of attention over spans.

A task is one head of `q` in one sequence, with sums of its own for the gradients of `k` and `v`. A second kernel adds
those of the heads that share a key.
"""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.cpu import blocks, tiles
from cann_ops_tilelang.attention.cpu.blocks import KEYS, QUERIES, Panel, Rows
from cann_ops_tilelang.attention.cpu.tiles import ROWS, View
from cann_ops_tilelang.attention.operands import SpanOperands
from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.functions import decay
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call


def backward(
    call: Call,
    *,
    operands: SpanOperands,
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    grads: tuple[Tensor, Tensor, Tensor],
) -> None:
    (batch, _, heads, _), (_, rows, key_heads, _) = out.shape, operands.k.shape
    grad_q, columns = grads[0], tiles.strip_columns(isa.current().lanes)
    sums = [
        call.zeros((batch * heads, rows, -(-each.shape[3] // columns) * columns), torch.float32) for each in grads[1:]
    ]
    if grad_q.numel():
        given = *blocks.arguments(operands), blocks.adjacent(grad_out), blocks.adjacent(out), lse
        by_head(out.dtype)(batch * heads, blocks.work(operands), *given, grad_q, *sums)
    for own, grad in zip(sums, grads[1:], strict=True):
        if grad.numel():
            add_heads(grad.dtype)(batch * rows, own.nbytes, own, heads // key_heads, grad)


def _declare_sums(name: str) -> V.Buffer:
    return T.Tensor(V.sizes(*(f"{name}_{axis}" for axis in "hrd")), "float32")


@cpu.kernel
def by_head(dtype: torch.dtype) -> V.PrimFunc:
    lanes = V.lanes()

    @T.prim_func
    def by_head(
        task: T.int64,
        q: blocks.declare("q", dtype),
        k: blocks.declare("k", dtype),
        v: blocks.declare("v", dtype),
        spans: P.flat("spans", "int32"),
        scale: T.float32,
        grad_out: blocks.declare("grad_out", dtype),
        out: blocks.declare("out", dtype),
        lse: P.flat("lse", "float32"),
        grad_q: blocks.declare("grad_q", dtype),
        key_sums: _declare_sums("key_sums"),
        value_sums: _declare_sums("value_sums"),
    ) -> None:
        with T.Kernel(1):
            (_, tokens, heads, size), value_size = q.shape, v.shape[3]
            sequence, head = V.keep(V.div(task, heads)), V.keep(V.mod(task, heads))
            key_head, total = V.keep(V.div(head * k.shape[2], heads)), T.alloc_local((1,), V.FLOATS)
            queries, grads, sums = blocks.new_panel(), blocks.new_panel(), blocks.new_panel()
            weights, grad_scores = blocks.new_panel(KEYS), blocks.new_panel(KEYS)
            keys, values = blocks.new_matrix(KEYS + 1, size), blocks.new_matrix(KEYS + 1, value_size)
            query_rows, grad_rows = blocks.new_matrix(QUERIES + 1, size), blocks.new_matrix(QUERIES + 1, value_size)
            logs, means, ones = [T.alloc_local((QUERIES,), "float32") for _ in "lmo"]
            for matrix, height in ((keys, KEYS), (values, KEYS), (query_rows, QUERIES), (grad_rows, QUERIES)):
                blocks.clear(matrix, height)

            for top, count in V.pieces(tokens, QUERIES):
                seen = blocks.read_spans(spans, sequence * tokens + top, count)
                own_q, own_grad = Rows(q, sequence, head, top, count), Rows(grad_out, sequence, head, top, count)
                blocks.copy_rows(own_q, query_rows)
                blocks.copy_rows(own_grad, grad_rows)
                blocks.transpose_in(own_q, seen.columns, scale, queries)
                blocks.transpose_in(own_grad, seen.columns, 1.0, grads)
                blocks.clear_panel(sums, seen.columns, size)
                for column in T.serial(QUERIES):
                    logs[column], means[column], ones[column] = 0.0, 0.0, 1.0
                for column in T.serial(count):
                    total[0] = V.splat(0.0)
                    for d, width in V.vectors(value_size):
                        result = V.load(out[sequence, top + column, head, d], width)
                        total[0] = V.fma(V.load(own_grad.at(column, d), width), result, total[0])
                    means[column] = V.total(total[0])  # of the weights' gradients, under the weights
                    logs[column] = lse[(sequence * tokens + top + column) * heads + head]

                for offset, own in V.pieces(seen.end - seen.start, KEYS):
                    first = V.keep(seen.start + offset)
                    blocks.copy_rows(Rows(k, sequence, key_head, first, own), keys)
                    blocks.copy_rows(Rows(v, sequence, key_head, first, own), values)
                    for strip, _ in V.pieces(seen.columns, tiles.strip()):
                        blocks.score(keys, own, size, queries, strip, weights)
                        blocks.score(values, own, value_size, grads, strip, grad_scores)
                        for lane, _ in V.pieces(tiles.strip(), lanes):
                            column = V.keep(strip + lane)
                            part, grad_part = weights.strip(column), grad_scores.strip(column)
                            blocks.hide(seen, first, own, column, part)
                            log, mean = V.keep(P.load_split(logs[column])), V.keep(P.load_split(means[column]))
                            for key in T.serial(own):
                                weight = V.keep(decay(P.load_split(part.at(key, 0)) - log))
                                P.store_split(part.at(key, 0), weight)
                                grad = (P.load_split(grad_part.at(key, 0)) - mean) * V.splat(scale)
                                P.store_split(grad_part.at(key, 0), weight * grad)
                        blocks.add_weighted(keys, own, size, grad_scores, strip, None, sums)
                    _add_to_keys(grad_scores, own, query_rows, count, key_sums, task, first)
                    _add_to_keys(weights, own, grad_rows, count, value_sums, task, first)
                blocks.transpose_out(sums, ones, Rows(grad_q, sequence, head, top, count))

    return by_head


@T.macro
def _add_to_keys(
    weights: Panel, keys: V.Expr, rows: View, count: V.Expr, sums: V.Buffer, head: V.Expr, first: V.Expr
) -> None:
    """Add to each key's sums the queries' rows under its weights."""
    for d, _ in V.pieces(sums.shape[2], tiles.strip()):
        for top, own in V.pieces(keys, ROWS):
            tile = tiles.zeros()
            for column, queries in V.pieces(count, tiles.strip()):
                tiles.add_outer_products(tile, queries, weights.strip(column).moved(top), rows.moved(column, d))
            for i in T.unroll(ROWS):
                if i < own:
                    for v, offset in enumerate(tiles.offsets()):
                        tiles.add_to(sums[head, first + top + i, d + offset], tile[i, v])


@cpu.kernel
def add_heads(dtype: torch.dtype) -> V.PrimFunc:
    """A task is one token."""
    _, rows, key_heads, size = shape = V.sizes("batch", "rows", "key_heads", "size")

    @T.prim_func
    def add_heads(
        task: T.int64, sums: _declare_sums("sums"), group: T.int64, grad: T.Tensor(shape, V.storage(dtype))
    ) -> None:
        with T.Kernel(1):
            sequence, row, total = V.keep(V.div(task, rows)), V.keep(V.mod(task, rows)), T.alloc_local((1,), V.FLOATS)
            for head in T.serial(key_heads):
                for d, count in V.vectors(size):
                    total[0] = V.splat(0.0)
                    for member in T.serial(group):
                        total[0] = total[0] + V.load(
                            sums[(sequence * key_heads + head) * group + member, row, d], V.lanes()
                        )
                    V.store(grad[sequence, row, head, d], total[0], count)

    return add_heads
