"""SwiGLU's kernels. A task is one row, and prefetches the next.

Values lie in local arrays, since TileLang's analysis would copy a plain variable's formula into each use, and take
half a minute.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.cpu import decoding, fusing, launching, matrix, scales
from cann_ops_tilelang.codec.cpu.variants import Cast, Encoding
from cann_ops_tilelang.codec.fusion import Fusion
from cann_ops_tilelang.codec.quantized import Quantized
from cann_ops_tilelang.quant.cpu import gates
from cann_ops_tilelang.quant.cpu.gates import PAIR
from cann_ops_tilelang.quant.swiglu_rows import Rows
from cann_ops_tilelang.runtime import Call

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


@dataclass(frozen=True)
class _Rows:
    """A kernel's parameters for `Rows`."""

    ends: V.Buffer
    alignment: V.Expr
    topk_weights: V.Buffer
    routed_scaling_factor: V.Expr
    clamp_value: V.Expr
    experts: V.Expr
    is_weighted: V.Expr

    def weight(self, t: V.Expr) -> V.Expr:
        return V.keep(T.if_then_else(self.is_weighted != 0, self.topk_weights[t] * self.routed_scaling_factor, 1.0))


def _row_arguments(rows: Rows) -> tuple[Any, ...]:
    """Return a launch's values for `_row_parameters` and `gates.parameters`."""
    return *rows, rows.experts, rows.topk_weights is not None, *gates.table_arguments(rows.clamp_value)


def _row_parameters() -> _Rows:
    kinds = {
        "ends": T.Tensor(V.sizes("listed"), "int32"),
        "alignment": T.int64(),
        "topk_weights": T.Tensor(V.sizes("weighted"), "float32"),
        **{name: T.float32() for name in ("routed_scaling_factor", "clamp_value")},
        **{name: T.int64() for name in ("experts", "is_weighted")},
    }
    return _Rows(**{name: builder.arg(name, kind) for name, kind in kinds.items()})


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


def _pair(count: V.Expr) -> list[tuple[V.Expr, V.Expr]]:
    """Return the offset and count of each vector of a pair. A count may exceed a vector, or be below one."""
    return [(k * V.lanes(), count - k * V.lanes()) for k in PAIR]


def _clamped(value: V.Expr, clamp_value: V.Expr) -> V.Expr:
    return V.maximum(-clamp_value, V.minimum(clamp_value, value))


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
    (tokens,) = V.sizes("tokens")

    @T.prim_func
    def swiglu_forward(
        t: T.int64,
        x: matrix.declare("x", dtype),
        y: T.Tensor((tokens,), V.storage(result)),
        counts: T.Tensor((4,), "int64"),
        is_counted: T.int64,
        hidden: T.int64,
        streams: T.int64,
    ) -> None:
        rows, table, target = _row_parameters(), gates.parameters(), fusing.parameters(cast)
        with T.Kernel(1):
            held, silu = fusing.alloc_pieces(cast, torch.float32), T.alloc_local((2,), V.FLOATS)
            is_real, weight = _is_real(t, rows.ends, rows.experts, rows.alignment), rows.weight(t)
            for left, columns in V.pieces(hidden, fusing.piece(cast)):
                first = V.keep(t * hidden + left)
                for offset, count in V.spans(V.keep(T.if_then_else(is_real, columns, 0)), 2 * V.lanes()):
                    d, pair = V.keep(left + offset), _pair(count)
                    for half in (0, 1) if cast is None else (0,):
                        V.prefetch(x[t + 1, half * hidden + d], 2 * V.lanes())
                    gate_at = gates.of_pair(x, t, [(d + step, n) for step, n in pair], rows.clamp_value, table)
                    for k in PAIR:
                        silu[k] = gate_at(k).silu()
                    for k, (step, n) in enumerate(pair):
                        value = _clamped(V.load(x[t, hidden + d + step], n), rows.clamp_value)
                        product = silu[k] * value * V.splat(weight)
                        if cast is None:
                            V.store(y[first + offset + step], product, n, streams)
                        else:
                            held.put(0, offset + step, product)
                if not is_real:
                    for offset, count in V.vectors(columns):
                        if cast is None:
                            V.store(y[first + offset], V.splat(0.0), count, streams)
                        else:
                            held.put(0, offset, V.splat(0.0))
                elif is_counted != 0:
                    _count(counts, x, t, left, columns, hidden, rows.clamp_value)
                if cast is not None:
                    fusing.quantize(target, t, left, columns, held, 0, [lambda row, d: x[row, hidden + d]])

    return swiglu_forward


def _hold(held: fusing.Pieces, half: V.Expr, left: V.Expr, _row: V.Expr, d: V.Expr, values: V.Expr, _: V.Expr) -> None:
    held.put(half, d - left, V.from_bits(V.as_high_halves(values)) if values.dtype == V.HALVES else values)


def _held(decoded: fusing.Pieces, half: int, offset: V.Expr, step: V.Expr, count: V.Expr) -> V.Expr:
    return V.if_less(0, T.min(count, 1), decoded.get(half, offset + step, count), 0.0)


