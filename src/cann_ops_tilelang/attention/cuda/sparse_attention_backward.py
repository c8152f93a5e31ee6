"""The kernels of the backward of sparse attention, which `tiled/sparse_attention.py` describes."""

import operator

import torch
from torch import Tensor

from cann_ops_tilelang.attention.cuda import chunks, tiles
from cann_ops_tilelang.attention.cuda.chunks import CHUNK, Shape
from cann_ops_tilelang.attention.cuda.tiles import GAP, PAIRS, SIDE
from cann_ops_tilelang.attention.operands import Gradients, Operands
from cann_ops_tilelang.attention.tiled import sparse_attention as tiled
from cann_ops_tilelang.attention.tiled.padding import COLUMNS
from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.cuda.tensor_cores import start_copy
from cann_ops_tilelang.runtime import Call

_DEPTH = 2 * SIDE  # the rows of both factors in a step of `by_slot`
_HEIGHT, _LENGTH = 2, 4  # the tiles of a warp there


def backward(call: Call, *, operands: Operands, grad_out: Tensor, out: Tensor, lse: Tensor, grads: Gradients) -> None:
    shape = chunks.shape_of(out, layers=2)

    def launch_by_query(inputs: tiled.Inputs, slab: tiled.Slab) -> None:
        by_query(shape)(*inputs, *slab)

    kernels = launch_by_query, by_slot(out.dtype, shape.width), by_row(out.dtype, shape.width)
    tiled.backward(call, shape.tiling(call), kernels, operands, (grad_out, out, lse), grads)


@cuda.kernel
def by_query(shape: Shape) -> C.PrimFunc:
    queries, heads, both, rows, slots = C.sizes("queries", "heads", "both", "rows", "slots")
    element, width = C.element(shape.dtype), shape.width

    @T.prim_func
    def by_query(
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
        grad_out: T.Tensor((queries, heads, width), element),
        out: T.Tensor((queries, heads, width), element),
        lse: T.Tensor((queries, heads), "float32"),
        weights: T.Tensor((queries, both, slots), element),
        factors: T.Tensor((queries, both, width), element),
        grad_q: T.Tensor((queries, heads, width), element),
        pulls: T.Tensor((queries, heads), "float32"),
    ) -> None:
        with T.Kernel(chunks.blocks(shape, q, run), threads=shape.threads) as number:
            T.assume(slots % CHUNK == 0)
            block, (top, first, end) = chunks.allocate(shape, kv, fetches), chunks.task(shape, q, run, number)
            through_norm, head = T.alloc_shared((shape.heads,), "float32"), shape.teams_head()
            held = tiles.operands(shape.dtype, 2 * shape.height * shape.length)
            shares, grads = C.floats(shape.share), C.floats(shape.share)
            for query in T.serial(first, end):
                count, log = C.keep(counts[query]), C.keep(lse[query, top + head])
                chunks.start(block, query, count)
                chunks.hold(block, held, 0, q, q, angles, query, top, factors)
                chunks.hold(block, held, 1, grad_out, out, angles, query, top, factors)
                tiles.await_copies(shape.stages - 2)
                rstd = chunks.norm_factor(block, top + head < real_heads, size, norm_eps)
                mean = chunks.moment(block, 1)  # of the weights' gradients, under the weights
                along_q = T.alloc_var("float32", 0.0)  # the product of the head and its gradient
                sums = tiles.zeros(shape.height * shape.length)

                for chunk in T.serial(count):
                    products, place = chunks.score(block, held, query, chunk, count), shape.place(chunk)
                    for i in T.unroll(shape.share):
                        share = T.exp(products[0, i] * (scale * rstd) - log)
                        shares[i] = T.Select(chunks.is_used(block, place, i), share, 0.0)
                        grads[i] = shares[i] * (products[1, i] - mean) * (scale * rstd)
                        along_q = C.fma(grads[i], products[0, i], along_q)
                    slot = chunk * CHUNK + shape.first_key()
                    C.move(weights[query, top + head, slot], grads[0], shape.share)
                    C.move(weights[query, heads + top + head, slot], shares[0], shape.share)
                    chunks.share_weights(block, grads)
                    chunks.add_weighted(block, place, sums)

                along_q = chunks.over_team(shape, along_q, operator.add)
                if shape.first_key() == 0:
                    through_norm[head] = -along_q * rstd * rstd / T.cast(size, "float32")
                    pull = -mean * T.exp(T.min(sinks[top + head] - log, 0.0))
                    pulls[query, top + head] = T.Select(count > 0, pull, 0.0)
                is_normed = T.And(norm_eps >= 0, count > 0)
                chunks.finish(block, sums, angles, query, _write, is_normed, through_norm, query, top, q, grad_q)

    return by_query


@T.macro
def _write(
    values: C.Buffer,
    head: C.Expr,
    column: C.Expr,
    is_normed: C.Expr,
    through_norm: C.Buffer,
    query: C.Expr,
    top: C.Expr,
    q: C.Buffer,
    grad_q: C.Buffer,
) -> None:
    if is_normed:
        own = C.floats(2)
        C.move(own[0], q[query, top + head, column], 2)
        for i in (0, 1):
            values[i] = C.fma(through_norm[head], own[i], values[i])
    C.move(grad_q[query, top + head, column], values[0], 2)


