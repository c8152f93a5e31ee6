"""The kernels around the projection's matrix products. A token has `tiles` tiles of `columns` columns.

The products are the platform's, and take fp32. So each kernel also leaves an fp32 copy of `x`, unless `x` is one.
"""

import torch

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.mhc.ascend import linear as L
from cann_ops_tilelang.mhc.ascend import stream_tiling as tiling
from cann_ops_tilelang.mhc.ascend.stream_tiling import STAGES

_READ_NEXT = "NORMAL_FV"  # keeps a store in L2 for the product that follows, which the default does not


@T.macro
def _widen(x_ub: A.Buffer, wide_ub: A.Buffer | None, d: A.Expr) -> A.Expr:
    """Return one register of `x`, and keep it in `wide_ub` if there is one."""
    wide = L.load(x_ub[d])
    if wide_ub is not None:
        S.vsts(wide_ub[d], wide)
    return wide


@ascend.kernel
def project_forward(dtype: torch.dtype) -> A.PrimFunc:
    """A task is a whole token, so that the order of its sum does not depend on the cores. fp32 needs no `wide_x`."""
    tokens, width = T.dynamic("tokens"), T.dynamic("width")
    element, longest, widens = A.element(dtype), tiling.project_forward_width(dtype), dtype != torch.float32

    @T.prim_func
    def project_forward(
        x: T.Tensor((tokens, width), element),
        wide_x: T.Tensor((tokens, width), "float32"),
        sqrsum: T.Tensor((tokens, 1), "float32"),
        tiles: T.int32,
        columns: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            x_ub = T.alloc_shared((longest,), element)
            wide_ub = T.alloc_shared((longest,), "float32") if widens else None
            sqrsum_ub = T.alloc_shared((L.room(1),), "float32")
            T.annotate_buffer_versions({each: STAGES for each in (x_ub, wide_ub, sqrsum_ub) if each is not None})

            for t in T.Persistent([tokens], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(sqrsum)
                with T.SimdVF():
                    L.clear(sqrsum_ub)
                for tile in T.Pipelined(tiles, num_stages=STAGES):
                    first = tile * columns
                    count = A.computed_once(T.min(columns, width - first))
                    T.copy(x[t, first : first + count], x_ub[:count])
                    with T.SimdVF():
                        squares = S.alloc_local((1,), "float32")
                        last, inside = L.last_register(count)
                        ending = _widen(x_ub, wide_ub, last)
                        squares[0] = S.vmul(ending, ending, inside)
                        for d in L.registers(last):
                            value = _widen(x_ub, wide_ub, d)
                            S.vmula(squares[0], value, value)
                        L.add_lanes(sqrsum_ub[0], squares[0])
                    if wide_ub is not None:
                        T.assume_no_conflict(wide_x)
                        T.copy(wide_ub[:count], wide_x[t, first : first + count], l2_cache_ctrl=_READ_NEXT)
                T.copy(sqrsum_ub[:1], sqrsum[t, :])

    return project_forward


@ascend.kernel
def project_backward(dtype: torch.dtype) -> A.PrimFunc:
    """A task is one tile. `scratch` brings the gradient through the product, and takes the fp32 copy of `x` away."""
    tokens, width = T.dynamic("tokens"), T.dynamic("width")
    element, longest, widens = A.element(dtype), tiling.project_backward_width(dtype), dtype != torch.float32

    @T.prim_func
    def project_backward(
        sqrsum_grad: T.Tensor((tokens, 1), "float32"),
        x: T.Tensor((tokens, width), element),
        scratch: T.Tensor((tokens, width), "float32"),
        x_grad: T.Tensor((tokens, width), element),
        tiles: T.int32,
        columns: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            sqrsum_grad_ub = T.alloc_shared((L.room(1),), "float32")
            x_ub = T.alloc_shared((longest,), element)
            product_ub = T.alloc_shared((longest,), "float32")
            x_grad_ub = T.alloc_shared((longest,), element)
            wide_ub = T.alloc_shared((longest,), "float32") if widens else None
            buffers = sqrsum_grad_ub, x_ub, product_ub, x_grad_ub, wide_ub
            T.annotate_buffer_versions({each: STAGES for each in buffers if each is not None})

            for task in T.Persistent([tokens * tiles], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(scratch, cross=True)
                T.assume_no_conflict(x_grad, cross=True)
                t, first = T.truncdiv(task, tiles), T.truncmod(task, tiles) * columns
                count = A.computed_once(T.min(columns, width - first))
                with T.Task():
                    T.copy(sqrsum_grad[t, :], sqrsum_grad_ub[:1])
                    T.copy(x[t, first : first + count], x_ub[:count])
                    T.copy(scratch[t, first : first + count], product_ub[:count])
                    T.copy(x_grad[t, first : first + count], x_grad_ub[:count])
                with T.SimdVF():
                    slope = S.vmuls(L.broadcast(sqrsum_grad_ub[0]), 2.0)
                    grad = S.alloc_local((1,), "float32")
                    for d in L.registers(count):
                        grad[0] = S.vadd(S.vld(product_ub[d]), L.load(x_grad_ub[d]))
                        S.vmula(grad[0], _widen(x_ub, wide_ub, d), slope)
                        L.store(x_grad_ub[d], grad[0])
                with T.Task():
                    T.copy(x_grad_ub[:count], x_grad[t, first : first + count])
                    if wide_ub is not None:
                        T.copy(wide_ub[:count], scratch[t, first : first + count], l2_cache_ctrl=_READ_NEXT)

    return project_backward
