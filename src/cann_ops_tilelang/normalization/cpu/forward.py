"""The norms' forward. A task is one row, which it holds in the cache. Only the dtypes and the cast choose a kernel."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.cpu import fusing, matrix
from cann_ops_tilelang.codec.cpu.launching import with_adjacent_columns
from cann_ops_tilelang.codec.cpu.variants import Cast
from cann_ops_tilelang.codec.fusion import Fusion
from cann_ops_tilelang.normalization.operands import HIDDEN, Formula, Inputs
from cann_ops_tilelang.runtime import Call


class _Options(NamedTuple):
    """The steps that a launch takes. A kernel gets each as an integer."""

    has_x2: Any
    has_residual: Any
    has_weight: Any
    has_bias: Any
    has_out: Any
    has_sum: Any
    is_scaled: Any
    centres: Any
    rounds: Any
    streams_out: Any
    streams_sum: Any


def forward(
    call: Call,
    *,
    inputs: Inputs,
    formula: Formula,
    out: Tensor | None,
    residual_out: Tensor | None,
    rstd: Tensor,
    fusion: Fusion | None,
) -> None:
    x, weight, results = with_adjacent_columns(inputs.x), inputs.weight, (out, residual_out)
    streams = [
        each is not None and cpu.should_stream(each, math.gcd(x.shape[1], each.stride(0)) * each.itemsize)
        for each in results
    ]
    given = [each is not None for each in (*inputs[1:], *results, formula.x_scale)]
    options = _Options._make([*given, not formula.is_rms_norm, formula.down_cast_before_norm, *streams])
    # A matrix that the call does not have still needs a stride.
    matrices = (x if each is None else with_adjacent_columns(each) for each in (*inputs[1:3], *results))
    scalars = formula.eps, formula.out_scale, formula.x_scale or 0.0
    dtypes = x.dtype, (x if weight is None else weight).dtype, (x if out is None else out).dtype
    arguments = x, *matrices, weight, inputs.bias, rstd, *scalars, *options
    fusing.launch(call, partial(norm_forward, *dtypes), len(x), 2 * x.nbytes, arguments, fusion)


def _rounded(values: V.Expr, dtype: torch.dtype) -> V.Expr:
    return V.from_bits(V.as_high_halves(V.round_to_bfloat(values))) if dtype == torch.bfloat16 else values


@cpu.kernel
def norm_forward(
    dtype: torch.dtype, weight_dtype: torch.dtype, out_dtype: torch.dtype, cast: Cast | None
) -> V.PrimFunc:
    tokens, length = V.sizes("tokens", "length")

    @T.prim_func
    def norm_forward(
        t: T.int64,
        x: matrix.declare("x", dtype),
        x2: matrix.declare("x2", dtype),
        residual: matrix.declare("residual", dtype),
        out: matrix.declare("out", out_dtype),
        residual_out: matrix.declare("residual_out", dtype),
        weight: T.Tensor((length,), V.storage(weight_dtype)),
        bias: T.Tensor((length,), V.storage(dtype)),
        rstd: T.Tensor((tokens,), "float32"),
        eps: T.float32,
        out_scale: T.float32,
        x_scale: T.float32,
    ) -> None:
        options = _Options._make(builder.arg(name, T.int64()) for name in _Options._fields)
        target = fusing.parameters(cast)
        with T.Kernel(1):
            hidden, lanes = x.shape[1], V.lanes()
            row, now = T.alloc_local((HIDDEN.cpu // lanes,), V.FLOATS), T.alloc_local((3,), V.FLOATS)
            held = fusing.alloc_pieces(cast, dtype)
            is_plain = V.keep(options.has_x2 + options.is_scaled + options.has_residual + options.centres) == 0
            now[1] = V.splat(0.0)
            if is_plain:  # the row is read again from x
                now[2] = V.splat(0.0)
                for start, length in V.spans(hidden, 2 * lanes):
                    for k in (0, 1):  # one sum would wait for each of its steps
                        plain = V.keep(V.load(x[t, start + k * lanes], length - k * lanes))
                        now[1 + k] = V.fma(plain, plain, now[1 + k])
                now[1] = now[1] + now[2]
            else:
                for d, count in V.vectors(hidden):
                    now[0] = V.load(x[t, d], count)
                    if options.has_x2 != 0:
                        V.prefetch(x2[t + 1, d])
                        now[0] = _rounded(now[0] + V.load(x2[t, d], count), dtype)
                    if options.is_scaled != 0:
                        now[0] = _rounded(now[0] * V.splat(x_scale), dtype)
                    if options.has_residual != 0:
                        V.prefetch(residual[t + 1, d])
                        now[0] = now[0] + V.load(residual[t, d], count)
                        narrow = V.round_to_bfloat(now[0]) if dtype == torch.bfloat16 else now[0]
                        if options.has_sum != 0:
                            V.store(residual_out[t, d], narrow, count, options.streams_sum)
                        if options.rounds != 0 if dtype == torch.bfloat16 else False:
                            now[0] = V.from_bits(V.as_high_halves(narrow))
                    row[V.div(d, lanes)] = now[0]
                    now[1] = V.fma(now[0], now[0], now[1])

            size = T.cast(hidden, "float32")
            if options.centres != 0:
                now[0] = V.splat(0.0)
                for vector in T.serial(V.ceil_div(hidden, lanes)):
                    now[0] = now[0] + row[vector]
                mean = V.splat(V.total(now[0]) / size)
                now[1] = V.splat(0.0)
                for d, count in V.vectors(hidden):
                    centred = V.if_less(V.lane_indices(), count, row[V.div(d, lanes)] - mean, 0.0)
                    row[V.div(d, lanes)] = centred
                    now[1] = V.fma(centred, centred, now[1])
            factor = V.keep(1.0 / V.libm("sqrtf", V.total(now[1]) / size + eps))
            rstd[t] = factor

            for left, columns in [(0, hidden)] if cast is None else V.pieces(hidden, fusing.piece(cast)):
                for offset, count in V.vectors(columns):
                    d = left + offset
                    V.prefetch(x[t + 1, d])
                    if is_plain:
                        now[0] = V.load(x[t, d], count) * V.splat(factor * out_scale)
                    else:
                        now[0] = row[V.div(d, lanes)] * V.splat(factor * out_scale)
                    if options.has_weight != 0:
                        now[0] = now[0] * V.load(weight[d], count)
                    if options.has_bias != 0:
                        now[0] = now[0] + V.load(bias[d], count)
                    if cast is not None:
                        held.put(0, offset, now[0])
                    if True if cast is None else options.has_out != 0:
                        V.store(out[t, d], now[0], count, options.streams_out)
                if cast is not None:
                    fusing.quantize(target, t, left, columns, held)

    return norm_forward
