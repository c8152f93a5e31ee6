"""The kernels of the reduction. A task is one token, whose rows pass through UB one after another."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.moe.arguments import MOST_SLOTS, Reduction
from cann_ops_tilelang.moe.simt.threads import flat
from cann_ops_tilelang.runtime import Call

MOST_HIDDEN = 12032
"""UB holds five such rows of fp32."""


def forward(call: Call, *, inputs: Reduction, out: Tensor) -> None:
    scale, topk_weights, sf = (
        flat(call, each, torch.float32) for each in (inputs.scale, inputs.topk_weights, inputs.sf)
    )
    x, positions, is_e4m3 = inputs.x.contiguous(), inputs.token_topk_to_pos.contiguous(), out.dtype != inputs.x.dtype
    target = out.view(torch.uint8) if is_e4m3 else out
    sum_rows(x.dtype, is_e4m3)(x, scale, topk_weights, positions, sf, target, min(call.cores, len(out)))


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
    inputs = (each.contiguous() for each in (grad, x, topk_weights, token_topk_to_pos))
    sum_rows_backward(x.dtype)(*inputs, grad_x, grad_weights, min(call.cores, len(grad)))


@T.macro
def _store_e4m3(first: T.Ref, sums: A.Pair, multiplier: A.Expr) -> None:
    """The conversion does not saturate. Both bounds pass a NaN on."""
    even, odd = [S.vmins(S.vmaxs(S.vmuls(half, multiplier), -E4M3.largest), E4M3.largest) for half in sums]
    low = T.reinterpret(S.vcvt(even, "float8_e4m3fn", part=0), "uint8x256")
    high = T.reinterpret(S.vcvt(odd, "float8_e4m3fn", part=2), "uint8x256")
    S.vsts(first, S.vor(low, high), dist="PK_B16")


@ascend.kernel
def sum_rows(dtype: torch.dtype, is_e4m3: bool) -> A.PrimFunc:
    """A factor that is absent has no elements."""
    tokens, topk, rows, hidden = (T.dynamic(name) for name in ("tokens", "topk", "rows", "hidden"))
    scales, weights, multipliers = (T.dynamic(name) for name in ("scales", "weights", "multipliers"))
    element = A.element(dtype)
    out_element = "uint8" if is_e4m3 else element

    @T.prim_func
    def sum_rows(
        x: T.Tensor((rows, hidden), element),
        scale: T.Tensor((scales,), "float32"),
        topk_weights: T.Tensor((weights,), "float32"),
        token_topk_to_pos: T.Tensor((tokens, topk), "int32"),
        sf: T.Tensor((multipliers,), "float32"),
        out: T.Tensor((tokens, hidden), out_element),
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(hidden <= MOST_HIDDEN)
            x_ub, out_ub = T.alloc_shared((MOST_HIDDEN,), element), T.alloc_shared((MOST_HIDDEN,), out_element)
            sums_ub = T.alloc_shared((MOST_HIDDEN,), "float32")
            T.annotate_buffer_versions({x_ub: 2, out_ub: 2, sums_ub: 1})
            multiplier = T.alloc_var("float32", T.if_then_else(multipliers > 0, sf[0], 1.0)) if is_e4m3 else None

            for t in T.Persistent([tokens], cores, core, group_size=1, num_stages=2):
                T.assume_no_conflict(out)
                with T.SimdVF():
                    A.clear(sums_ub, hidden)
                for k in T.Pipelined(topk, num_stages=2):
                    row = A.computed_once(token_topk_to_pos[t, k])
                    if row >= 0 and row < rows:
                        weight = T.alloc_var("float32", T.if_then_else(weights > 0, topk_weights[t * topk + k], 1.0))
                        row_scale = T.alloc_var("float32", T.if_then_else(scales > 0, scale[row], 1.0))
                        T.copy(x[row, :], x_ub[:hidden], l2_cache_ctrl=A.READ_ONCE)
                        with T.SimdVF():
                            factor = A.both(S.vmuls(S.vdup(weight, "float32"), row_scale))
                            for d in A.steps(hidden):
                                sums = A.mutable(A.load(sums_ub[d]))
                                A.add_product(sums, factor, A.load(x_ub[d]))
                                A.store(sums_ub[d], sums)
                with T.SimdVF():
                    for d in A.steps(hidden):
                        if is_e4m3:
                            _store_e4m3(out_ub[d], A.load(sums_ub[d]), multiplier)
                        else:
                            A.store(out_ub[d], A.load(sums_ub[d]))
                T.copy(out_ub[:hidden], out[t, :])

    return sum_rows


@T.macro
def _differentiate(
    dot: A.Pair, factor: A.Pair, grad_ub: A.Buffer, x_ub: A.Buffer, d: A.Expr, inside: A.Pair | None
) -> None:
    """Add one step to the factor's gradient, and replace that of x by its own."""
    grads = A.padded(A.load(grad_ub[d]), inside)
    A.add_product(dot, grads, A.padded(A.load(x_ub[d]), inside))
    A.store(x_ub[d], A.product(factor, grads))


@ascend.kernel
def sum_rows_backward(dtype: torch.dtype) -> A.PrimFunc:
    tokens, topk, rows, hidden = (T.dynamic(name) for name in ("tokens", "topk", "rows", "hidden"))
    element = A.element(dtype)

    @T.prim_func
    def sum_rows_backward(
        grad: T.Tensor((tokens, hidden), element),
        x: T.Tensor((rows, hidden), element),
        topk_weights: T.Tensor((tokens, topk), "float32"),
        token_topk_to_pos: T.Tensor((tokens, topk), "int32"),
        grad_x: T.Tensor((rows, hidden), element),
        grad_weights: T.Tensor((tokens, topk), "float32"),
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(hidden <= MOST_HIDDEN)
            T.assume(topk <= MOST_SLOTS)
            grad_ub, x_ub = T.alloc_shared((MOST_HIDDEN,), element), T.alloc_shared((MOST_HIDDEN,), element)
            dots_ub = T.alloc_shared((MOST_SLOTS,), "float32")
            T.annotate_buffer_versions({grad_ub: 2, x_ub: 3, dots_ub: 2})

            for t in T.Persistent([tokens], cores, core, group_size=1, num_stages=2):
                T.assume_no_conflict(grad_weights)
                T.copy(grad[t, :], grad_ub[:hidden], l2_cache_ctrl=A.READ_ONCE)
                with T.SimdVF():
                    A.clear(dots_ub, topk)
                for k in T.Pipelined(topk, num_stages=3):
                    T.assume_no_conflict(grad_x, cross=True)
                    row = A.computed_once(token_topk_to_pos[t, k])
                    if row >= 0 and row < rows:
                        factor = T.alloc_var("float32", topk_weights[t, k])
                        T.copy(x[row, :], x_ub[:hidden], l2_cache_ctrl=A.READ_ONCE)
                        with T.SimdVF():
                            dot = A.zeros()
                            A.each_step(hidden, _differentiate, dot, A.both(S.vdup(factor, "float32")), grad_ub, x_ub)
                            S.vsts(dots_ub[k], A.total(dot), dist="ONEPT_B32")
                        T.copy(x_ub[:hidden], grad_x[row, :])
                T.copy(dots_ub[:topk], grad_weights[t, :])

    return sum_rows_backward