@cuda.kernel
def by_slot(dtype: torch.dtype, width: int) -> C.PrimFunc:
    """A block has a square of one query's terms. Its shared memory holds two steps of the factors, and then those."""
    queries, both, slots = C.sizes("queries", "both", "slots")
    element, pack = C.element(dtype), 16 // dtype.itemsize
    lanes = COLUMNS // pack  # of a row

    @T.macro
    def fetch(staged: C.Buffer, weights: C.Buffer, factors: C.Buffer, corner: tuple[C.Expr, ...], step: C.Expr) -> None:
        (query, top, left, used), column = corner, C.thread() % lanes * pack
        if step * _DEPTH < both:
            for turn in T.unroll(_DEPTH * lanes // C.THREADS):
                row = turn * (C.THREADS // lanes) + C.thread() // lanes
                place, head, slot = step % 2 * 2 * _DEPTH + row, step * _DEPTH + row, top + column
                start_copy(staged[place, column], weights[query, head, T.min(slot, used - pack)], slot < used)
                start_copy(staged[place + _DEPTH, column], factors[query, head, left + column])
        T.ptx_commit_group()

    @T.prim_func
    def by_slot(
        weights: T.Tensor((queries, both, slots), element),
        factors: T.Tensor((queries, both, width), element),
        counts: T.Tensor((queries,), "int32"),
        terms: T.Tensor((queries, slots, width), element),
    ) -> None:
        with T.Kernel(C.blocks(queries * T.ceildiv(slots, COLUMNS) * width, COLUMNS), threads=C.THREADS) as block:
            staged = T.alloc_shared((COLUMNS, COLUMNS + GAP), element)
            strips, panels = width // COLUMNS, C.keep(T.cast(T.ceildiv(slots, COLUMNS), "int32"))
            left, panel = block % strips * COLUMNS, block // strips
            top, query = C.keep(T.truncmod(panel, panels) * COLUMNS), C.keep(T.truncdiv(panel, panels))
            used = C.keep(counts[query] * CHUNK)
            if top < used:
                own_top, own_left = tiles.warp() // 2 * _HEIGHT * SIDE, tiles.warp() % 2 * _LENGTH * SIDE
                first, second = tiles.operands(dtype, _HEIGHT), tiles.operands(dtype, 1, is_right=True)
                sums = tiles.zeros(_HEIGHT * _LENGTH)
                fetch(staged, weights, factors, (query, top, left, used), T.int32(0))
                for step in T.serial(T.cast(both // _DEPTH, "int32")):
                    tiles.await_copies(0)
                    fetch(staged, weights, factors, (query, top, left, used), step + 1)
                    if top + own_top < used:
                        for part in T.unroll(_DEPTH // SIDE):
                            place = step % 2 * 2 * _DEPTH + part * SIDE
                            for down in T.unroll(_HEIGHT):
                                tiles.load(first, down, staged, place, own_top + down * SIDE, True)
                            for across in T.unroll(_LENGTH):
                                tiles.load(second, 0, staged, place + _DEPTH, own_left + across * SIDE, True)
                                for down in T.unroll(_HEIGHT):
                                    tiles.multiply(sums, down * _LENGTH + across, first, down, second)
                T.sync_threads()
                for tile in T.unroll(_HEIGHT * _LENGTH):
                    for pair in T.unroll(PAIRS):
                        row = own_top + tile // _LENGTH * SIDE + tiles.row(pair)
                        column = own_left + tile % _LENGTH * SIDE + tiles.column(pair)
                        C.move(staged[row, column], sums[tiles.element(tile, pair)], 2)
                T.sync_threads()
                for row in T.serial(C.thread() // lanes, T.min(COLUMNS, used - top), C.THREADS // lanes):
                    column = C.thread() % lanes * pack
                    C.move(terms[query, top + row, left + column], staged[row, column], pack)

    return by_slot


@cuda.kernel
def by_row(dtype: torch.dtype, width: int) -> C.PrimFunc:
    """A thread has one pack of a row. It loads a few terms before it adds any, so that the loads overlap."""
    slots, rows, bounds = C.sizes("slots", "rows", "bounds")
    line, ahead = C.row(dtype, width), 4
    element, pack = line.element, line.pack

    @T.prim_func
    def by_row(
        terms: T.Tensor((slots, width), element),
        order: T.Tensor((slots,), "int32"),
        starts: T.Tensor((bounds,), "int32"),
        sums: T.Tensor((rows, width), "float32"),
    ) -> None:
        with T.Kernel(C.blocks(rows * line.packs), threads=C.THREADS) as block:
            row, column = line.locate(C.item(block))
            total, term, held = C.floats(pack), C.floats(pack), T.alloc_local((ahead, pack), element)
            if row < rows:
                start, end = C.keep(starts[row]), C.keep(starts[row + 1])
                if start < end:
                    C.move(total[0], sums[row, column], pack)
                    for first in T.serial(start, end, ahead):
                        for i in T.unroll(ahead):
                            if first + i < end:
                                C.move(held[i, 0], terms[C.keep(order[first + i]), column], pack)
                        for i in T.unroll(ahead):
                            if first + i < end:
                                C.move(term[0], held[i, 0], pack)
                                for j in T.unroll(pack):
                                    total[j] += term[j]
                    C.move(sums[row, column], total[0], pack)

    return by_row
