"""The projection of the residual onto the logits, as the mixes and the head both use it."""

from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import mhc
from cann_ops_tilelang.nn.functional.common import flat, gradient, save
from cann_ops_tilelang.runtime.buffers import new_buffer


def merged(fn: Tensor, norm_weight: Tensor) -> Tensor:
    """Return `fn * norm_weight`, differentiably."""
    return _Merge.apply(fn, norm_weight)


def sums(residual: Tensor, fn: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two results of `mhc_gemm_with_sqrsum_forward`."""
    x = flat(residual, 2).flatten(1)
    out_mul, sqrsum = fn.new_empty((1, x.shape[0], 1, fn.shape[0])), fn.new_empty((1, x.shape[0], 1))
    mhc.mhc_gemm_with_sqrsum_forward(x, fn, out_mul, sqrsum)
    return out_mul, sqrsum


def project(residual: Tensor, fn: Tensor, norm_eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits as `(tokens, logits)`, and the two sums that `project_backward` takes."""
    splits = sums(residual, fn)
    out_mul, sqrsum = (fn.new_empty(split.shape[1:]) for split in splits)
    logits = fn.new_empty((sqrsum.shape[0], fn.shape[0]))
    mhc.mhc_reduce_partials_and_rmsnorm_forward(*splits, out_mul, sqrsum, logits, fn.shape[1], norm_eps, 1)
    return logits, out_mul, sqrsum


def project_backward(
    grad: Tensor, residual: Tensor, fn: Tensor, out_mul: Tensor, sqrsum: Tensor, norm_eps: float, grad_residual: Tensor
) -> Tensor:
    """Add to `grad_residual`, and return the gradient of `fn`."""
    grad_sums = torch.empty_like(out_mul), torch.empty_like(sqrsum)
    mhc.mhc_reduce_partials_and_rmsnorm_backward(grad, out_mul, sqrsum, *grad_sums, fn.shape[1], norm_eps)
    grad_fn = new_buffer(grad, fn.shape)
    x, grad_x = flat(residual, 2).flatten(1), flat(grad_residual, 2).flatten(1)
    mhc.mhc_gemm_with_sqrsum_backward(*grad_sums, x, fn, grad_x, grad_fn)
    return grad_fn


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fn: Tensor, norm_weight: Tensor) -> Tensor:
        result = new_buffer(fn, fn.shape)
        mhc.mhc_fn_normw_merge_forward(fn, norm_weight, result)
        save(ctx, fn, norm_weight)
        return result

    @staticmethod
    @gradient
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        fn, norm_weight = ctx.saved_tensors
        grads = new_buffer(grad, fn.shape, zeroed=True), grad.new_zeros(norm_weight.shape)
        mhc.mhc_fn_normw_merge_backward(fn, norm_weight, grad, *grads)
        return grads
