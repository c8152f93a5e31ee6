"""SwiGLU's kernels. A task is one row, and prefetches the next."""

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import decoding, fusing, launching, matrix, scales
from cann_ops_tilelang.codec.cpu.variants import Cast, Encoding
from cann_ops_tilelang.codec.fusion import Fusion
from cann_ops_tilelang.codec.quantized import Quantized
from cann_ops_tilelang.quant.swiglu_rows import Rows
from cann_ops_tilelang.runtime import Call

# The polynomial that is closest to 2^f for |f| <= 1/2, with a relative error of 1.1e-7.
_EXP2 = 0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0
_ROUNDER = 1.5 * 2.0**23 + 127  # adding it leaves the exponent field of the nearest power of two in the low bits
_LOWEST_GATE, _HIGHEST_GATE = -89.0, 87.0  # that field is then from 1 to 255, which is infinity
_RELAXED = 0


def forward(
    call: Call, *, x: Tensor, rows: Rows, y: Tensor | None, fusion: Fusion | None, counts: Tensor | None
) -> None:
    hidden, dtype = x.shape[1] // 2, torch.float32 if y is None else y.dtype
    bypasses_cache = y is not None and cpu.should_stream(y, hidden * y.itemsize)
    inputs = (
        launching.with_adjacent_columns(x),
        y,
        counts,
        counts is not None,
        hidden,
        bypasses_cache,
        *_row_arguments(rows),
    )
    fusing.launch(call, partial(swiglu_forward, x.dtype, dtype), len(x), 2 * x.nbytes, inputs, fusion)


def backward(
    call: Call,
    *,
    x: Tensor | Quantized,
    act_x_grad: Tensor,
    rows: Rows,
    x_grad: Tensor,
    weight_grad: Tensor | None,
    act_out: Tensor | None,
    fusion: Fusion | None,
) -> None:
    count, hidden = act_x_grad.shape
    *source, kind = (
        (launching.with_adjacent_columns(x), None, x.dtype) if isinstance(x, Tensor) else launching.readable(x)
    )
    bypasses_cache = cpu.should_stream(x_grad, hidden * x_grad.itemsize, *(() if act_out is None else (act_out,)))
    inputs = *source, act_x_grad, x_grad, weight_grad, act_out, act_out is not None, bypasses_cache
    kernel_for = partial(swiglu_backward, kind, act_x_grad.dtype, x_grad.dtype)
    fusing.launch(call, kernel_for, count, 3 * x_grad.nbytes, (*inputs, *_row_arguments(rows)), fusion)


def _row_arguments(rows: Rows) -> tuple[Any, ...]:
    return *rows, rows.experts, rows.topk_weights is not None


@T.macro
def _is_real(t: V.Expr, ends: V.Buffer, experts: V.Expr, alignment: V.Expr) -> V.Expr:
    """Find the first expert that ends after the last multiple of the alignment. No other can have the row."""
    start, bounds = V.keep(t - V.mod(t, alignment)), T.alloc_local((2,), "int64")
    bounds[0] = 0
    bounds[1] = experts
    while bounds[0] < bounds[1]:
        middle = V.keep((bounds[0] + bounds[1]) >> 1)
        if ends[middle] > start:
            bounds[1] = middle
        else:
            bounds[0] = middle + 1
    return V.keep(T.if_then_else(bounds[0] < experts, T.cast(t < ends[bounds[0]], "int64"), experts == 0)) != 0


@T.macro
def _clamped(gate: V.Expr, value: V.Expr, clamp_value: V.Expr) -> tuple[V.Expr, V.Expr, V.Expr]:
    """Return both within the clamp, and `1 + exp(-gate)`. In this order the operands pass a NaN on."""
    # TileLang's analysis copies a plain variable's formula into each use, and would take half a minute over these.
    kept = T.alloc_local((3,), V.FLOATS)
    kept[0] = V.minimum(clamp_value, gate)
    exponent = V.maximum(V.minimum(kept[0], _HIGHEST_GATE), _LOWEST_GATE)
    shifted = V.fma(exponent, -math.log2(math.e), _ROUNDER)
    kept[1] = V.fma(exponent, -math.log2(math.e), V.splat(_ROUNDER) - shifted)
    power = reduce(lambda higher, coefficient: V.fma(higher, kept[1], coefficient), _EXP2)
    kept[2] = V.fma(power, V.from_bits(V.bits(shifted) << 23), 1.0)
    return kept[0], V.maximum(-clamp_value, V.minimum(clamp_value, value)), kept[2]


