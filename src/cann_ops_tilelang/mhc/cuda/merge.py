"""The kernels that fold a norm's weight into `fn`."""

import torch

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.mhc.cuda.mixing import load_row

_MERGE_THREADS = 64  # the backward has only a thread for each pack of a row


@cuda.kernel
def merge_forward(width: int) -> C.PrimFunc:
    (logits,) = C.sizes("logits")
    row = C.row(torch.float32, width)

    @T.prim_func
    def merge_forward(
        fn: T.Tensor((logits, width), "float32"),
        normw: T.Tensor((width,), "float32"),
        out_fn: T.Tensor((logits, width), "float32"),
    ) -> None:
        with T.Kernel(C.blocks(logits * row.packs), threads=C.THREADS) as block:
            j, d = row.locate(C.item(block))
            if j < logits:
                values, weights = load_row(fn, (j, d), row.pack), load_row(normw, (d,), row.pack)
                for i in T.unroll(row.pack):
                    values[i] *= weights[i]
                C.move(out_fn[j, d], values[0], row.pack)

    return merge_forward


@cuda.kernel
def merge_backward(width: int) -> C.PrimFunc:
    (logits,) = C.sizes("logits")
    row = C.row(torch.float32, width)

    @T.prim_func
    def merge_backward(
        fn: T.Tensor((logits, width), "float32"),
        normw: T.Tensor((width,), "float32"),
        out_fn_grad: T.Tensor((logits, width), "float32"),
        fn_grad: T.Tensor((logits, width), "float32"),
        normw_grad: T.Tensor((width,), "float32"),
    ) -> None:
        with T.Kernel(-(-row.packs // _MERGE_THREADS), threads=_MERGE_THREADS) as block:
            d = C.item(block, _MERGE_THREADS) * row.pack
            if d < width:
                weights, to_weights = load_row(normw, (d,), row.pack), load_row(normw_grad, (d,), row.pack)
                for j in T.serial(logits):
                    values, grad = load_row(fn, (j, d), row.pack), load_row(out_fn_grad, (j, d), row.pack)
                    to_values = load_row(fn_grad, (j, d), row.pack)
                    for i in T.unroll(row.pack):
                        to_values[i] = C.fma(grad[i], weights[i], to_values[i])
                        to_weights[i] = C.fma(grad[i], values[i], to_weights[i])
                    C.move(fn_grad[j, d], to_values[0], row.pack)
                C.move(normw_grad[d], to_weights[0], row.pack)

    return merge_backward