def _loaded(x: V.Buffer, row: V.Expr, column: V.Expr, step: V.Expr, count: V.Expr) -> V.Expr:
    return V.load(x[row, column + step], count)


@T.macro
def _keep(found: V.Buffer, held: fusing.Pieces | None, half: int, k: int, offset: V.Expr, gradient: V.Expr) -> None:
    """Keep a vector of a pair until it is stored. Rounded at once, it takes one register less."""
    found[half, k] = V.round_to_bfloat(gradient) if found.dtype == V.HALVES else gradient
    if held is not None:
        held.put(half, offset + k * V.lanes(), gradient)


@cpu.kernel
def swiglu_backward(
    kind: torch.dtype | Encoding, dtype: torch.dtype, result: torch.dtype, cast: Cast | None
) -> V.PrimFunc:
    """With a cast, a piece of each half is decoded, and its gradient is then encoded."""
    tokens, hidden = V.sizes("tokens", "hidden")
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
    ) -> None:
        rows, table, target = _row_parameters(), gates.parameters(), fusing.parameters(cast)
        with T.Kernel(1):
            held = fusing.alloc_pieces(cast, torch.float32, 2)
            decoded: Any = None if cast is None else fusing.alloc_exact(cast, torch.float32, 2)
            source = decoding.reader(kind, x, x_sf, 1, x.shape[0]) if isinstance(kind, Encoding) else None
            found = T.alloc_local((2, 2), V.HALVES if result == torch.bfloat16 else V.FLOATS)
            sigmoid, through, raw, value, by_value, total = [T.alloc_local((1,), V.FLOATS) for _ in range(6)]
            is_real, weight = _is_real(t, rows.ends, rows.experts, rows.alignment), rows.weight(t)
            total[0] = V.splat(0.0)
            for left, columns in V.pieces(hidden, fusing.piece(cast)):
                if source is not None:
                    for half in T.serial(T.if_then_else(is_real, 2, 0)):
                        first = V.keep(half * hidden + left)
                        decoding.decode(
                            source, t, t + 1, first, first + columns, partial(_hold, decoded, half, first), True
                        )
                for offset, count in V.spans(V.keep(T.if_then_else(is_real, columns, 0)), 2 * V.lanes()):
                    d, pair = V.keep(left + offset), _pair(count)
                    V.prefetch(act_x_grad[t + 1, d], 2 * V.lanes())
                    for half in (0, 1):
                        V.prefetch(x[t + 1, half * hidden + d], 2 * V.lanes())
                    if cast is None:
                        gate_at = gates.of_pair(x, t, [(d + step, n) for step, n in pair], rows.clamp_value, table)
                        value_at = partial(_loaded, x, t, hidden + d)
                    else:
                        gate_at = gates.computed([_held(decoded, 0, offset, *span) for span in pair], rows.clamp_value)
                        value_at = partial(_held, decoded, 1, offset)
                    for k, (step, n) in enumerate(pair):
                        gate = gate_at(k)
                        sigmoid[0] = gate.sigmoid()
                        through[0] = V.load(act_x_grad[t, d + step], n) * sigmoid[0]
                        raw[0] = value_at(step, n)
                        value[0] = _clamped(raw[0], rows.clamp_value)
                        by_value[0] = through[0] * value[0]
                        total[0] = V.fma(by_value[0], gate.clamped, total[0])
                        to_value = through[0] * V.splat(weight) * gate.clamped
                        _keep(found, held, 1, k, offset, V.if_equal(V.bits(value[0]), V.bits(raw[0]), to_value, 0.0))
                        slope = V.fma(gate.clamped, V.splat(1.0) - sigmoid[0], 1.0) * V.splat(weight)
                        to_gate = V.if_less(rows.clamp_value, gate.raw, 0.0, by_value[0] * slope)
                        _keep(found, held, 0, k, offset, to_gate)
                    for half in (0, 1):  # a pair fills a cache line, which streaming needs
                        for k, (step, n) in enumerate(pair):
                            V.store(x_grad[t, half, d + step], found[half, k], n, streams)
                    if do_recompute != 0:
                        for k, (step, n) in enumerate(pair):
                            y = gate_at(k).silu() * _clamped(value_at(step, n), rows.clamp_value) * V.splat(weight)
                            V.store(act_out[t, d + step], y, n, streams)
                for offset, count in V.vectors(V.keep(T.if_then_else(is_real, 0, columns))):
                    for half in (0, 1):
                        V.store(x_grad[t, half, left + offset], V.splat(0.0), count)
                        if cast is not None:
                            held.put(half, offset, V.splat(0.0))
                    if do_recompute != 0:
                        V.store(act_out[t, left + offset], V.splat(0.0), count)
                if cast is not None:
                    for half in T.serial(2):
                        fusing.quantize(target, t, V.keep(half * hidden + left), columns, held, half)
            if rows.is_weighted != 0:
                weight_grad[t] = T.if_then_else(is_real, V.total(total[0]) * rows.routed_scaling_factor, 0.0)

    return swiglu_backward