@T.macro
def _count(
    counts: V.Buffer, x: V.Buffer, t: V.Expr, left: V.Expr, columns: V.Expr, hidden: V.Expr, clamp_value: V.Expr
) -> None:
    """Add a piece to the counts. It is still in the cache, and so short that floats count it exactly."""
    beyond = T.alloc_local((3,), V.FLOATS)
    for k in range(3):
        beyond[k] = V.splat(0.0)
    for offset, count in V.vectors(columns):
        gate, value = V.load(x[t, left + offset], count), V.load(x[t, hidden + left + offset], count)
        for k, (lesser, greater) in enumerate([(clamp_value, gate), (clamp_value, value), (value, -clamp_value)]):
            beyond[k] = beyond[k] + V.if_less(lesser, greater, 1.0, 0.0)
    for k, found in enumerate([*(V.total(beyond[k]) for k in (0, 1, 2)), columns]):
        T.call_extern("int64", "__atomic_fetch_add", T.address_of(counts[k]), T.cast(found, "int64"), _RELAXED)


@cpu.kernel
def swiglu_forward(dtype: torch.dtype, result: torch.dtype, cast: Cast | None) -> V.PrimFunc:
    tokens, listed = V.sizes("tokens", "listed")

    @T.prim_func
    def swiglu_forward(
        t: T.int64,
        x: matrix.declare("x", dtype),
        y: T.Tensor((tokens,), V.storage(result)),
        counts: T.Tensor((4,), "int64"),
        is_counted: T.int64,
        hidden: T.int64,
        streams: T.int64,
        ends: T.Tensor((listed,), "int32"),
        alignment: T.int64,
        topk_weights: T.Tensor((tokens,), "float32"),
        routed_scaling_factor: T.float32,
        clamp_value: T.float32,
        experts: T.int64,
        is_weighted: T.int64,
    ) -> None:
        target = fusing.parameters(cast)
        with T.Kernel(1):
            held = fusing.alloc_pieces(cast, torch.float32)
            is_real = _is_real(t, ends, experts, alignment)
            weight = V.keep(T.if_then_else(is_weighted != 0, topk_weights[t] * routed_scaling_factor, 1.0))
            for left, columns in V.pieces(hidden, fusing.piece(cast)):
                results, first = (y, V.keep(t * hidden + left)) if cast is None else (held, 0)
                if is_real:
                    for offset, count in V.vectors(columns):
                        d = left + offset
                        V.prefetch(x[t + 1, d])
                        if cast is None:
                            V.prefetch(x[t + 1, hidden + d])
                        gate, value, divisor = _clamped(
                            V.load(x[t, d], count), V.load(x[t, hidden + d], count), clamp_value
                        )
                        product = gate / divisor * value * V.splat(weight)
                        V.store(results[first + offset], product, count, streams if cast is None else 0)
                    if is_counted != 0:
                        _count(counts, x, t, left, columns, hidden, clamp_value)
                else:
                    for offset, count in V.vectors(columns):
                        V.store(results[first + offset], V.splat(0.0), count, streams if cast is None else 0)
                if cast is not None:
                    upcoming = [lambda row, d: x[row, hidden + d]]
                    fusing.quantize(target, t, left, columns, torch.float32, lambda d: held[d], upcoming)

    return swiglu_forward


def _held_at(held: V.Buffer, half: V.Expr, d: V.Expr) -> V.Expr:
    return held[half, d]


@T.macro
def _hold(held: V.Buffer, half: V.Expr, left: V.Expr, _: V.Expr, d: V.Expr, values: V.Expr, count: V.Expr) -> None:
    wide = V.from_bits(V.as_high_halves(values)) if values.dtype == V.HALVES else values
    V.store(held[half, d - left], wide, count)


