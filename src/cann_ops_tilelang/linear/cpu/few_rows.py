"""The product for few rows, which goes at the speed at which the weights are read.

One kernel rearranges `x`. The other reads each weight once, decodes it in registers and takes dot products.
"""

from types import ModuleType

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import weights
from cann_ops_tilelang.codec.cpu.weights import WeightFormat
from cann_ops_tilelang.linear.cpu import dots, integer_dots, operands
from cann_ops_tilelang.linear.cpu.operands import Layout, Span, flat
from cann_ops_tilelang.linear.cpu.steps import ROWS, TOKENS, Tile
from cann_ops_tilelang.linear.weight import Experts, Weight
from cann_ops_tilelang.runtime import Call

_MOST_ROWS = 24
_TASK_WEIGHTS = 1 << 16


def most_rows(weight: Weight) -> int:
    """Return up to how many rows of one weight these kernels take. It is zero for a shape that does not suit them."""
    weight_format, lanes = operands.format_of(weight), isa.current().lanes
    if not _method(weight_format.is_e2m1).suits(weight_format, weight.width, lanes):
        return 0
    return _MOST_ROWS if weight_format.is_e2m1 else lanes * 3 // 4


def multiply(call: Call, x: Tensor, weight: Weight, bias: Tensor | None, experts: Experts | None, y: Tensor) -> None:
    """Fill the rows of `y` of the experts that have at most `most_rows`."""
    weight_format, lanes, most = operands.format_of(weight), isa.current().lanes, most_rows(weight)
    method, rows, count = (
        _method(weight_format.is_e2m1),
        y.numel() // weight.height,
        len(experts.ends) if experts else 1,
    )
    steps = -(-weight.width // (method.STEP_VECTORS * lanes))
    prepared = call.empty((min(rows, count * most), steps, method.PREPARED_VECTORS * lanes), torch.float32)
    layout = operands.layout_arguments(experts, rows)
    prepare_rows(weight_format.is_e2m1, x.dtype)(rows, prepared.nbytes, x, weight.width, *layout, most, prepared)

    span = -(-_TASK_WEIGHTS // (weight.width * lanes)) * lanes
    slots = min(count, rows)
    stream_weights(weight_format, x.dtype, (x if bias is None else bias).dtype)(
        slots * -(-weight.height // span),
        weight.codes.nbytes // count * slots * -(-rows // (2 * slots)),
        prepared,
        *operands.weight_arguments(weight, experts),
        bias,
        bias is not None,
        *layout,
        most,
        span,
        y,
    )


def _method(is_e2m1: bool) -> ModuleType:
    return integer_dots if is_e2m1 else dots


def _first_prepared(span: Span, most: V.Expr) -> V.Expr:
    """Experts with many rows are not prepared, and so need no room for them."""
    return V.keep(T.min(span.first, span.expert * most))


@cpu.kernel
def prepare_rows(is_e2m1: bool, dtype: torch.dtype) -> V.PrimFunc:
    """A task is one row."""
    method = _method(is_e2m1)
    columns, size = method.STEP_VECTORS * V.lanes(), method.PREPARED_VECTORS * V.lanes()

    @T.prim_func
    def prepare_rows(
        t: T.int64,
        x: flat("x", V.storage(dtype)),
        width: T.int64,
        ends: flat("ends", "int32"),
        experts: T.int64,
        alignment: T.int64,
        rows: T.int64,
        most: T.int64,
        prepared: flat("prepared", "float32"),
    ) -> None:
        with T.Kernel(1):
            own = operands.span_around(Layout(ends, experts, alignment, rows), t)
            if own.rows <= most and t >= own.first and t < own.first + own.rows:
                steps = V.keep(V.ceil_div(width, columns))
                first = V.keep((_first_prepared(own, most) + t - own.first) * steps)
                for step in T.serial(steps):
                    column = V.keep(T.min(step * columns, width - columns))
                    method.prepare(x, t * width + column, step * columns - column, prepared, (first + step) * size)

    return prepare_rows


@cpu.kernel
def stream_weights(weight_format: WeightFormat, dtype: torch.dtype, bias_dtype: torch.dtype) -> V.PrimFunc:
    """A task is `span` rows of one weight.

    With fewer tokens than experts, most experts are idle. The tasks then go by token, and each expert's first token
    stands for it.
    """
    method, lanes = _method(weight_format.is_e2m1), V.lanes()

    @T.prim_func
    def stream_weights(
        task: T.int64,
        prepared: flat("prepared", "float32"),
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
        most: T.int64,
        span: T.int64,
        y: flat("y", V.storage(dtype)),
    ) -> None:
        with T.Kernel(1):
            layout, parts = Layout(ends, experts, alignment, rows), V.keep(V.ceil_div(height, span))
            slot, start = V.keep(V.div(task, parts)), V.keep(V.mod(task, parts) * span)
            found = T.alloc_local((1,), "int64")
            found[0] = slot
            if rows < experts:
                found[0] = operands.span_around(layout, slot).expert
            own = operands.span_of(layout, V.keep(found[0]))
            if own.rows > 0 and own.rows <= most and (rows >= experts or own.first == slot):
                weight = weights.matrix(weight_format, codes, scales, own.expert, height, width)
                steps, first_prepared = (
                    V.keep(V.ceil_div(width, method.STEP_VECTORS * lanes)),
                    _first_prepared(own, most),
                )
                sums, factors = T.alloc_local((_MOST_ROWS, lanes), V.FLOATS), T.alloc_local((1,), V.FLOATS)
                for offset, count in V.pieces(V.keep(T.min(span, height - start)), lanes):
                    n = V.keep(start + offset)
                    for lane, _ in V.pieces(count, ROWS):
                        for token, tokens in V.pieces(own.rows, TOKENS):
                            tile = Tile(weight, n + lane, steps, prepared, first_prepared, token, sums, lane)
                            for size in (1, 2, 3, 4):
                                if tokens == size:
                                    method.multiply(tile, size)
                    operands.tensor_scales(tensor_scale, scale_parts, own.expert, height, n, factors)
                    for t in T.serial(own.rows):
                        totals = P.even_totals(sums[t, 0]) * V.splat(method.unit(weight_format)) * factors[0]
                        operands.store_with_bias(
                            y[(own.first + t) * height + n], totals, bias[own.expert * height + n], has_bias, count
                        )

    return stream_weights
