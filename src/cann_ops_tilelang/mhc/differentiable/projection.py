"""The projection of the residual onto the logits, as the mixes and the head both use it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.mhc import norm_fn
from cann_ops_tilelang.mhc.differentiable.shapes import has_tokens
from cann_ops_tilelang.runtime import Call, check, gradient_of, operator


class Projection(NamedTuple):
    """The logits, `(tokens, logits)`, and the two sums that they were made of, which their backward reads."""

    logits: Tensor
    out_mul: Tensor
    sqrsum: Tensor


@operator()
def mhc_merge_norm(call: Call, fn: Tensor, norm_weight: Tensor) -> Tensor:
    _check_merge(call, fn, norm_weight)
    merged = call.empty(fn.shape, torch.float32)
    norm_fn.launch_merge_forward(call, fn=fn, normw=norm_weight, out_fn=merged)
    return merged


@operator()
def mhc_merge_norm_gradients(call: Call, fn: Tensor, norm_weight: Tensor, grad_merged: Tensor) -> tuple[Tensor, Tensor]:
    check.tensor("grad_merged", grad_merged, check.FP32, fn.shape)
    _check_merge(call, fn, norm_weight)
    grad_fn, grad_weight = (call.zeros(each.shape, torch.float32) for each in (fn, norm_weight))
    norm_fn.launch_merge_backward(
        call, fn=fn, normw=norm_weight, out_fn_grad=grad_merged, fn_grad=grad_fn, normw_grad=grad_weight
    )
    return grad_fn, grad_weight


@gradient_of(mhc_merge_norm)
def _merge_formula(grad_merged: Tensor, *, fn: Tensor, norm_weight: Tensor) -> tuple[Tensor, Tensor]:
    return mhc_merge_norm_gradients(fn, norm_weight, grad_merged)


def sums(call: Call, residual: Tensor, fn: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's products with `fn`, and the sum of its squares."""
    out_mul, sqrsum = (call.empty(shape, torch.float32) for shape in _shapes(residual, fn)[1:])
    if has_tokens(call, residual):
        norm_fn.launch_project_forward(call, x=residual.reshape(len(sqrsum), -1), fn=fn, out_mul=out_mul, sqrsum=sqrsum)
    return out_mul, sqrsum


def project(call: Call, residual: Tensor, fn: Tensor, norm_eps: float) -> Projection:
    """Return the logits of the RMS-normalised residual."""
    products, squares = sums(call, residual, fn)
    logits, out_mul, sqrsum = (call.empty(shape, torch.float32) for shape in _shapes(residual, fn))
    if has_tokens(call, residual):
        norm_fn.launch_rmsnorm_forward(
            call,
            out_mul_splitted=products[None],
            sqrsum_splitted=squares[None],
            out_mul=out_mul,
            sqrsum=sqrsum,
            out=logits,
            rms_group_size=fn.shape[1],
            rms_eps=norm_eps,
        )
    return Projection(logits, out_mul, sqrsum)


def check_saved(saved: Projection, residual: Tensor, fn: Tensor) -> None:
    """Require what `project` returns for such a residual and `fn`."""
    for name, tensor, shape in zip(saved._fields, saved, _shapes(residual, fn), strict=True):
        check.tensor(name, tensor, check.FP32, shape)


def project_backward(
    call: Call,
    residual: Tensor,
    fn: Tensor,
    saved: Projection,
    norm_eps: float,
    grad_logits: Tensor,
    grad_residual: Tensor,
) -> Tensor:
    """Add to `grad_residual`, and return the gradient of `fn`."""
    grad_fn = call.empty(fn.shape, torch.float32)
    if not has_tokens(call, residual):
        return grad_fn.zero_()
    out_mul_grad, sqrsum_grad = (call.empty(each.shape, torch.float32) for each in (saved.out_mul, saved.sqrsum))
    norm_fn.launch_rmsnorm_backward(
        call,
        out_grad=grad_logits,
        out_mul=saved.out_mul,
        sqrsum=saved.sqrsum,
        out_mul_grad=out_mul_grad,
        sqrsum_grad=sqrsum_grad,
        rms_group_size=fn.shape[1],
        rms_eps=norm_eps,
    )
    norm_fn.launch_project_backward(
        call,
        out_mul_grad=out_mul_grad,
        sqrsum_grad=sqrsum_grad,
        x=residual.reshape(len(grad_logits), -1),
        fn=fn,
        x_grad=grad_residual.view(len(grad_logits), -1),
        fn_grad=grad_fn,
    )
    return grad_fn


def _shapes(residual: Tensor, fn: Tensor) -> list[tuple[int, ...]]:
    """Return those of a `Projection`."""
    tokens, logits = math.prod(residual.shape[:-2]), fn.shape[0]
    return [(tokens, logits), (tokens, logits), (tokens,)]


def _check_merge(call: Call, fn: Tensor, norm_weight: Tensor) -> None:
    logits, width = shape = check.axes("fn", fn, check.FP32, "logits", "width")
    check.not_empty("fn", shape)
    check.tensor("norm_weight", norm_weight, check.FP32, (width,))
    norm_fn.LOGITS.require(call, logits)
