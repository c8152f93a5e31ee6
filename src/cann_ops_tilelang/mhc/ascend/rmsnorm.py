"""The kernels that normalise the logits. A lane is a token, and tensors are flat, so any logit count runs them."""

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.mhc.ascend.lane_groups import moved
from cann_ops_tilelang.mhc.ascend.mix_tiling import NORM_ELEMENTS, NORM_TOKENS, STAGES


@T.macro
def rstd(sqrsum: A.Expr, per_element: A.Expr, rms_eps: A.Expr) -> A.Expr:
    """Return 1 / sqrt(sqrsum * per_element + rms_eps)."""
    return A.divide(S.vdup(1.0, "float32"), S.vsqrt(S.vadds(S.vmuls(sqrsum, per_element), rms_eps)))


@T.macro
def _tokens_from(first: A.Expr, count: A.Expr, logits: A.Expr) -> tuple[A.Expr, A.Expr]:
    """Return where the logits of the tokens from `first` start in a tile, and which are among its `count`."""
    token = S.vci(first, "int32")
    starts, is_token = S.vmuls(token, logits), S.vcmps(token, count, op="lt")
    return starts, is_token


@T.macro
def _accumulate(total_ub: A.Buffer, term_ub: A.Buffer, length: A.Expr) -> None:
    for start in T.serial(0, length, A.LANES):
        S.vsts(total_ub[start], S.vadd(S.vld(total_ub[start]), S.vld(term_ub[start])))


@ascend.kernel
def rmsnorm_forward(is_split: bool) -> A.PrimFunc:
    """`per_element` is 1 / rms_group_size. Without `is_split` there is one partial, and it is the sum."""
    splits, tokens, elements = T.dynamic("splits"), T.dynamic("tokens"), T.dynamic("elements")

    @T.prim_func
    def rmsnorm_forward(
        out_mul_splitted: T.Tensor((splits, elements), "float32"),
        sqrsum_splitted: T.Tensor((splits, tokens), "float32"),
        out_mul: T.Tensor((elements,), "float32"),
        sqrsum: T.Tensor((tokens,), "float32"),
        out: T.Tensor((elements,), "float32"),
        per_element: T.float32,
        rms_eps: T.float32,
        logits: T.int32,
        tile: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(tile <= NORM_TOKENS)
            out_mul_ub = T.alloc_shared((NORM_ELEMENTS,), "float32")
            sqrsum_ub = T.alloc_shared((NORM_TOKENS,), "float32")
            out_ub = T.alloc_shared((NORM_ELEMENTS,), "float32")
            T.annotate_buffer_versions({out_mul_ub: STAGES, sqrsum_ub: STAGES, out_ub: STAGES})
            if is_split:
                out_mul_part_ub = T.alloc_shared((NORM_ELEMENTS,), "float32")
                sqrsum_part_ub = T.alloc_shared((NORM_TOKENS,), "float32")
                T.annotate_buffer_versions({out_mul_part_ub: STAGES, sqrsum_part_ub: STAGES})

            for task in T.Persistent([T.ceildiv(tokens, tile)], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(out_mul)
                T.assume_no_conflict(sqrsum)
                T.assume_no_conflict(out)
                t = task * tile
                count = T.min(tile, tokens - t)
                start, length = t * logits, count * logits
                T.copy(out_mul_splitted[0, start : start + length], out_mul_ub[:length])
                T.copy(sqrsum_splitted[0, t : t + count], sqrsum_ub[:count])
                if is_split:
                    for s in T.Pipelined(splits - 1, num_stages=STAGES):
                        T.copy(out_mul_splitted[s + 1, start : start + length], out_mul_part_ub[:length])
                        T.copy(sqrsum_splitted[s + 1, t : t + count], sqrsum_part_ub[:count])
                        with T.SimdVF():
                            _accumulate(out_mul_ub, out_mul_part_ub, length)
                            _accumulate(sqrsum_ub, sqrsum_part_ub, count)
                with T.SimdVF():
                    for first in T.serial(0, count, A.LANES):
                        starts, is_token = _tokens_from(first, count, logits)
                        r = rstd(S.vld(sqrsum_ub[first]), per_element, rms_eps)
                        for j in T.serial(logits):
                            places = moved(starts, j)
                            logit = S.vmul(S.vgather2(out_mul_ub[0], places, is_token), r)
                            S.vscatter(logit, out_ub[0], places, is_token)
                T.copy(out_mul_ub[:length], out_mul[start : start + length])
                T.copy(sqrsum_ub[:count], sqrsum[t : t + count])
                T.copy(out_ub[:length], out[start : start + length])

    return rmsnorm_forward


@ascend.kernel
def rmsnorm_backward() -> A.PrimFunc:
    tokens, elements = T.dynamic("tokens"), T.dynamic("elements")

    @T.prim_func
    def rmsnorm_backward(
        out_grad: T.Tensor((elements,), "float32"),
        out_mul: T.Tensor((elements,), "float32"),
        sqrsum: T.Tensor((tokens,), "float32"),
        out_mul_grad: T.Tensor((elements,), "float32"),
        sqrsum_grad: T.Tensor((tokens,), "float32"),
        per_element: T.float32,
        rms_eps: T.float32,
        logits: T.int32,
        tile: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(tile <= NORM_TOKENS)
            out_grad_ub = T.alloc_shared((NORM_ELEMENTS,), "float32")
            out_mul_ub = T.alloc_shared((NORM_ELEMENTS,), "float32")
            sqrsum_ub = T.alloc_shared((NORM_TOKENS,), "float32")
            out_mul_grad_ub = T.alloc_shared((NORM_ELEMENTS,), "float32")
            sqrsum_grad_ub = T.alloc_shared((NORM_TOKENS,), "float32")
            staged = out_grad_ub, out_mul_ub, sqrsum_ub, out_mul_grad_ub, sqrsum_grad_ub
            T.annotate_buffer_versions(dict.fromkeys(staged, STAGES))

            for task in T.Persistent([T.ceildiv(tokens, tile)], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(out_mul_grad)
                T.assume_no_conflict(sqrsum_grad)
                t = task * tile
                count = T.min(tile, tokens - t)
                start, length = t * logits, count * logits
                T.copy(out_grad[start : start + length], out_grad_ub[:length])
                T.copy(out_mul[start : start + length], out_mul_ub[:length])
                T.copy(sqrsum[t : t + count], sqrsum_ub[:count])
                with T.SimdVF():
                    dot = S.alloc_local((1,), "float32")
                    for first in T.serial(0, count, A.LANES):
                        starts, is_token = _tokens_from(first, count, logits)
                        r = rstd(S.vld(sqrsum_ub[first]), per_element, rms_eps)
                        dot[0] = S.vdup(0.0, "float32")
                        for j in T.serial(logits):
                            places = moved(starts, j)
                            grad = S.vmul(S.vgather2(out_grad_ub[0], places, is_token), r)
                            S.vscatter(grad, out_mul_grad_ub[0], places, is_token)
                            S.vmula(dot[0], grad, S.vgather2(out_mul_ub[0], places, is_token))
                        # One factor r at a time: its cube overflows long before the gradient does.
                        slope = S.vmuls(S.vmuls(r, per_element), -0.5)
                        S.vsts(sqrsum_grad_ub[first], S.vmul(S.vmul(dot[0], r), slope))
                T.copy(out_mul_grad_ub[:length], out_mul_grad[start : start + length])
                T.copy(sqrsum_grad_ub[:count], sqrsum_grad[t : t + count])

    return rmsnorm_backward
