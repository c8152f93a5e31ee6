"""The kernels that fold a norm's weight into `fn`."""

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.cpu.arrays import clear


@cpu.kernel
def merge_forward() -> V.PrimFunc:
    """A task is one row."""
    logits, width = V.sizes("logits", "width")

    @T.prim_func
    def merge_forward(
        j: T.int64,
        fn: T.Tensor((logits, width), "float32"),
        normw: T.Tensor((width,), "float32"),
        out_fn: T.Tensor((logits, width), "float32"),
    ) -> None:
        with T.Kernel(1):
            for k, count in V.vectors(width):
                V.store(out_fn[j, k], V.load(fn[j, k], count) * V.load(normw[k], count), count)

    return merge_forward


@cpu.kernel
def merge_backward(columns: int) -> V.PrimFunc:
    """A task is `columns` columns."""
    logits, width = V.sizes("logits", "width")

    @T.prim_func
    def merge_backward(
        task: T.int64,
        fn: T.Tensor((logits, width), "float32"),
        normw: T.Tensor((width,), "float32"),
        out_fn_grad: T.Tensor((logits, width), "float32"),
        fn_grad: T.Tensor((logits, width), "float32"),
        normw_grad: T.Tensor((width,), "float32"),
    ) -> None:
        with T.Kernel(1):
            start = V.keep(task * columns)
            length = V.keep(T.min(width - start, columns))
            # Apart from `normw_grad`, which may be large enough to swallow each term by itself.
            sums = T.alloc_local((columns,), "float32")
            clear(sums)
            for j in T.serial(logits):
                for offset, count in V.vectors(length):
                    k = start + offset
                    grad = V.load(out_fn_grad[j, k], count)
                    V.store(fn_grad[j, k], V.fma(grad, V.load(normw[k], count), V.load(fn_grad[j, k], count)), count)
                    V.store(sums[offset], V.fma(grad, V.load(fn[j, k], count), V.load(sums[offset], count)), count)
            for offset in T.serial(length):
                normw_grad[start + offset] += sums[offset]

    return merge_backward