@cpu.kernel
def swiglu_backward(
    kind: torch.dtype | Encoding, dtype: torch.dtype, result: torch.dtype, cast: Cast | None
) -> V.PrimFunc:
    """With a cast, a piece of each half is decoded, replaced by its gradient, and encoded."""
    tokens, hidden, listed = V.sizes("tokens", "hidden", "listed")
    element = V.storage(result)

    @T.prim_func
    def swiglu_backward(
        t: T.int64,
        x: matrix.declare("x", kind),
        x_sf: scales.declare("x_sf", kind if isinstance(kind, Encoding) else None),
        act_x_grad: T.Tensor((tokens, hidden), V.storage(dtype)),
        x_grad: T.Tensor((tokens, 2, hidden), element),
        weight_grad: T.Tensor((tokens,), "float32"),
        act_out: T.Tensor((tokens, hidden), element),
        do_recompute: T.int64,
        streams: T.int64,
        ends: T.Tensor((listed,), "int32"),
        alignment: T.int64,
        topk_weights: T.Tensor((tokens,), "float32"),
        routed_scaling_factor: T.float32,
        clamp_value: T.float32,
        experts: T.int64,
        is_weighted: T.int64,
    ) -> None:
        target = fusing.parameters(cast)
        with T.Kernel(1):
            held = fusing.alloc_pieces(cast, torch.float32, 2)
            source = decoding.reader(kind, x, x_sf, 1, x.shape[0]) if isinstance(kind, Encoding) else None
            staged = T.alloc_local((3, V.RUN), element)
            found, total = T.alloc_local((2,), V.FLOATS), T.alloc_local((1,), V.FLOATS)
            is_real = _is_real(t, ends, experts, alignment)
            weight = V.keep(T.if_then_else(is_weighted != 0, topk_weights[t] * routed_scaling_factor, 1.0))
            total[0] = V.splat(0.0)
            for left, columns in V.pieces(hidden, fusing.piece(cast)):
                if source is not None:
                    for half in T.serial(2):
                        first = V.keep(half * hidden + left)
                        if is_real:
                            decoding.decode(
                                source, t, t + 1, first, first + columns, partial(_hold, held, half, first), True
                            )
                        else:
                            for offset, count in V.vectors(columns):
                                V.store(held[half, offset], V.splat(0.0), count)
                if not is_real:
                    for offset, count in V.vectors(3 * V.RUN):
                        V.store(staged[0, offset], V.splat(0.0), count)
                for start, run in V.pieces(columns, V.RUN):
                    column = V.keep(left + start)
                    for offset, count in V.vectors(V.keep(T.if_then_else(is_real, run, 0))):
                        place, d = V.keep(start + offset), V.keep(column + offset)
                        V.prefetch(act_x_grad[t + 1, d])
                        V.prefetch(x[t + 1, d])
                        V.prefetch(x[t + 1, hidden + d])
                        raw_gate = V.load(x[t, d] if cast is None else held[0, place], count)
                        raw_value = V.load(x[t, hidden + d] if cast is None else held[1, place], count)
                        grad = V.load(act_x_grad[t, d], count)
                        gate, value, divisor = _clamped(raw_gate, raw_value, clamp_value)
                        found[0] = V.splat(1.0) / divisor
                        found[1] = grad * V.splat(weight) * found[0]
                        to_gate = found[1] * value * V.fma(gate, V.splat(1.0) - found[0], 1.0)
                        found[0] = V.if_less(clamp_value, raw_gate, 0.0, to_gate)
                        found[1] = V.if_less(
                            clamp_value, V.from_bits(V.magnitude_bits(raw_value)), 0.0, found[1] * gate
                        )
                        for half in (0, 1):
                            V.store(staged[half, offset], found[half], V.lanes())
                            if cast is not None:
                                V.store(held[half, place], found[half], V.lanes())
                        if is_weighted != 0 or do_recompute != 0:
                            activation = gate / divisor * value
                            total[0] = V.fma(grad, activation, total[0])
                            if do_recompute != 0:
                                V.store(staged[2, offset], activation * V.splat(weight), V.lanes())
                    V.copy_run(x_grad[t, 0, column], staged[0, 0], run, streams)
                    V.copy_run(x_grad[t, 1, column], staged[1, 0], run, streams)
                    if do_recompute != 0:
                        V.copy_run(act_out[t, column], staged[2, 0], run, streams)
                if cast is not None:
                    for half in T.serial(2):
                        first = V.keep(half * hidden + left)
                        fusing.quantize(target, t, first, columns, torch.float32, partial(_held_at, held, half))
            if is_weighted != 0:
                weight_grad[t] = T.if_then_else(is_real, V.total(total[0]) * routed_scaling_factor, 0.0)

    return swiglu_backward
