"""RMSNorm's backward. A task is a slice of the tokens. Their count alone fixes the slices, and so every sum."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import matrix
from cann_ops_tilelang.codec.cpu.launching import with_adjacent_columns
from cann_ops_tilelang.normalization.operands import HIDDEN
from cann_ops_tilelang.runtime import Call

# A slice's sums then take 1% of its bytes or less.
_SLICE_TOKENS, _MOST_SLICES = 128, 128


def backward(
    call: Call,
    *,
    out_grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    residual_out_grad: Tensor | None,
    out_scale: float,
    x_grad: Tensor,
    weight_grad: Tensor,
    accumulates: bool,
) -> None:
    tokens, hidden = x.shape
    slices = min(-(-tokens // _SLICE_TOKENS), _MOST_SLICES)
    partials = None if weight is None else call.empty((slices, hidden), torch.float32)
    matrices = map(with_adjacent_columns, (out_grad, x, x if residual_out_grad is None else residual_out_grad))
    flags = weight is not None, residual_out_grad is not None, cpu.should_stream(x_grad, hidden * x.itemsize)
    kernel = norm_backward(x.dtype, (x if weight is None else weight).dtype)
    kernel(slices, 3 * x.nbytes, x_grad, *matrices, weight, rstd, partials, out_scale, slices, *flags)
    if partials is not None:
        add_partials(weight_grad.dtype)(1, 0, partials, weight_grad, accumulates)


@cpu.kernel
def norm_backward(dtype: torch.dtype, weight_dtype: torch.dtype) -> V.PrimFunc:
    tokens, hidden = V.sizes("tokens", "hidden")

    @T.prim_func
    def norm_backward(
        task: T.int64,
        x_grad: T.Tensor((tokens, hidden), V.storage(dtype)),
        out_grad: matrix.declare("out_grad", dtype),
        x: matrix.declare("x", dtype),
        residual_out_grad: matrix.declare("residual_out_grad", dtype),
        weight: T.Tensor((hidden,), V.storage(weight_dtype)),
        rstd: T.Tensor((tokens,), "float32"),
        partials: T.Tensor((_MOST_SLICES, hidden), "float32"),
        out_scale: T.float32,
        slices: T.int64,
        has_weight: T.int64,
        has_residual: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            lanes = V.lanes()
            sums, now = T.alloc_local((HIDDEN.cpu // lanes,), V.FLOATS), T.alloc_local((2,), V.FLOATS)
            for vector in T.serial(V.ceil_div(hidden, lanes)):
                sums[vector] = V.splat(0.0)
            for t in T.serial(V.div(tokens * task, slices), V.div(tokens * (task + 1), slices)):
                factor = V.keep(rstd[t])
                now[1] = V.splat(0.0)
                for d, count in V.vectors(hidden):
                    V.prefetch(x[t + 1, d])
                    product = V.load(x[t, d], count) * V.splat(factor) * V.load(out_grad[t, d], count)
                    if has_weight != 0:
                        sums[V.div(d, lanes)] = sums[V.div(d, lanes)] + product
                        now[1] = V.fma(product, V.load(weight[d], count), now[1])
                    else:
                        now[1] = now[1] + product
                pull = V.keep(-V.total(now[1]) / T.cast(hidden, "float32") * factor)
                scale = V.splat(factor * out_scale)
                for d, count in V.vectors(hidden):
                    V.prefetch(out_grad[t + 1, d])
                    now[0] = V.load(out_grad[t, d], count)
                    if has_weight != 0:
                        now[0] = now[0] * V.load(weight[d], count)
                    now[0] = V.fma(V.load(x[t, d], count), pull, now[0]) * scale
                    if has_residual != 0:
                        V.prefetch(residual_out_grad[t + 1, d])
                        now[0] = now[0] + V.load(residual_out_grad[t, d], count)
                    V.store(x_grad[t, d], now[0], count, bypasses_cache)
            if has_weight != 0:
                for d, count in V.vectors(hidden):
                    V.store(partials[task, d], sums[V.div(d, lanes)] * V.splat(out_scale), count)

    return norm_backward


@cpu.kernel
def add_partials(dtype: torch.dtype) -> V.PrimFunc:
    slices, hidden = V.sizes("slices", "hidden")

    @T.prim_func
    def add_partials(
        task: T.int64,
        partials: T.Tensor((slices, hidden), "float32"),
        weight_grad: T.Tensor((hidden,), V.storage(dtype)),
        accumulates: T.int64,
    ) -> None:
        with T.Kernel(1):
            total = T.alloc_local((1,), V.FLOATS)
            for d, count in V.vectors(hidden):
                total[0] = V.load(partials[0, d], count)
                for later in T.serial(1, slices):
                    total[0] = total[0] + V.load(partials[later, d], count)
                if accumulates != 0:
                    total[0] = total[0] + V.load(weight_grad[d], count)
                V.store(weight_grad[d], total[0], count)

    return add_partials
