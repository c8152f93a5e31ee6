"""The product for many rows, and the gradient of its input. Both decode a panel of the weight at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import weights
from cann_ops_tilelang.codec.cpu.weights import Matrix, WeightFormat
from cann_ops_tilelang.linear.cpu import operands, tiles
from cann_ops_tilelang.linear.cpu.operands import Layout, flat
from cann_ops_tilelang.linear.cpu.tiles import MOST_LEFT, MOST_RIGHT, Rows, Slice
from cann_ops_tilelang.linear.weight import Experts, Weight

_ROWS_AHEAD = 16


def multiply(x: Tensor, weight: Weight, bias: Tensor | None, experts: Experts | None, least: int, y: Tensor) -> None:
    """Fill the rows of `y` of the experts that have at least `least`."""
    rows, count = y.numel() // weight.height, len(experts.ends) if experts else 1
    shares = -(-rows // (count * MOST_RIGHT))
    span = cut(weight.height, MOST_LEFT, 3 * isa.current().lanes, min(count, rows // least) * shares)
    panel_product(operands.format_of(weight), x.dtype, (x if bias is None else bias).dtype)(
        count * shares * -(-weight.height // span),
        work(rows, weight.height, weight.width),
        x,
        *operands.weight_arguments(weight, experts),
        bias,
        bias is not None,
        *operands.layout_arguments(experts, rows),
        least,
        shares,
        span,
        y,
    )


def multiply_transposed(grad_y: Tensor, weight: Weight, experts: Experts | None, grad_x: Tensor) -> None:
    """Fill the rows of `grad_x` that belong to an expert."""
    rows, count = grad_x.numel() // weight.width, len(experts.ends) if experts else 1
    shares = -(-rows // (count * MOST_LEFT))
    span = cut(weight.width, MOST_RIGHT, 64, min(count, rows) * shares)
    transposed_product(operands.format_of(weight), grad_y.dtype)(
        count * shares * -(-weight.width // span),
        work(rows, weight.height, weight.width),
        grad_y,
        *operands.weight_arguments(weight, experts),
        *operands.layout_arguments(experts, rows),
        shares,
        span,
        grad_x,
    )


def cut(extent: int, most: int, multiple: int, others: int) -> int:
    """Return the length of a task along an axis: long, but so that the threads end together.

    `others` is the number of tasks along the other axes.
    """
    threads = config.cpu_threads()

    def rounds_of_work(length: int) -> float:
        # A task has a fixed cost, for packing its other operand.
        return -(-others * -(-extent // length) // threads) * (min(length, extent) + most / 24)

    return min(range(most, 0, -multiple), key=rounds_of_work)


def work(rows: int, height: int, width: int) -> int:
    """Return the traffic in bytes that takes about as long as a product."""
    return (rows + 8) * height * width // 4


@T.macro
def _even_length(extent: V.Expr, most: int, multiple: int) -> V.Expr:
    """Return the length of the fewest equal pieces of at most `most`."""
    return V.keep(V.ceil_div(V.ceil_div(extent, V.ceil_div(extent, most)), multiple) * multiple)


@T.macro
def _pack_transposed(x: Rows, part: Slice) -> None:
    lanes = V.lanes()
    square = T.alloc_local((lanes,), V.FLOATS)
    for token, _ in V.pieces(x.count, lanes):
        for d, count in V.vectors(part.length):
            for t in T.serial(lanes):
                place = x.start_of(token + t) + part.start + d
                V.prefetch(x.matrix[place + lanes * x.width])
                square[t] = V.load(x.matrix[place], count)
            P.transpose(part.block[V.div(token, lanes) * part.pitch + d], square[0])


@T.macro
def _decode_panel(weight: Matrix, top: V.Expr, part: Slice, i: V.Expr) -> None:
    lanes, height = V.lanes(), tiles.tile_rows(V.lanes())
    for r in T.serial(height):
        row = weight.row(V.keep(T.min(top + i + r, weight.height - 1)))
        for d, count in V.spans(part.length, 2 * lanes):
            V.prefetch(weight.code(row, part.start + d + height * weight.width), 2 * lanes)
            pair = weights.decode_pair(weight, row, part.start + d, count, 1.0)
            P.store_split(part.panel[r, d], pair[0])
            P.store_split(part.panel[r, d + lanes], pair[1])


@cpu.kernel
def panel_product(weight_format: WeightFormat, dtype: torch.dtype, bias_dtype: torch.dtype) -> V.PrimFunc:
    """A task is `span` rows of one weight, and one of `shares` shares of its tokens.

    Tokens lie along the lanes, so that it is `x` and `y` that are transposed, and not the far larger weight.
    """
    lanes = V.lanes()

    @T.prim_func
    def panel_product(
        task: T.int64,
        x: flat("x", V.storage(dtype)),
        codes: flat("codes", weight_format.code_storage),
        scales: flat("scales", weight_format.scale_storage),
        tensor_scale: flat("tensor_scale", "float32"),
        scale_parts: T.int64,
        height: T.int64,
        width: T.int64,
        bias: flat("bias", V.storage(bias_dtype)),
        has_bias: T.int64,
        ends: flat("ends", "int32"),
        experts: T.int64,
        alignment: T.int64,
        rows: T.int64,
        least: T.int64,
        shares: T.int64,
        span: T.int64,
        y: flat("y", V.storage(dtype)),
    ) -> None:
        with T.Kernel(1):
            parts = V.keep(V.ceil_div(height, span))
            top, share = V.keep(V.mod(task, parts) * span), V.keep(V.mod(V.div(task, parts), shares))
            own = operands.span_of(Layout(ends, experts, alignment, rows), V.keep(V.div(task, parts * shares)))
            if own.rows >= least:
                weight = weights.matrix(weight_format, codes, scales, own.expert, height, width)
                own_height, length = V.keep(T.min(span, height - top)), _even_length(own.rows, MOST_RIGHT, lanes)
                square, turned = T.alloc_local((lanes,), V.FLOATS), T.alloc_local((lanes,), V.FLOATS)
                factors = T.alloc_local((1,), V.FLOATS)
                for turn in T.serial(V.keep(V.div(V.ceil_div(own.rows, length) - share + shares - 1, shares))):
                    first = V.keep(own.first + (share + turn * shares) * length)
                    tokens = V.keep(T.min(length, own.first + own.rows - first))
                    fill_block = partial(_pack_transposed, Rows(x, width, first, tokens))
                    sums = tiles.multiply(
                        own_height, tokens, width, fill_block, partial(_decode_panel, weight, top), True
                    )
                    for offset, count in V.pieces(own_height, lanes):
                        n = V.keep(top + offset)
                        operands.tensor_scales(tensor_scale, scale_parts, own.expert, height, n, factors)
                        for token, own_tokens in V.pieces(tokens, lanes):
                            for lane in T.serial(lanes):
                                square[P.split_place(lane)] = sums[offset + lane, V.div(token, lanes)]
                            P.transpose(turned[0], square[0])
                            for t in T.serial(own_tokens):
                                values = turned[t] * V.splat(weight_format.unit) * factors[0]
                                place = V.keep((first + token + t) * height + n)
                                operands.store_with_bias(
                                    y[place], values, bias[own.expert * height + n], has_bias, count
                                )

    return panel_product


@T.macro
def _decode_block(
    weight: Matrix, factor_of: Callable[[V.Expr], V.Expr], left: V.Expr, columns: V.Expr, part: Slice
) -> None:
    lanes = V.lanes()
    for d in T.serial(part.length):
        row, factor = weight.row(part.start + d), factor_of(part.start + d)
        for k, count in V.spans(columns, 2 * lanes):
            V.prefetch(weight.code(row, left + k + _ROWS_AHEAD * weight.width), 2 * lanes)
            pair = weights.decode_pair(weight, row, left + k, count, factor)
            part.block[V.div(k, lanes) * part.pitch + d] = pair[0]
            if count > lanes:
                part.block[(V.div(k, lanes) + 1) * part.pitch + d] = pair[1]


@T.macro
def _copy_panel(grad_y: Rows, part: Slice, i: V.Expr) -> None:
    height = tiles.tile_rows(V.lanes())
    for r in T.serial(height):
        place = grad_y.start_of(i + r) + part.start
        for d, count in V.vectors(part.length):
            V.prefetch(grad_y.matrix[place + d + height * grad_y.width])
            V.store(part.panel[r, d], V.load(grad_y.matrix[place + d], count), V.lanes())


@cpu.kernel
def transposed_product(weight_format: WeightFormat, dtype: torch.dtype) -> V.PrimFunc:
    """A task is `span` columns of one weight, which lie along the lanes, and one of `shares` shares of its tokens."""
    lanes, tile_rows = V.lanes(), tiles.tile_rows(V.lanes())

    @T.prim_func
    def transposed_product(
        task: T.int64,
        grad_y: flat("grad_y", V.storage(dtype)),
        codes: flat("codes", weight_format.code_storage),
        scales: flat("scales", weight_format.scale_storage),
        tensor_scale: flat("tensor_scale", "float32"),
        scale_parts: T.int64,
        height: T.int64,
        width: T.int64,
        ends: flat("ends", "int32"),
        experts: T.int64,
        alignment: T.int64,
        rows: T.int64,
        shares: T.int64,
        span: T.int64,
        grad_x: flat("grad_x", V.storage(dtype)),
    ) -> None:
        with T.Kernel(1):
            parts = V.keep(V.ceil_div(width, span))
            left, share = V.keep(V.mod(task, parts) * span), V.keep(V.mod(V.div(task, parts), shares))
            own = operands.span_of(Layout(ends, experts, alignment, rows), V.keep(V.div(task, parts * shares)))
            if own.rows > 0:
                weight = weights.matrix(weight_format, codes, scales, own.expert, height, width)
                factor_of = partial(operands.tensor_scale_of, tensor_scale, scale_parts, own.expert, height)
                columns, length = V.keep(T.min(span, width - left)), _even_length(own.rows, MOST_LEFT, tile_rows)
                for turn in T.serial(V.keep(V.div(V.ceil_div(own.rows, length) - share + shares - 1, shares))):
                    first = V.keep(own.first + (share + turn * shares) * length)
                    tokens = V.keep(T.min(length, own.first + own.rows - first))
                    fill_block = partial(_decode_block, weight, factor_of, left, columns)
                    fill_panel = partial(_copy_panel, Rows(grad_y, height, first, tokens))
                    sums = tiles.multiply(tokens, columns, height, fill_block, fill_panel, False)
                    for t in T.serial(tokens):
                        for k, count in V.vectors(columns):
                            values = sums[t, V.div(k, lanes)] * V.splat(weight_format.unit)
                            V.store(grad_x[(first + t) * width + left + k], values, count)

    return transposed_product
