"""The kernels that fold a norm's weight into `fn`. A task is some columns of up to `MERGE_LOGITS` rows."""

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.mhc.ascend.stream_tiling import (
    MERGE_BACKWARD_COLUMNS,
    MERGE_FORWARD_COLUMNS,
    MERGE_LOGITS,
    STAGES,
)


@ascend.kernel
def merge_forward() -> A.PrimFunc:
    logits, width = T.dynamic("logits"), T.dynamic("width")
    columns = MERGE_FORWARD_COLUMNS
    starts = tuple(range(0, columns, A.LANES))

    @T.prim_func
    def merge_forward(
        fn: T.Tensor((logits, width), "float32"),
        normw: T.Tensor((width,), "float32"),
        out_fn: T.Tensor((logits, width), "float32"),
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(logits <= MERGE_LOGITS)
            fn_ub = T.alloc_shared((MERGE_LOGITS, columns), "float32")
            normw_ub = T.alloc_shared((columns,), "float32")
            out_ub = T.alloc_shared((MERGE_LOGITS, columns), "float32")
            T.annotate_buffer_versions(dict.fromkeys((fn_ub, normw_ub, out_ub), STAGES))

            for tile in T.Persistent([T.ceildiv(width, columns)], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(out_fn)
                first = tile * columns
                count = T.min(columns, width - first)
                with T.Task():
                    T.copy(normw[first : first + count], normw_ub[:count])
                    T.copy(fn[:, first : first + count], fn_ub[:logits, :count])
                with T.SimdVF():
                    for d in starts:
                        weight = S.vld(normw_ub[d])
                        for j in T.serial(logits):
                            S.vsts(out_ub[j, d], S.vmul(S.vld(fn_ub[j, d]), weight))
                T.copy(out_ub[:logits, :count], out_fn[:, first : first + count])

    return merge_forward


@ascend.kernel
def merge_backward() -> A.PrimFunc:
    logits, width = T.dynamic("logits"), T.dynamic("width")
    columns = MERGE_BACKWARD_COLUMNS
    starts = tuple(range(0, columns, A.LANES))

    @T.prim_func
    def merge_backward(
        fn: T.Tensor((logits, width), "float32"),
        normw: T.Tensor((width,), "float32"),
        out_fn_grad: T.Tensor((logits, width), "float32"),
        fn_grad: T.Tensor((logits, width), "float32"),
        normw_grad: T.Tensor((width,), "float32"),
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(logits <= MERGE_LOGITS)
            fn_ub = T.alloc_shared((MERGE_LOGITS, columns), "float32")
            normw_ub = T.alloc_shared((columns,), "float32")
            out_grad_ub = T.alloc_shared((MERGE_LOGITS, columns), "float32")
            fn_grad_ub = T.alloc_shared((MERGE_LOGITS, columns), "float32")
            normw_grad_ub = T.alloc_shared((columns,), "float32")
            T.annotate_buffer_versions(dict.fromkeys((fn_ub, normw_ub, out_grad_ub, fn_grad_ub, normw_grad_ub), STAGES))

            for tile in T.Persistent([T.ceildiv(width, columns)], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(fn_grad, cross=True)
                T.assume_no_conflict(normw_grad, cross=True)
                first = tile * columns
                count = T.min(columns, width - first)
                with T.Task():
                    T.copy(normw[first : first + count], normw_ub[:count])
                    T.copy(normw_grad[first : first + count], normw_grad_ub[:count])
                    T.copy(fn[:, first : first + count], fn_ub[:logits, :count])
                    T.copy(out_fn_grad[:, first : first + count], out_grad_ub[:logits, :count])
                    T.copy(fn_grad[:, first : first + count], fn_grad_ub[:logits, :count])
                with T.SimdVF():
                    of_fn, of_normw = S.alloc_local((1,), "float32"), S.alloc_local((1,), "float32")
                    for d in starts:
                        weight = S.vld(normw_ub[d])
                        of_normw[0] = S.vld(normw_grad_ub[d])
                        for j in T.serial(logits):
                            grad = S.vld(out_grad_ub[j, d])
                            S.vmula(of_normw[0], grad, S.vld(fn_ub[j, d]))
                            of_fn[0] = S.vld(fn_grad_ub[j, d])
                            S.vmula(of_fn[0], grad, weight)
                            S.vsts(fn_grad_ub[j, d], of_fn[0])
                        S.vsts(normw_grad_ub[d], of_normw[0])
                with T.Task():
                    T.copy(normw_grad_ub[:count], normw_grad[first : first + count])
                    T.copy(fn_grad_ub[:logits, :count], fn_grad[:, first : first + count])

    return merge_backward
