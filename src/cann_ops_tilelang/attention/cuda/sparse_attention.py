"""The forward of sparse attention. Its softmax runs along the chunks."""

import operator

from torch import Tensor

from cann_ops_tilelang.attention.cuda import chunks, tiles
from cann_ops_tilelang.attention.cuda.chunks import Shape
from cann_ops_tilelang.attention.operands import Operands
from cann_ops_tilelang.attention.tiled import sparse_attention as tiled
from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, operands: Operands, out: Tensor, lse: Tensor) -> None:
    shape = chunks.shape_of(out, layers=1)
    tiled.forward(call, shape.tiling(call), attend(shape), operands, out, lse)


@cuda.kernel
def attend(shape: Shape) -> C.PrimFunc:
    queries, heads, rows, slots = C.sizes("queries", "heads", "rows", "slots")
    element, width = C.element(shape.dtype), shape.width

    @T.prim_func
    def attend(
        q: T.Tensor((queries, heads, width), element),
        kv: T.Tensor((rows, width), element),
        fetches: T.Tensor((queries, slots), "int32"),
        counts: T.Tensor((queries,), "int32"),
        sinks: T.Tensor((heads,), "float32"),
        angles: T.Tensor((queries, width), "float32"),
        real_heads: T.int32,
        size: T.int32,
        scale: T.float32,
        norm_eps: T.float32,
        run: T.int32,
        out: T.Tensor((queries, heads, width), element),
        lse: T.Tensor((queries, heads), "float32"),
    ) -> None:
        with T.Kernel(chunks.blocks(shape, q, run), threads=shape.threads) as number:
            block, (top, first, end) = chunks.allocate(shape, kv, fetches), chunks.task(shape, q, run, number)
            decays, reciprocals = T.alloc_shared((shape.heads,), "float32"), T.alloc_shared((shape.heads,), "float32")
            held, weights = tiles.operands(shape.dtype, shape.height * shape.length), C.floats(shape.share)
            head, is_leader = shape.teams_head(), shape.first_key() == 0
            for query in T.serial(first, end):
                count = C.keep(counts[query])
                chunks.start(block, query, count)
                chunks.hold(block, held, 0, q, q, angles, query, top)
                tiles.await_copies(shape.stages - 2)
                factor = C.keep(scale * chunks.norm_factor(block, top + head < real_heads, size, norm_eps))
                peak = T.alloc_var("float32", sinks[top + head])
                total = T.alloc_var("float32", T.Select(is_leader, 1.0, 0.0))
                sums = tiles.zeros(shape.height * shape.length)

                for chunk in T.serial(count):
                    products, place = chunks.score(block, held, query, chunk, count), shape.place(chunk)
                    earlier = C.keep(peak)
                    for i in T.unroll(shape.share):
                        is_used = chunks.is_used(block, place, i)
                        weights[i] = T.Select(is_used, products[0, i] * factor, -T.infinity("float32"))
                        peak = T.max(peak, weights[i])
                    peak = chunks.over_team(shape, peak, T.max)
                    decay = C.keep(T.exp(earlier - peak))
                    total *= decay
                    for i in T.unroll(shape.share):
                        weights[i] = T.exp(weights[i] - peak)
                        total += weights[i]
                    if is_leader:
                        decays[head] = decay
                    chunks.share_weights(block, weights)
                    _shrink(shape, sums, decays)
                    chunks.add_weighted(block, place, sums)

                total = chunks.over_team(shape, total, operator.add)
                if is_leader:
                    reciprocals[head] = 1.0 / total
                    lse[query, top + head] = peak + T.log(total)
                chunks.finish(block, sums, angles, query, _write, reciprocals, query, top, out)

    return attend


@T.macro
def _shrink(shape: Shape, sums: C.Buffer, decays: C.Buffer) -> None:
    """Move the sums to their heads' new peaks. After the first chunks, most heads keep theirs."""
    for down in T.unroll(shape.height):
        for half in T.unroll(2):
            decay = C.keep(decays[shape.head(down) + tiles.row(half)])
            if decay != 1.0:
                for across in T.unroll(shape.length):
                    for i in T.unroll(4):
                        sums[tiles.element(down * shape.length + across, i // 2 * 2 + half) + i % 2] *= decay


@T.macro
def _write(
    values: C.Buffer, head: C.Expr, column: C.Expr, reciprocals: C.Buffer, query: C.Expr, top: C.Expr, out: C.Buffer
) -> None:
    for i in (0, 1):
        values[i] *= reciprocals[head]
    C.move(out[query, top + head, column], values[0], 2)
