"""The products that are bound by arithmetic: the forward for many rows, and both gradients."""

from functools import partial

import torch

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.cuda.weights import Reading
from cann_ops_tilelang.codec.weight_format import WeightFormat
from cann_ops_tilelang.linear import row_tiles
from cann_ops_tilelang.linear.cuda import operands, tiles
from cann_ops_tilelang.linear.cuda.tiles import SIDE, THREADS, Operand


@cuda.kernel
def tile_product(
    weight_format: WeightFormat, reading: Reading, bias_dtype: torch.dtype, is_transposed: bool
) -> C.PrimFunc:
    """A block takes one window of `x` and `SIDE` columns of `y`. If `is_transposed`, it sums over a weight's rows."""
    element = C.element(reading.dtype)

    @T.prim_func
    def tile_product(x: operands.flat("x", element), y: operands.flat("y", element)) -> None:
        layout = row_tiles.parameters()
        stack = operands.stack_parameters(weight_format, reading, bias_dtype, is_transposed)
        length, columns = (stack.height, stack.width) if is_transposed else (stack.width, stack.height)
        across = T.ceildiv(columns, SIDE)
        with T.Kernel(T.ceildiv(layout.rows, layout.window) * across, threads=THREADS) as block:
            T.annotate_min_blocks_per_sm(operands.blocks_per_sm(reading))
            first = C.keep(T.truncmod(block, across) * SIDE)
            cursor = T.alloc_var("int32", T.truncdiv(block, across) * layout.window)
            limit = C.keep(T.min(cursor + layout.window, layout.rows))
            while cursor < limit:
                tile = row_tiles.next_tile(layout, cursor, limit, SIDE)
                if tile.rows > 0:
                    left = Operand(operands.activations(reading, x, tile.top, tile.rows, length), 0, False)
                    right = Operand(stack.matrix(tile.expert), first, is_transposed)
                    sums = tiles.multiply(left, right, T.Select(tile.is_gap, 0, length))
                    tiles.store(sums, left, right, y, tile.top, None if is_transposed else partial(stack.terms, tile))

    return tile_product


@cuda.kernel
def outer_products(reading: Reading, out_dtype: torch.dtype) -> C.PrimFunc:
    """A block takes one tile of one expert's gradient, and sums over all of that expert's rows."""
    element = C.element(reading.dtype)

    @T.prim_func
    def outer_products(
        grad_y: operands.flat("grad_y", element),
        x: operands.flat("x", element),
        grad_weight: operands.flat("grad_weight", C.element(out_dtype)),
        height: T.int32,
        width: T.int32,
    ) -> None:
        layout = row_tiles.parameters()
        down, across = T.ceildiv(height, SIDE), T.ceildiv(width, SIDE)
        with T.Kernel(layout.experts * down * across, threads=THREADS) as block:
            T.annotate_min_blocks_per_sm(operands.blocks_per_sm(reading))
            expert = C.keep(T.truncdiv(block, down * across))
            top = C.keep(T.truncmod(T.truncdiv(block, across), down) * SIDE)
            first, end = map(C.keep, row_tiles.span_of(layout, expert))
            left = Operand(operands.activations(reading, grad_y, first, end - first, height), top, True)
            right_first = C.keep(T.truncmod(block, across) * SIDE)
            right = Operand(operands.activations(reading, x, first, end - first, width), right_first, True)
            sums = tiles.multiply(left, right, end - first)
            tiles.store(sums, left, right, grad_weight, expert * height + top)

    return outer_products
