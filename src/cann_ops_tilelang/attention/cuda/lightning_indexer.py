"""The indexer's scores. A block holds some keys in registers, and a run of queries passes them, a few heads a step."""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.cuda import tiles
from cann_ops_tilelang.attention.cuda.threads import keep_best
from cann_ops_tilelang.attention.cuda.tiles import GAP, PAIRS, SIDE
from cann_ops_tilelang.attention.tiled import lightning_indexer as tiled
from cann_ops_tilelang.attention.tiled.padding import width_of
from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.cuda.tensor_cores import start_copy
from cann_ops_tilelang.runtime import Call

_HEADS, _RUN = 32, 16


def choose(call: Call, *, q: Tensor, weights: Tensor, keys: Tensor, counts: Tensor, indices: Tensor) -> None:
    kernels = score_keys(q.dtype, width_of(q)), keep_best()
    tiled.choose(call, (_HEADS, 1), kernels, (q, weights, keys, counts), indices)


@cuda.kernel
def score_keys(dtype: torch.dtype, width: int) -> C.PrimFunc:
    batch, tokens, heads, rows = C.sizes("batch", "tokens", "heads", "rows")
    element, pack, length = C.element(dtype), 16 // dtype.itemsize, width // SIDE
    height, stages = (2, 3) if dtype == torch.bfloat16 else (1, 2)  # the tiles of a warp's keys; the steps under way
    panel, lanes = C.THREADS // C.WARP * height * SIDE, C.THREADS // _HEADS

    @T.macro
    def fetch(staged: C.Buffer, q: C.Buffer, b: C.Expr, first: C.Expr, step: C.Expr, steps: C.Expr) -> None:
        if step < steps:
            groups, head = T.cast(heads // _HEADS, "int32"), C.thread() // lanes
            t, top = C.keep(first + T.truncdiv(step, groups)), C.keep(T.truncmod(step, groups) * _HEADS)
            for turn in T.unroll(width // (lanes * pack)):
                column = (turn * lanes + C.thread() % lanes) * pack
                start_copy(staged[step % stages * _HEADS + head, column], q[b, t, top + head, column])
        T.ptx_commit_group()

    @T.prim_func
    def score_keys(
        q: T.Tensor((batch, tokens, heads, width), element),
        weights: T.Tensor((batch, tokens, heads), "float32"),
        keys: T.Tensor((batch, rows, width), element),
        counts: T.Tensor((batch, tokens), "int32"),
        scores: T.Tensor((batch, tokens, rows), "float32"),
        real_heads: T.int32,
        k: T.int32,
    ) -> None:
        with T.Kernel(
            C.blocks(batch * T.ceildiv(tokens, _RUN) * T.ceildiv(rows, panel), 1), threads=C.THREADS
        ) as block:
            staged = T.alloc_shared((stages * _HEADS, width + GAP), element)
            panels, runs = (C.keep(T.cast(T.ceildiv(*each), "int32")) for each in ((rows, panel), (tokens, _RUN)))
            top, run = C.keep(T.truncmod(block, panels) * panel), C.keep(T.truncdiv(block, panels))
            b, first = C.keep(T.truncdiv(run, runs)), C.keep(T.truncmod(run, runs) * _RUN)
            queries, groups = C.keep(T.cast(T.min(_RUN, tokens - first), "int32")), T.cast(heads // _HEADS, "int32")
            most = T.alloc_var("int32", 0)
            for t in T.serial(first, first + queries):
                most = T.max(most, counts[b, t])
            if most > T.max(top, k):
                for step in T.serial(stages - 1):
                    fetch(staged, q, b, first, step, queries * groups)
                own = C.keep(top + tiles.warp() * height * SIDE)
                held, right = tiles.operands(dtype, height * length), tiles.operands(dtype, 1, is_right=True)
                values, totals = C.floats(2), C.floats(2 * height)
                for tile in T.unroll(height * length):
                    for pair in T.unroll(PAIRS):
                        key = T.min(own + tile // length * SIDE + tiles.row(pair), most - 1)
                        C.move(values[0], keys[b, key, tile % length * SIDE + tiles.column(pair)], 2)
                        tiles.set_pair(held, tile, pair, values)

                for t in T.serial(first, first + queries):
                    count = C.keep(counts[b, t])
                    for i in T.unroll(2 * height):
                        totals[i] = 0.0
                    for group in T.serial(groups):
                        step = C.keep((t - first) * groups + group)
                        tiles.await_copies(stages - 2)
                        fetch(staged, q, b, first, step + stages - 1, queries * groups)
                        if count > T.max(own, k):
                            for part in T.unroll(
                                _HEADS // SIDE, unroll_factor=height
                            ):  # fp32 has no registers to spare
                                sums = tiles.zeros(height)
                                for across in T.unroll(length):
                                    place = step % stages * _HEADS + part * SIDE
                                    tiles.load(right, 0, staged, place, across * SIDE, False)
                                    for down in T.unroll(height):
                                        tiles.multiply(sums, down, held, down * length + across, right)
                                _add_heads(totals, sums, weights, (b, t, group * _HEADS + part * SIDE), real_heads)
                    if count > T.max(own, k):
                        for i in T.unroll(2 * height):
                            for distance in (1, 2):
                                totals[i] += T.shfl_xor(totals[i], distance)
                            key = own + i // 2 * SIDE + tiles.row(i)
                            if tiles.column(0) == 0 and key < count:
                                scores[b, t, key] = totals[i]

    return score_keys


@T.macro
def _add_heads(totals: C.Buffer, sums: C.Buffer, weights: C.Buffer, start: tuple[C.Expr, ...], end: C.Expr) -> None:
    """Add this lane's heads of a tile to each key's total. Padding would make NaN of an infinite key."""
    b, t, top = start
    for side in T.unroll(2):
        for i in T.unroll(2):
            head = top + tiles.column(2 * side) + i
            if head < end:
                weight = C.keep(weights[b, t, head])
                for key in T.unroll(totals.shape[0]):
                    product = sums[tiles.element(key // 2, 2 * side + key % 2) + i]
                    totals[key] = C.fma(weight, T.Select(product < 0, 0.0, product), totals[key])
