"""The gradients of the gate's weights. A task is one stream."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call


def reduce(
    call: Call,
    *,
    grad_w_partial: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    grad_weight_hidden: Tensor,
    grad_weight_embed: Tensor,
) -> None:
    kernel, traffic = grad_w_reduce(weight_hidden.dtype), grad_w_partial.nbytes + 10 * weight_hidden.nbytes
    kernel(
        len(weight_hidden), traffic, grad_w_partial, weight_hidden, weight_embed, grad_weight_hidden, grad_weight_embed
    )


@cpu.kernel
def grad_w_reduce(dtype: torch.dtype) -> V.PrimFunc:
    partials, streams, hidden = V.sizes("partials", "streams", "hidden")
    shape = streams, hidden

    @T.prim_func
    def grad_w_reduce(
        h: T.int64,
        grad_w_partial: T.Tensor((partials, streams, hidden), "float32"),
        weight_hidden: T.Tensor(shape, V.storage(dtype)),
        weight_embed: T.Tensor(shape, V.storage(dtype)),
        grad_weight_hidden: T.Tensor(shape, "float32"),
        grad_weight_embed: T.Tensor(shape, "float32"),
    ) -> None:
        with T.Kernel(1):
            grad_w = T.alloc_local((1,), V.FLOATS)
            for d, count in V.vectors(hidden):
                grad_w[0] = V.splat(0.0)
                for partial in T.serial(partials):
                    grad_w[0] += V.load(grad_w_partial[partial, h, d], count)
                _add_product(grad_weight_hidden[h, d], grad_w[0], weight_embed[h, d], count)
                _add_product(grad_weight_embed[h, d], grad_w[0], weight_hidden[h, d], count)

    return grad_w_reduce


def _add_product(grad: V.Expr, grad_w: V.Expr, weight: V.Expr, count: V.Expr) -> V.Expr:
    return V.store(grad, V.fma(grad_w, V.load(weight, count), V.load(grad, count)), count)
