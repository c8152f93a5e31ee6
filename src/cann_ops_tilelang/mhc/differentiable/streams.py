"""The operators that mix the streams themselves."""

import torch
from torch import Tensor

from cann_ops_tilelang.mhc import expand, pre_apply_mix
from cann_ops_tilelang.mhc import post as final_mix
from cann_ops_tilelang.mhc.differentiable.shapes import by_token, has_tokens, streams_of
from cann_ops_tilelang.runtime import Call, check, gradient_of, operator


@operator()
def mhc_expand(call: Call, x: Tensor, streams: int) -> Tensor:
    check.dtype("x", x, check.ACTIVATIONS)
    if not x.ndim or x.shape[-1] == 0:
        raise ValueError(f"x must have shape (..., hidden) with hidden above zero, got {tuple(x.shape)}")
    check.count("streams", streams)
    expand.STREAMS.require(call, streams)
    residual = call.empty((*x.shape[:-1], streams, x.shape[-1]), x.dtype)
    if has_tokens(call, x):
        expand.launch_forward(call, x=by_token(x, 1), output=by_token(residual, 2))
    return residual


@operator()
def mhc_expand_gradient(call: Call, grad_residual: Tensor) -> Tensor:
    leading, streams, hidden = streams_of("grad_residual", grad_residual)
    expand.BACKWARD_STREAMS.require(call, streams)
    grad_x = call.empty((*leading, hidden), grad_residual.dtype)
    if has_tokens(call, grad_x):
        expand.launch_backward(call, output_grad=by_token(grad_residual, 2), x_grad=by_token(grad_x, 1))
    return grad_x


@gradient_of(mhc_expand)
def _expand_formula(grad_residual: Tensor) -> Tensor:
    return mhc_expand_gradient(grad_residual)


@operator()
def mhc_apply_mix(call: Call, residual: Tensor, pre: Tensor) -> Tensor:
    _check_apply(call, residual, pre)
    return collapse(call, residual, pre)


@operator()
def mhc_apply_mix_gradients(
    call: Call, residual: Tensor, pre: Tensor, grad_layer_input: Tensor
) -> tuple[Tensor, Tensor]:
    _check_apply(call, residual, pre)
    return collapse_backward(call, residual, pre, grad_layer_input)


@gradient_of(mhc_apply_mix)
def _apply_formula(grad_layer_input: Tensor, *, residual: Tensor, pre: Tensor) -> tuple[Tensor, Tensor]:
    return mhc_apply_mix_gradients(residual, pre, grad_layer_input)


@operator()
def mhc_post(call: Call, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    _check_post(call, x, residual, post, comb)
    out = call.empty(residual.shape, residual.dtype)
    final_mix.run_forward(call, x, residual, post, comb, out)
    return out


@operator()
def mhc_post_gradients(
    call: Call, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, grad_out: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check.tensor("grad_out", grad_out, (residual.dtype,), residual.shape)
    _check_post(call, x, residual, post, comb)
    return final_mix.run_backward(call, x, residual, post, comb, grad_out)


@gradient_of(mhc_post)
def _post_formula(grad_out: Tensor, *, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> tuple[Tensor, ...]:
    return mhc_post_gradients(x, residual, post, comb, grad_out)


def collapse(call: Call, residual: Tensor, pre: Tensor) -> Tensor:
    """Return a sublayer's input, as one step of an operator."""
    layer_input = call.empty((*residual.shape[:-2], residual.shape[-1]), residual.dtype)
    if has_tokens(call, residual):
        pre_apply_mix.launch_forward(call, x=by_token(residual, 2), mix=by_token(pre, 1), o=by_token(layer_input, 1))
    return layer_input


def collapse_backward(call: Call, residual: Tensor, pre: Tensor, grad_layer_input: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `collapse`."""
    check.tensor("grad_layer_input", grad_layer_input, (residual.dtype,), (*residual.shape[:-2], residual.shape[-1]))
    grad_residual, grad_pre = call.zeros(residual.shape, residual.dtype), call.empty(pre.shape, torch.float32)
    if has_tokens(call, residual):
        pre_apply_mix.launch_backward(
            call,
            o_grad=by_token(grad_layer_input, 1),
            x=by_token(residual, 2),
            mix=by_token(pre, 1),
            x_grad=by_token(grad_residual, 2),
            mix_grad=by_token(grad_pre, 1),
        )
    return grad_residual, grad_pre


def _check_apply(call: Call, residual: Tensor, pre: Tensor) -> None:
    leading, streams, _ = streams_of("residual", residual)
    check.tensor("pre", pre, check.FP32, (*leading, streams))
    pre_apply_mix.STREAMS.require(call, streams)


def _check_post(call: Call, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> None:
    leading, streams, hidden = streams_of("residual", residual)
    check.tensor("x", x, (residual.dtype,), (*leading, hidden))
    check.tensor("post", post, check.FP32, (*leading, streams))
    check.tensor("comb", comb, check.FP32, (*leading, streams, streams))
    final_mix.STREAMS.require(call, streams)
