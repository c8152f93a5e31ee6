"""The product for many rows, and the gradient of its input. Both decode a panel of the weight at a time."""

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
from cann_ops_tilelang.codec.weight_format import WeightFormat
from cann_ops_tilelang.linear.cpu import operands, packing, tiles
from cann_ops_tilelang.linear.cpu.operands import Layout
from cann_ops_tilelang.linear.cpu.packing import Rows
from cann_ops_tilelang.linear.cpu.tiles import MOST_LEFT, MOST_RIGHT
from cann_ops_tilelang.linear.weight import Experts, Weight


def multiply(x: Tensor, weight: Weight, bias: Tensor | None, experts: Experts | None, least: int, y: Tensor) -> None:
    """Fill the rows of `y` of the experts that have at least `least`."""
    rows, count = y.numel() // weight.height, len(experts.ends) if experts else 1
    shares = -(-rows // (count * MOST_RIGHT))
    span = cut(weight.height, MOST_LEFT, 3 * isa.current().lanes, min(count, rows // least) * shares)
    panel_product(operands.unit_for(x, weight.codes), weight.format, x.dtype, (x if bias is None else bias).dtype)(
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
    transposed_product(operands.unit_for(grad_y, weight.codes), weight.format, grad_y.dtype)(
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


@cpu.kernel
def panel_product(
    unit: isa.Unit, weight_format: WeightFormat, dtype: torch.dtype, bias_dtype: torch.dtype
) -> V.PrimFunc:
    """A task is `span` rows of one weight, and one of `shares` shares of its tokens.

    Tokens lie along the lanes, so that it is `x` and `y` that are transposed, and not the far larger weight.
    """
    lanes = V.lanes()

    @T.prim_func
    def panel_product(
        task: T.int64,
        x: P.flat("x", V.storage(dtype)),
        codes: P.flat("codes", weights.code_storage(weight_format)),
        scales: P.flat("scales", weight_format.scale_storage),
        tensor_scale: P.flat("tensor_scale", "float32"),
        scale_parts: T.int64,
        height: T.int64,
        width: T.int64,
        bias: P.flat("bias", V.storage(bias_dtype)),
        has_bias: T.int64,
        ends: P.flat("ends", "int32"),
        experts: T.int64,
        alignment: T.int64,
        rows: T.int64,
        least: T.int64,
        shares: T.int64,
        span: T.int64,
        y: P.flat("y", V.storage(dtype)),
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
                    fill_block = partial(
                        packing.fill_block_transposed, packing.activations(x, dtype, width, first, tokens)
                    )
                    fill_panel = partial(packing.fill_panel, Rows(weight, top, own_height), True)
                    sums = tiles.multiply(unit, own_height, tokens, width, fill_block, fill_panel, True)
                    for offset, count in V.pieces(own_height, lanes):
                        n = V.keep(top + offset)
                        operands.tensor_scales(tensor_scale, scale_parts, own.expert, height, n, factors)
                        for token, own_tokens in V.pieces(tokens, lanes):
                            for lane in T.serial(lanes):
                                square[P.split_place(lane)] = sums[offset + lane, V.div(token, lanes)]
                            P.transpose(turned[0], square[0])
                            for t in T.serial(own_tokens):
                                values = turned[t] * V.splat(weights.unit(weight_format)) * factors[0]
                                place = V.keep((first + token + t) * height + n)
                                operands.store_with_bias(
                                    y[place], values, bias[own.expert * height + n], has_bias, count
                                )

    return panel_product


@cpu.kernel
def transposed_product(unit: isa.Unit, weight_format: WeightFormat, dtype: torch.dtype) -> V.PrimFunc:
    """A task is `span` columns of one weight, which lie along the lanes, and one of `shares` shares of its tokens."""
    lanes, tile_rows = V.lanes(), tiles.panel_rows(unit)

    @T.prim_func
    def transposed_product(
        task: T.int64,
        grad_y: P.flat("grad_y", V.storage(dtype)),
        codes: P.flat("codes", weights.code_storage(weight_format)),
        scales: P.flat("scales", weight_format.scale_storage),
        tensor_scale: P.flat("tensor_scale", "float32"),
        scale_parts: T.int64,
        height: T.int64,
        width: T.int64,
        ends: P.flat("ends", "int32"),
        experts: T.int64,
        alignment: T.int64,
        rows: T.int64,
        shares: T.int64,
        span: T.int64,
        grad_x: P.flat("grad_x", V.storage(dtype)),
    ) -> None:
        with T.Kernel(1):
            parts = V.keep(V.ceil_div(width, span))
            left, share = V.keep(V.mod(task, parts) * span), V.keep(V.mod(V.div(task, parts), shares))
            own = operands.span_of(Layout(ends, experts, alignment, rows), V.keep(V.div(task, parts * shares)))
            if own.rows > 0:
                weight = weights.matrix(weight_format, codes, scales, own.expert, height, width)
                factor_of = (
                    partial(operands.tensor_scale_of, tensor_scale, scale_parts, own.expert, height)
                    if weight_format.scales is not None
                    else None
                )
                columns, length = V.keep(T.min(span, width - left)), _even_length(own.rows, MOST_LEFT, tile_rows)
                for turn in T.serial(V.keep(V.div(V.ceil_div(own.rows, length) - share + shares - 1, shares))):
                    first = V.keep(own.first + (share + turn * shares) * length)
                    tokens = V.keep(T.min(length, own.first + own.rows - first))
                    fill_block = partial(packing.fill_block, Rows(weight, 0, height, factor_of), left, columns)
                    fill_panel = partial(
                        packing.fill_panel, packing.activations(grad_y, dtype, height, first, tokens), False
                    )
                    sums = tiles.multiply(unit, tokens, columns, height, fill_block, fill_panel, False)
                    for t in T.serial(tokens):
                        for k, count in V.vectors(columns):
                            values = sums[t, V.div(k, lanes)] * V.splat(weights.unit(weight_format))
                            V.store(grad_x[(first + t) * width + left + k], values, count)

    return transposed_product
