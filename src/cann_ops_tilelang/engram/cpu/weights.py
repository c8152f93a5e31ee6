"""The kernels on the gate's weights. A task is one stream."""

import tilelang.cpu.language as T
import torch

from cann_ops_tilelang.backends.cpu import dialect as V


def fused_weight(dtype: torch.dtype) -> V.PrimFunc:
    streams, hidden = V.sizes("streams", "hidden")
    shape = streams, hidden

    @T.prim_func
    def fused_weight(
        h: T.int64,
        weight_hidden: T.Tensor(shape, V.storage(dtype)),
        weight_embed: T.Tensor(shape, V.storage(dtype)),
        weight_fused: T.Tensor(shape, "float32"),
    ) -> None:
        with T.Kernel(1):
            for d, count in V.vectors(hidden):
                product = V.load(weight_hidden[h, d], count) * V.load(weight_embed[h, d], count)
                V.store(weight_fused[h, d], product, count)

    return fused_weight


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
