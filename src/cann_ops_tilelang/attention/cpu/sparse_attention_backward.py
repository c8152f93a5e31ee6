"""The backward of sparse attention, a *slab* of queries at a time.

Many queries add to one row of the gradient of `kv`, and their order must not depend on the threads. So one kernel goes
by query: it finds the gradient of `q`, and leaves the factors of the other in scratch that stays in the cache. The next
kernel goes by strip of columns, and adds those up in the queries' order.
"""

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.attention.cpu import chunks, tiles
from cann_ops_tilelang.attention.cpu import heads as rows_of
from cann_ops_tilelang.attention.cpu.chunks import HEAD_LANES, MOST_HEADS, Slots
from cann_ops_tilelang.attention.cpu.heads import Form
from cann_ops_tilelang.attention.cpu.tiles import ROWS, View
from cann_ops_tilelang.attention.operands import WIDEST_HEAD, Gradients, Operands
from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.functions import decay
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call

_SLAB_BYTES = 4 << 20
_LEAST_QUERIES_PER_THREAD = 4


def backward(call: Call, *, operands: Operands, grad_out: Tensor, out: Tensor, lse: Tensor, grads: Gradients) -> None:
    (batch, tokens, heads, size), slots, lanes = out.shape, operands.indices.shape[2], isa.current().lanes
    queries, rows, columns = batch * tokens, batch * operands.kv.shape[1], tiles.strip_columns(lanes)
    strips, padded, pitch = -(-size // columns), -(-heads // ROWS) * ROWS, tiles.pitch_of(size, lanes)
    slab = max(_SLAB_BYTES // (8 * padded * (pitch + slots)), _LEAST_QUERIES_PER_THREAD * config.cpu_threads())
    slab = max(min(slab, queries), 1)

    # For each query, first what goes with the scores and then what goes with the values.
    factors = call.empty((slab, 2, padded, pitch), torch.float32)
    weights = call.empty((slab, slots + ROWS, 2, padded), torch.float32)
    named = call.empty((slab, slots + 1), torch.int64)  # a count, and then the rows
    sums, pulls = call.zeros((strips, rows, columns), torch.float32), call.empty(lse.shape, torch.float32)

    # Each launch would copy a strided tensor again.
    given = *chunks.arguments(operands), grad_out, out, lse
    common = [each.contiguous() if isinstance(each, Tensor) else each for each in given]
    group, streams = chunks.group_size(slab, heads), cpu.should_stream(grads.q, size * grads.q.itemsize)
    for first in range(0, queries, slab):
        count = min(slab, queries - first)
        work, scratch = chunks.work(operands, count), (factors, weights, named)
        tasks = count * -(-heads // group)
        by_query(grads.q.dtype)(tasks, work, *common, group, first, *scratch, pulls, grads.q, streams)
        by_strip()(strips, work, *scratch, count, heads, size, rows, slots, sums)
    arguments = sums, rows, size, pulls, queries, heads, grads.kv, grads.sinks
    finish(grads.kv.dtype)(rows + 1, sums.nbytes + grads.kv.nbytes, *arguments)


@cpu.kernel
def by_query(dtype: torch.dtype) -> V.PrimFunc:
    """A task is a group of one query's heads."""
    lanes, element = V.lanes(), V.storage(dtype)

    @T.prim_func
    def by_query(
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
        grad_out: P.flat("grad_out", element),
        out: P.flat("out", element),
        lse: P.flat("lse", "float32"),
        group: T.int64,
        first_query: T.int64,
        factors: P.flat("factors", "float32"),
        weights: P.flat("weights", "float32"),
        named: P.flat("named", "int64"),
        pulls: P.flat("pulls", "float32"),
        grad_q: P.flat("grad_q", element),
        streams: T.int64,
    ) -> None:
        with T.Kernel(1):
            groups, pitch = V.keep(V.ceil_div(heads, group)), V.keep(tiles.pitch_of(size, lanes))
            place, top = V.keep(V.div(task, groups)), V.keep(V.mod(task, groups) * group)
            query, padded = V.keep(first_query + place), V.keep(V.ceil_div(heads, ROWS) * ROWS)
            own, first_head = V.keep(T.min(group, heads - top)), V.keep(query * heads + top)
            form = rows_of.form_of(dtype, size, cos_sin, query, rotated, norm_eps)
            row, other, chunk = rows_of.new_row(), rows_of.new_row(), chunks.start(form, own)
            scores, grad_weights = chunks.new_scores(), chunks.new_scores()
            queries = View(factors, V.keep((2 * place * padded + top) * pitch), pitch)
            grads = queries.moved(padded)
            sums = View(T.alloc_local((MOST_HEADS * tiles.pitch_of(WIDEST_HEAD, lanes),), "float32"), 0, pitch)
            left = View(weights, V.keep(2 * place * (slots + ROWS) * padded + top), V.keep(2 * padded))
            logs, means = T.alloc_local((HEAD_LANES,), "float32"), T.alloc_local((HEAD_LANES,), "float32")

            for head in T.serial(HEAD_LANES):
                logs[head] = 0.0
                means[head] = 0.0
            for head in T.serial(own):
                rows_of.prepare_query(form, row, q, first_head + head, queries, head)
                rows_of.read(form, row, grad_out, first_head + head)
                rows_of.read(form, other, out, first_head + head)
                logs[head] = lse[first_head + head]
                means[head] = rows_of.dot(form, row, other)  # of the weights' gradients, under the weights
                rows_of.rotate(form, row, 1.0)
                rows_of.put(form, row, 1.0, grads, head)
            for matrix in (queries, grads):
                rows_of.clear(form, matrix, own, chunk.heads)
            rows_of.clear(form, sums, 0, chunk.heads)

            seen = T.alloc_local((1,), "int64")
            seen[0] = 0
            while chunk.next_slot[0] < slots:
                slot_list = Slots(indices, V.keep(query * slots), slots, index_words)
                keys = chunks.advance(chunk, slot_list, kv, V.keep(V.div(query, tokens) * rows))
                if keys > 0:
                    chunks.score(chunk, keys, queries, scores)
                    chunks.score(chunk, keys, grads, grad_weights)
                    current = left.moved(seen[0])
                    for head, count in V.pieces(chunk.heads, lanes):
                        v = V.keep(V.div(head, lanes))
                        log, mean = V.keep(V.load(logs[head], lanes)), V.keep(V.load(means[head], lanes))
                        for key in T.serial(keys):
                            weight = V.keep(decay(scores[key, v] * V.splat(scale) - log))
                            grad_score = weight * (grad_weights[key, v] - mean) * V.splat(scale)
                            V.store(current.at(key, head), grad_score, count)
                            V.store(current.at(key, padded + head), weight, count)
                    chunks.add_weighted(chunk, keys, current, None, sums)
                    if top == 0:
                        for key in T.serial(keys):
                            named[place * (slots + 1) + 1 + seen[0] + key] = chunk.rows[key]
                    seen[0] = seen[0] + keys

            if top == 0:
                named[place * (slots + 1)] = seen[0]
            for spare in T.serial(2 * (ROWS - 1)):  # the last tile of keys reads these
                for head in T.serial(chunk.heads):
                    weights[left.first + (2 * seen[0] + spare) * padded + head] = 0.0
            for head in T.serial(own):
                pulls[first_head + head] = 0.0
                rows_of.get(form, row, sums, head)
                factor = T.alloc_local((1,), "float32")
                factor[0] = 1.0
                if seen[0] > 0:
                    if has_sinks != 0:
                        pulls[first_head + head] = means[head] * V.libm(
                            "expf", T.min(sinks[top + head] - logs[head], 0)
                        )
                    rows_of.rotate(form, row, -1.0)
                    if norm_eps >= 0:
                        rows_of.read(form, other, q, first_head + head)
                        factor[0] = _through_norm(form, row, other)
                rows_of.write(form, row, V.keep(factor[0]), grad_q, first_head + head, streams)

    return by_query


@T.macro
def _through_norm(form: Form, grad: V.Buffer, x: V.Buffer) -> V.Expr:
    """Make `grad` the gradient of the norm's input, but for the factor that is returned."""
    factor = rows_of.norm_factor(form, x)
    pull = V.keep(-rows_of.dot(form, grad, x) * factor * factor / T.cast(form.size, "float32"))
    for v in T.serial(form.vectors):
        grad[v] = V.fma(pull, x[v], grad[v])
    return factor


@cpu.kernel
def by_strip() -> V.PrimFunc:
    """A task is one strip of columns, of all rows that a slab names."""

    @T.prim_func
    def by_strip(
        strip: T.int64,
        factors: P.flat("factors", "float32"),
        weights: P.flat("weights", "float32"),
        named: P.flat("named", "int64"),
        queries: T.int64,
        heads: T.int64,
        size: T.int64,
        rows: T.int64,
        slots: T.int64,
        sums: P.flat("sums", "float32"),
    ) -> None:
        with T.Kernel(1):
            columns, pitch = tiles.strip(), V.keep(tiles.pitch_of(size, V.lanes()))
            padded, own = V.keep(V.ceil_div(heads, ROWS) * ROWS), View(sums, V.keep(strip * rows * columns), columns)
            for query in T.serial(queries):
                right = View(factors, V.keep(2 * query * padded * pitch + strip * columns), pitch)
                left = View(weights, V.keep(2 * query * (slots + ROWS) * padded), V.keep(2 * padded))
                listed = V.keep(query * (slots + 1) + 1)
                for head in T.serial(2 * padded):
                    V.prefetch(right.at(2 * padded + head, 0), columns)
                for first, keys in V.pieces(named[listed - 1], ROWS):
                    tile = tiles.zeros()
                    for half in T.serial(P.opaque(2)):
                        tiles.add_outer_products(
                            tile, heads, left.moved(first, half * padded), right.moved(half * padded)
                        )
                    for i in T.unroll(ROWS):
                        if i < keys:
                            for v, offset in enumerate(tiles.offsets()):
                                tiles.add_to(own.at(named[listed + first + i], offset), tile[i, v])

    return by_strip


@cpu.kernel
def finish(dtype: torch.dtype) -> V.PrimFunc:
    """The first task adds up the gradient of the sinks, and each other one writes a row of that of `kv`."""
    columns = tiles.strip()

    @T.prim_func
    def finish(
        task: T.int64,
        sums: P.flat("sums", "float32"),
        rows: T.int64,
        size: T.int64,
        pulls: P.flat("pulls", "float32"),
        queries: T.int64,
        heads: T.int64,
        grad_kv: P.flat("grad_kv", V.storage(dtype)),
        grad_sinks: P.flat("grad_sinks", "float32"),
    ) -> None:
        with T.Kernel(1):
            if task == 0:
                total = T.alloc_local((1,), V.FLOATS)
                for head, count in V.pieces(heads, V.lanes()):
                    total[0] = V.splat(0.0)
                    for query in T.serial(queries):
                        total[0] = total[0] - V.load(pulls[query * heads + head], count)
                    V.store(grad_sinks[head], total[0], count)
            else:
                for d, count in V.vectors(size):
                    held = V.keep((V.div(d, columns) * rows + task - 1) * columns + V.mod(d, columns))
                    V.store(grad_kv[(task - 1) * size + d], rows_of.held(dtype, sums[held]), count)

    return finish
