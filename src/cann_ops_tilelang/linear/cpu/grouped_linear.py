"""The launchers of the grouped product, and the kernels that only it has."""

from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.isa import Unit
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.linear.cpu import few_rows, many_rows, operands, packing, tiles
from cann_ops_tilelang.linear.cpu.operands import Layout
from cann_ops_tilelang.linear.cpu.tiles import MOST_LEFT, MOST_RIGHT
from cann_ops_tilelang.linear.weight import Experts, Weight
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, x: Tensor, weight: Weight, bias: Tensor | None, experts: Experts, y: Tensor) -> None:
    """Each expert's own count of rows decides which of the two kernels takes it."""
    rows, most = len(y), few_rows.most_rows(x, weight)
    if rows:
        _clear_gaps(experts, y)
        if most:
            few_rows.multiply(call, x, weight, bias, experts, most, y)
        if rows > most:
            many_rows.multiply(x, weight, bias, experts, most + 1, y)


def backward(call: Call, *, grad_y: Tensor, weight: Weight, experts: Experts, grad_x: Tensor) -> None:
    if len(grad_x):
        _clear_gaps(experts, grad_x)
        many_rows.multiply_transposed(grad_y, weight, experts, grad_x)


def weight_backward(call: Call, *, grad_y: Tensor, x: Tensor, experts: Experts, grad_weight: Tensor) -> None:
    _weight_backward(grad_y, x, experts, grad_weight)


def one_weight_backward(call: Call, *, grad_y: Tensor, x: Tensor, grad_weight: Tensor) -> None:
    _weight_backward(grad_y, x, None, grad_weight[None])


def _weight_backward(grad_y: Tensor, x: Tensor, experts: Experts | None, grad_weight: Tensor) -> None:
    count, height, width = grad_weight.shape
    if grad_weight.numel():
        across = -(-width // MOST_RIGHT)
        span = many_rows.cut(height, MOST_LEFT, 96, count * across)
        outer_products(operands.unit_for(x, grad_y), x.dtype, grad_weight.dtype)(
            count * -(-height // span) * across,
            many_rows.work(len(x), height, width) + grad_weight.nbytes,
            grad_y,
            x,
            *operands.layout_arguments(experts, len(x)),
            span,
            grad_weight,
        )


def _clear_gaps(experts: Experts, result: Tensor) -> None:
    row_bytes = result.nbytes // len(result)
    gaps = min(len(experts.ends) * (experts.alignment - 1), len(result))
    clear_gaps()(
        len(experts.ends), gaps * row_bytes, *operands.layout_arguments(experts, len(result)), row_bytes, result
    )


@cpu.kernel
def clear_gaps() -> V.PrimFunc:
    """A task is the gap after one expert. That of the last one includes the tail."""

    @T.prim_func
    def clear_gaps(
        expert: T.int64,
        ends: P.flat("ends", "int32"),
        experts: T.int64,
        alignment: T.int64,
        rows: T.int64,
        row_bytes: T.int64,
        result: P.flat("result", "uint8"),
    ) -> None:
        with T.Kernel(1):
            if alignment > 1 or expert == experts - 1:
                first = V.keep(T.cast(ends[expert], "int64"))
                end = V.keep(T.if_then_else(expert == experts - 1, rows, V.ceil_div(first, alignment) * alignment))
                for byte in T.serial(V.keep((end - first) * row_bytes)):
                    result[first * row_bytes + byte] = 0

    return clear_gaps


@cpu.kernel
def outer_products(unit: Unit, dtype: torch.dtype, out_dtype: torch.dtype) -> V.PrimFunc:
    """A task is `span` rows and `MOST_RIGHT` columns of one expert's gradient."""
    lanes, fill = V.lanes(), packing.fill_panel_by_word if unit == "fp32" else packing.fill_panel_transposed
    stacked, height, width = V.sizes("stacked", "height", "width")

    @T.prim_func
    def outer_products(
        task: T.int64,
        grad_y: P.flat("grad_y", V.storage(dtype)),
        x: P.flat("x", V.storage(dtype)),
        ends: P.flat("ends", "int32"),
        experts: T.int64,
        alignment: T.int64,
        rows: T.int64,
        span: T.int64,
        grad_weight: T.Tensor((stacked, height, width), V.storage(out_dtype)),
    ) -> None:
        with T.Kernel(1):
            down, across = V.keep(V.ceil_div(height, span)), V.keep(V.ceil_div(width, MOST_RIGHT))
            left, top = V.keep(V.mod(task, across) * MOST_RIGHT), V.keep(V.mod(V.div(task, across), down) * span)
            own_height, columns = V.keep(T.min(span, height - top)), V.keep(T.min(MOST_RIGHT, width - left))
            own = operands.span_of(Layout(ends, experts, alignment, rows), V.keep(V.div(task, down * across)))
            fill_block = partial(
                packing.fill_block, packing.activations(x, dtype, width, own.first, own.rows), left, columns
            )
            fill_panel = partial(fill, packing.activations(grad_y, dtype, height, own.first, own.rows), top)
            sums = tiles.multiply(unit, own_height, columns, own.rows, fill_block, fill_panel, False, unit == "fp32")
            for n in T.serial(own_height):
                for k, count in V.vectors(columns):
                    V.store(grad_weight[own.expert, top + n, left + k], sums[n, V.div(k, lanes)], count)

    return outer_products
