"""The product for few rows, which is bound by reading the weights. They go from global memory straight to registers."""

import torch

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.cuda.tensor_cores import OCTET, QUAD, WORDS
from cann_ops_tilelang.codec.cuda import weights
from cann_ops_tilelang.codec.cuda.weights import Matrix, Reading, Runs
from cann_ops_tilelang.codec.weight_format import WeightFormat
from cann_ops_tilelang.linear import row_tiles
from cann_ops_tilelang.linear.cuda import operands

SIDE = 16
"""The rows of the weight that a block takes, and the most rows of `x` that it multiplies them by at once."""
RUN = 32
"""So a lane loads at least 16 bytes at once."""
_WARPS = SIDE * SIDE // C.WARP  # so that each thread finishes one result
_HALVES = 2  # of eight rows


@T.macro
def _multiply_runs(sums: C.Buffer, tokens: Runs, codes: Runs, slot: C.Expr) -> None:
    """Add the products of this warp's runs. Any order of the columns gives the sum, so they are used as they lie."""
    reading = tokens.matrix.reading
    tile = T.alloc_local((reading.pieces * WORDS,), "uint32")
    for octet in T.unroll(reading.run // OCTET):
        upper, lower = weights.decode(codes, slot, octet), weights.decode(codes, slot + 1, octet)
        for half in T.unroll(_HALVES):
            if 8 * half < tokens.matrix.height:
                values = weights.decode(tokens, half, octet)
                for step in T.unroll(2):
                    for i in T.unroll(2 * reading.pieces):
                        tile[2 * i] = upper[i // 2 * WORDS + 2 * step + i % 2]
                        tile[2 * i + 1] = lower[i // 2 * WORDS + 2 * step + i % 2]
                    operands.add_product(reading, sums, 4 * half, tile, values, 2 * step)


@T.macro
def _multiply(sums: C.Buffer, x: Matrix, weight: Matrix, top: C.Expr, length: C.Expr) -> None:
    """Add this warp's share of the columns. Codes are fetched two turns at once, to keep the memory busy."""
    run, row, turns = x.reading.run, C.thread() % C.WARP // QUAD, 1 if weight.format.is_plain else 2
    tokens, codes = weights.allocate(x, _HALVES), weights.allocate(weight, turns * _HALVES)
    start, stride = T.alloc_var("int32", C.thread() // C.WARP * (QUAD * run)), _WARPS * QUAD * run
    while start < length:
        column = C.keep(start + C.thread() % QUAD * run)
        for slot in T.unroll(turns * _HALVES):
            weights.fetch(codes, slot, top + slot % _HALVES * 8 + row, column + slot // _HALVES * stride)
        for turn in T.unroll(turns):
            if start + turn * stride < length:
                for half in T.unroll(_HALVES):
                    weights.fetch(tokens, half, 8 * half + row, column + turn * stride)
                _multiply_runs(sums, tokens, codes, turn * _HALVES)
        start += turns * stride


@cuda.kernel
def stream_weights(weight_format: WeightFormat, reading: Reading, bias_dtype: torch.dtype) -> C.PrimFunc:
    """A block takes `SIDE` rows of the weights and one window of `x`. Its warps share out the columns."""
    element = C.element(reading.dtype)

    @T.prim_func
    def stream_weights(x: operands.flat("x", element), y: operands.flat("y", element)) -> None:
        layout = row_tiles.parameters()
        stack = operands.stack_parameters(weight_format, reading, bias_dtype)
        windows = T.ceildiv(layout.rows, layout.window)
        with T.Kernel(windows * T.ceildiv(stack.height, SIDE), threads=_WARPS * C.WARP) as block:
            T.annotate_min_blocks_per_sm(operands.blocks_per_sm(reading))
            partials, sums = T.alloc_shared((_WARPS, SIDE, SIDE + 4), "float32"), C.floats(4 * _HALVES)
            top = C.keep(T.truncdiv(block, windows) * SIDE)
            cursor = T.alloc_var("int32", T.truncmod(block, windows) * layout.window)
            limit = C.keep(T.min(cursor + layout.window, layout.rows))
            while cursor < limit:
                tile = row_tiles.next_tile(layout, cursor, limit, SIDE)
                if tile.rows > 0:
                    T.clear(sums)
                    tokens = operands.activations(reading, x, tile.top, tile.rows, stack.width)
                    _multiply(sums, tokens, stack.matrix(tile.expert), top, T.Select(tile.is_gap, 0, stack.width))
                    warp, lane = C.thread() // C.WARP, C.thread() % C.WARP
                    for i in T.unroll(4 * _HALVES):
                        partials[warp, i // 4 * 8 + lane % QUAD * 2 + i % 2, i // 2 % 2 * 8 + lane // QUAD] = sums[i]
                    T.sync_threads()
                    t, n = C.thread() // SIDE, C.thread() % SIDE
                    if t < tile.rows and top + n < stack.height:
                        for other in T.unroll(_WARPS):
                            sums[0] = T.Select(other > 0, sums[0], 0.0) + partials[other, t, n]
                        factor, addend = stack.terms(tile, top + n)
                        y[weights.flat_index(tile.top + t, stack.height, top + n)] = C.fma(sums[0], factor, addend)
                    T.sync_threads()

    return stream_weights
