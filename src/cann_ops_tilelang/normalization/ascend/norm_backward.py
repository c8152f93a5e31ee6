"""RMSNorm's backward. Each core sums the weight's gradient over its own bands."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend.storage import in_rows
from cann_ops_tilelang.normalization.ascend import tiling
from cann_ops_tilelang.normalization.operands import add_partials
from cann_ops_tilelang.runtime import Call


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
    (band, cores), hidden = tiling.band_for(call, x), x.shape[1]
    partials = None if weight is None else call.empty((cores, hidden), torch.float32)
    given = out_grad, x, residual_out_grad, weight, x_grad, partials
    matrices = (None if each is None else in_rows(torch.atleast_2d(each)) for each in given)
    kernel = norm_backward(x.dtype, None if weight is None else weight.dtype, residual_out_grad is not None, band)
    kernel(*matrices, rstd.contiguous(), out_scale, -1 / hidden, cores)
    if partials is not None:
        add_partials(partials, weight_grad, accumulates)


@T.macro
def _add_to_sums(
    buffers: list[A.Buffer], factor: A.Pair, total: A.Pair, row: A.Expr, d: A.Expr, inside: A.Pair | None
) -> None:
    grad_ub, x_ub, weight_ub, sums_ub = buffers
    product = A.product(A.product(A.load(x_ub[row, d]), factor), A.load(grad_ub[row, d]))
    if weight_ub is None:
        A.add(total, A.padded(product, inside))
    else:
        A.add(total, A.padded(A.product(product, A.load(weight_ub[0, d])), inside))
        for half in A.HALVES:  # a step's even and odd sums lie apart until the end
            S.vsts(sums_ub[d + half * A.LANES], S.vadd(S.vld(sums_ub[d + half * A.LANES]), product[half]))


@ascend.kernel
def norm_backward(
    dtype: torch.dtype, weight_dtype: torch.dtype | None, has_residual: bool, band: tuple[int, int]
) -> A.PrimFunc:
    """`per_element` is -1 / hidden."""
    (rows, width), sums_dtype = band, None if weight_dtype is None else torch.float32
    fixed = width * (4 + weight_dtype.itemsize) if weight_dtype is not None else 0
    stages = tiling.stages(fixed, rows * width * dtype.itemsize * (2 + has_residual))

    @T.prim_func
    def norm_backward(
        out_grad: tiling.declare("out_grad", dtype),
        x: tiling.declare("x", dtype),
        residual_out_grad: tiling.declare("residual_out_grad", dtype if has_residual else None),
        weight: tiling.declare("weight", weight_dtype),
        x_grad: tiling.declare("x_grad", dtype),
        partials: tiling.declare("partials", sums_dtype),
        rstd: T.Tensor((T.dynamic("tokens"),), "float32"),
        out_scale: T.float32,
        per_element: T.float32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            tokens, hidden = rstd.shape[0], T.min(x.shape[1], width)
            grad_ub, x_ub = tiling.allocate(band, dtype), tiling.allocate(band, dtype)
            passed_ub = tiling.allocate(band, dtype if has_residual else None)
            weight_ub = tiling.allocate((1, width), weight_dtype)
            sums_ub = tiling.allocate((width,), sums_dtype)
            rstd_ub = T.alloc_shared((max(rows, 8),), "float32")
            T.annotate_buffer_versions(dict.fromkeys([grad_ub, x_ub, rstd_ub, *[passed_ub] * has_residual], stages))
            if weight_dtype is not None:
                T.copy(weight[:1, :hidden], weight_ub[:1, :hidden])
                with T.SimdVF():
                    A.clear(sums_ub, hidden)

            for task in T.Persistent([T.ceildiv(tokens, rows)], cores, core, group_size=1, num_stages=stages):
                T.assume_no_conflict(x_grad)
                top, height = task * rows, T.min(rows, tokens - task * rows)
                with T.Stage(0), T.Task():  # it keeps this loop in source order, which saves the scheduler its search
                    tiling.fetch((out_grad, x, residual_out_grad), (grad_ub, x_ub, passed_ub), top, height, hidden)
                    T.copy(rstd[top : top + height], rstd_ub[:height])
                with T.SimdVF():
                    for row in T.serial(height):
                        factor, total = S.vld(rstd_ub[row], "BRC_B32"), A.zeros()
                        A.each_step(
                            hidden, _add_to_sums, [grad_ub, x_ub, weight_ub, sums_ub], A.both(factor), total, row
                        )
                        pull = A.both(S.vmul(S.vmuls(A.total(total), per_element), factor))
                        scale = A.both(S.vmuls(factor, out_scale))
                        for d in A.steps(hidden):
                            grad = A.load(grad_ub[row, d])
                            inner = A.mutable(
                                A.product(grad, A.load(weight_ub[0, d])) if weight_dtype is not None else grad
                            )
                            A.add_product(inner, A.load(x_ub[row, d]), pull)
                            result = A.mutable(A.load(passed_ub[row, d]) if has_residual else A.product(inner, scale))
                            if has_residual:
                                A.add_product(result, inner, scale)
                            A.store(grad_ub[row, d], result)
                        S.mem_bar("VST_VLD")
                T.copy(grad_ub[:height, :hidden], x_grad[top : top + height, :hidden])

            if weight_dtype is not None:
                with T.SimdVF():
                    for d in A.steps(hidden):
                        A.store(sums_ub[d], [S.vmuls(S.vld(sums_ub[d + h * A.LANES]), out_scale) for h in A.HALVES])
                T.copy(sums_ub[:hidden], partials[core, :hidden])

    return norm_backward
