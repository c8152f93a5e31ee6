"""Sinkhorn's normalisation of the matrices that mix the streams."""

import torch
from torch import Tensor

from cann_ops_tilelang.mhc import sinkhorn
from cann_ops_tilelang.mhc.differentiable.shapes import by_token, has_tokens
from cann_ops_tilelang.runtime import Call, check, gradient_of, operator


@operator()
def mhc_sinkhorn(call: Call, logits: Tensor, iters: int, eps: float) -> Tensor:
    check.dtype("logits", logits, check.FP32)
    sinkhorn.require_forward(call, check_matrices(logits, iters, eps), iters)
    return normalize(call, logits, iters, eps)


@operator()
def mhc_sinkhorn_gradient(call: Call, logits: Tensor, grad_comb: Tensor, iters: int, eps: float) -> Tensor:
    check.dtype("logits", logits, check.FP32)
    check.tensor("grad_comb", grad_comb, check.FP32, logits.shape)
    sinkhorn.require_backward(call, check_matrices(logits, iters, eps), iters)
    return normalize_backward(call, logits, grad_comb, iters, eps)


@gradient_of(mhc_sinkhorn)
def _formula(grad_comb: Tensor, *, logits: Tensor, iters: int, eps: float) -> Tensor:
    return mhc_sinkhorn_gradient(logits, grad_comb, iters, eps)


def check_matrices(logits: Tensor, iters: int, eps: float) -> int:
    """Check the shape and the scalars, and return the stream count."""
    shape = logits.shape
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] == 0:
        raise ValueError(f"logits must have shape (..., M, M) with M above zero, got {tuple(shape)}")
    check.count("iters", iters)
    check.not_negative("eps", eps)
    return shape[-1]


def normalize(call: Call, logits: Tensor, iters: int, eps: float) -> Tensor:
    """Return the nearly doubly stochastic matrices, as one step of an operator."""
    comb = call.empty(logits.shape, torch.float32)
    if has_tokens(call, logits):
        sinkhorn.launch_forward(
            call, comb_res_mix=by_token(logits, 2), comb_res_mix_out=by_token(comb, 2), repeat=iters, eps=eps
        )
    return comb


def normalize_backward(call: Call, logits: Tensor, grad_comb: Tensor, iters: int, eps: float) -> Tensor:
    """Return the gradient of `normalize`."""
    grad_logits = call.empty(logits.shape, torch.float32)
    if has_tokens(call, logits):
        sinkhorn.launch_backward(
            call,
            grad_output=by_token(grad_comb, 2),
            x=by_token(logits, 2),
            grad_input=by_token(grad_logits, 2),
            repeat=iters,
            eps=eps,
        )
    return grad_logits
