"""The product for few rows, which reading and decoding the weights bounds.

One kernel rearranges `x`. The other reads each weight once, decodes it in registers and takes dot products.
"""

import math
from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import weights
from cann_ops_tilelang.codec.weight_format import WeightFormat
from cann_ops_tilelang.linear.cpu import operands
from cann_ops_tilelang.linear.cpu.dots import FloatDots
from cann_ops_tilelang.linear.cpu.integer_dots import IntegerDots
from cann_ops_tilelang.linear.cpu.operands import Layout, Span
from cann_ops_tilelang.linear.cpu.steps import ROWS, Tile
from cann_ops_tilelang.linear.weight import Experts, Weight
from cann_ops_tilelang.runtime import Call

Method = FloatDots | IntegerDots

_MOST_ROWS = 24
_MOST_ROWS_BESIDE_BFLOAT_UNITS = 8
_LONGEST_STEP = 128
_TASK_WEIGHTS = 1 << 16


def most_rows(x: Tensor, weight: Weight) -> int:
    """Return up to how many rows of one weight these kernels take. It is zero for a shape that does not suit them."""
    weight_format, lanes = weight.format, isa.current().lanes
    if not _method(weight_format).suits(weight_format, weight.width, lanes):
        return 0
    if operands.unit_for(x, weight.codes) != "fp32":
        return _MOST_ROWS_BESIDE_BFLOAT_UNITS
    return _MOST_ROWS if weight_format.is_e2m1 else lanes * 5 // 8


def multiply(
    call: Call, x: Tensor, weight: Weight, bias: Tensor | None, experts: Experts | None, most: int, y: Tensor
) -> None:
    """Fill the rows of `y` of the experts that have at most `most`, which `most_rows` gave."""
    weight_format, lanes = weight.format, isa.current().lanes
    method, rows, count = _method(weight_format), y.numel() // weight.height, len(experts.ends) if experts else 1
    pitch = (-(-weight.width // (method.step_vectors * lanes)) * method.prepared_vectors + 1) * lanes
    prepared = call.empty((min(rows, count * most), pitch), torch.float32)
    layout = operands.layout_arguments(experts, rows)
    prepare_rows(method, x.dtype)(rows, 4 * prepared.nbytes, x, weight.width, *layout, most, prepared, pitch)

    span, slots = -(-_TASK_WEIGHTS // (weight.width * lanes)) * lanes, min(count, rows)
    stream_weights(method, weight_format, x.dtype, (x if bias is None else bias).dtype)(
        slots * -(-weight.height // span),
        (slots + rows) * weight.height * weight.width,
        prepared,
        pitch,
        *operands.weight_arguments(weight, experts),
        bias,
        bias is not None,
        *layout,
        most,
        span,
        y,
    )


def _method(weight_format: WeightFormat) -> Method:
    if weight_format.is_e2m1:
        return IntegerDots()
    # Converting fp16 holds back AMD's first processors with AVX2.
    is_faster = isa.current() is isa.AVX2 and isa.multiplies_subnormals_quickly()
    is_tiny = is_faster and weight_format.is_e4m3 and weight_format.block_columns % 32 == 0
    step = math.gcd(weight_format.block_columns, _LONGEST_STEP)
    return FloatDots(is_tiny, pairs=max(step // (2 * isa.current().lanes), 1))


def _first_prepared(span: Span, most: V.Expr) -> V.Expr:
    """Experts with many rows are not prepared, and so need no room for them."""
    return V.keep(T.min(span.first, span.expert * most))


@cpu.kernel
def prepare_rows(method: Method, dtype: torch.dtype) -> V.PrimFunc:
    """A task is one row."""

    @T.prim_func
    def prepare_rows(
        t: T.int64,
        x: P.flat("x", V.storage(dtype)),
        width: T.int64,
        ends: P.flat("ends", "int32"),
        experts: T.int64,
        alignment: T.int64,
        rows: T.int64,
        most: T.int64,
        prepared: P.flat("prepared", "float32"),
        pitch: T.int64,
    ) -> None:
        with T.Kernel(1):
            own = operands.span_around(Layout(ends, experts, alignment, rows), t)
            if own.rows <= most and t >= own.first and t < own.first + own.rows:
                method.prepare(
                    x, t * width, width, prepared, V.keep((_first_prepared(own, most) + t - own.first) * pitch)
                )

    return prepare_rows


@cpu.kernel
def stream_weights(
    method: Method, weight_format: WeightFormat, dtype: torch.dtype, bias_dtype: torch.dtype
) -> V.PrimFunc:
    """A task is `span` rows of one weight.

    With fewer tokens than experts, most experts are idle. The tasks then go by token, and each expert's first token
    stands for it.
    """
    lanes = V.lanes()

    @T.prim_func
    def stream_weights(
        task: T.int64,
        prepared: P.flat("prepared", "float32"),
        pitch: T.int64,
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
        most: T.int64,
        span: T.int64,
        y: P.flat("y", V.storage(dtype)),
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
                steps = V.keep(V.ceil_div(width, method.step_vectors * lanes))
                first = V.keep(_first_prepared(own, most) * pitch)
                sums, factors = T.alloc_local((_MOST_ROWS, lanes), V.FLOATS), T.alloc_local((1,), V.FLOATS)
                for offset, count in V.pieces(V.keep(T.min(span, height - start)), lanes):
                    n = V.keep(start + offset)
                    for lane, _ in V.pieces(count, ROWS):
                        tile_at = partial(Tile, weight, n + lane, steps, prepared, first, pitch, sums=sums, lane=lane)
                        for four in T.serial(own.rows >> 2):
                            method.multiply(tile_at(4 * four), 4)
                        if P.opaque(own.rows & 2) != 0:
                            method.multiply(tile_at(own.rows & -4), 2)
                        if P.opaque(own.rows & 1) != 0:
                            method.multiply(tile_at(own.rows - 1), 1)
                    operands.tensor_scales(tensor_scale, scale_parts, own.expert, height, n, factors)
                    for t in T.serial(own.rows):
                        lacking = P.load_split(prepared[first + (t + 1) * pitch - lanes]) * V.splat(
                            method.unit(weight_format)
                        )
                        totals = P.even_totals(sums[t, 0]) * lacking * factors[0]
                        operands.store_with_bias(
                            y[(own.first + t) * height + n], totals, bias[own.expert * height + n], has_bias, count
                        )

    return stream_weights
