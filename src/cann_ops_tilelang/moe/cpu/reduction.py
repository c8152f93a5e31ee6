"""The kernels of the reduction. A task is one token."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import elements
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.moe.arguments import MOST_SLOTS, Reduction
from cann_ops_tilelang.runtime import Call

_SUMS = 0, 1, 2, 3  # vectors that are summed side by side, so that a row's address and factor are loaded seldom


def forward(call: Call, *, inputs: Reduction, out: Tensor) -> None:
    given = (each is not None for each in (inputs.scale, inputs.topk_weights, inputs.sf))
    traffic = out.nbytes * (inputs.token_topk_to_pos.shape[1] + 1)
    bypasses_cache = cpu.should_stream(out, out.shape[1] * out.itemsize)
    sum_rows(inputs.x.dtype, out.dtype)(len(out), traffic, *inputs, out, *given, bypasses_cache)


def backward(
    call: Call,
    *,
    grad: Tensor,
    x: Tensor,
    topk_weights: Tensor,
    token_topk_to_pos: Tensor,
    grad_x: Tensor,
    grad_weights: Tensor,
) -> None:
    bypasses_cache = cpu.should_stream(grad_x, x.shape[1] * x.itemsize)
    tensors = grad, x, topk_weights, token_topk_to_pos, grad_x, grad_weights
    sum_rows_backward(x.dtype)(len(grad), 2 * x.nbytes, *tensors, bypasses_cache)


@T.macro
def _e4m3_codes(values: V.Expr, multiplier: V.Expr) -> V.Expr:
    cut = elements.cut_product(values, V.splat(multiplier), E4M3, "rint", None)
    codes = elements.encode_bfloats(cut, V.halves(elements.bfloat_offset(V.float_bits(1.0), E4M3)), E4M3, "rint", False)
    return V.if_less(V.halves(0x7F80), cut & V.halves(0x7FFF), V.halves(0x7F), codes)


@cpu.kernel
def sum_rows(dtype: torch.dtype, out_dtype: torch.dtype) -> V.PrimFunc:
    tokens, topk, rows, hidden, slots = V.sizes("tokens", "topk", "rows", "hidden", "slots")
    lanes = V.lanes()

    @T.prim_func
    def sum_rows(
        t: T.int64,
        x: T.Tensor((rows, hidden), V.storage(dtype)),
        scale: T.Tensor((rows,), "float32"),
        topk_weights: T.Tensor((slots,), "float32"),
        token_topk_to_pos: T.Tensor((tokens, topk), "int32"),
        sf: T.Tensor((1,), "float32"),
        out: T.Tensor((tokens, hidden), V.storage(out_dtype)),
        has_scale: T.int64,
        has_weights: T.int64,
        has_sf: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            starts, factors = T.alloc_local((MOST_SLOTS,), "int64"), T.alloc_local((MOST_SLOTS,), "float32")
            used, sums = T.alloc_local((1,), "int64"), T.alloc_local((len(_SUMS),), V.FLOATS)
            used[0] = 0
            for k in T.serial(topk):
                row = V.keep(T.cast(token_topk_to_pos[t, k], "int64"))
                if row >= 0:
                    weight = T.if_then_else(has_weights != 0, topk_weights[t * topk + k], 1.0)
                    starts[used[0]] = row * hidden
                    factors[used[0]] = weight * T.if_then_else(has_scale != 0, scale[row], 1.0)
                    used[0] += 1
            multiplier = V.keep(T.if_then_else(has_sf != 0, sf[0], 1.0))

            for d, count in V.spans(hidden, len(_SUMS) * lanes):
                for i in _SUMS:
                    sums[i] = V.splat(0.0)
                for slot in T.serial(used[0]):
                    first = V.keep(starts[slot] + d)
                    V.prefetch(x[0, first + 256], len(_SUMS) * lanes)
                    for i in _SUMS:
                        sums[i] = V.fma(factors[slot], V.load(x[0, first + i * lanes], count - i * lanes), sums[i])
                for i in _SUMS:
                    value = _e4m3_codes(sums[i], multiplier) if out_dtype != dtype else sums[i]
                    V.store(out[t, d + i * lanes], value, count - i * lanes, bypasses_cache)

    return sum_rows


@cpu.kernel
def sum_rows_backward(dtype: torch.dtype) -> V.PrimFunc:
    tokens, topk, rows, hidden = V.sizes("tokens", "topk", "rows", "hidden")
    element = V.storage(dtype)

    @T.prim_func
    def sum_rows_backward(
        t: T.int64,
        grad: T.Tensor((tokens, hidden), element),
        x: T.Tensor((rows, hidden), element),
        topk_weights: T.Tensor((tokens, topk), "float32"),
        token_topk_to_pos: T.Tensor((tokens, topk), "int32"),
        grad_x: T.Tensor((rows, hidden), element),
        grad_weights: T.Tensor((tokens, topk), "float32"),
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            dot = T.alloc_local((1,), V.FLOATS)
            for k in T.serial(topk):
                row = V.keep(T.cast(token_topk_to_pos[t, k], "int64"))
                next_row = V.keep(T.cast(token_topk_to_pos[0, T.min(t * topk + k + 1, tokens * topk - 1)], "int64"))
                dot[0] = V.splat(0.0)
                if row >= 0:
                    factor = V.splat(topk_weights[t, k])
                    for d, count in V.vectors(hidden):
                        V.prefetch(x[next_row, d])
                        grads = V.load(grad[t, d], count)
                        dot[0] = V.fma(grads, V.load(x[row, d], count), dot[0])
                        V.store(grad_x[row, d], factor * grads, count, bypasses_cache)
                grad_weights[t, k] = V.total(dot[0])

    return sum_rows_backward
