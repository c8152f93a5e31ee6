"""The final mix of a sublayer: its output joins the streams, which mix with each other."""

import torch
from torch import Tensor

from cann_ops_tilelang.mhc.ascend import post as ascend
from cann_ops_tilelang.mhc.cpu import post as cpu
from cann_ops_tilelang.mhc.cuda import post as cuda
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, gradient_of, operator

STREAMS = Limit("stream count", cpu=1024, ascend=ascend.MOST_STREAMS, cuda=cuda.MOST_STREAMS)

_launch_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)
_launch_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)


def mhc_post_forward(
    x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, out: Tensor | None = None
) -> Tensor:
    """Return the next residual. The *first* stream index of `comb_res_mix` is the source, and is summed. For a token:

        out[j, d] = post_layer_mix[j, 0] * x[d] + Σ_i comb_res_mix[i, j] * residual[i, d]

    The terms are added in fp32 from left to right, and rounded once.

    Args:
        x: `(batch, tokens, hidden)`, the sublayer's output, in the dtype of `residual`.
        residual: `(batch, tokens, streams, hidden)`, bf16 or fp32.
        post_layer_mix: `(batch, tokens, streams, 1)` fp32.
        comb_res_mix: `(batch, tokens, streams, streams)` fp32.
        out: A contiguous buffer like `residual`, to fill and return in place of a new one. It cannot be `residual`.
            Only a call without it is differentiable.
    """
    if out is None:
        return _mhc_post_forward(x, residual, post_layer_mix, comb_res_mix)
    _mhc_post_forward_out(x, residual, post_layer_mix, comb_res_mix, out)
    return out


def mhc_post_backward(
    x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, d_o: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of the four inputs of `mhc_post_forward`, from `d_o`, that of its result. For a token:

        grad_x[d]                 = Σ_j post_layer_mix[j, 0] * d_o[j, d]
        grad_residual[i, d]       = Σ_j comb_res_mix[i, j] * d_o[j, d]
        grad_post_layer_mix[j, 0] = Σ_d x[d] * d_o[j, d]
        grad_comb_res_mix[i, j]   = Σ_d residual[i, d] * d_o[j, d]

    Each is new, and has the shape and dtype of its input. `d_o` is like `residual`.
    """
    return _mhc_post_backward(x, residual, post_layer_mix, comb_res_mix, d_o)


@operator()
def _mhc_post_forward(call: Call, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor) -> Tensor:
    shape = _check_inputs(x, residual, post_layer_mix, comb_res_mix)
    STREAMS.require(call, shape[2])
    out = call.empty(shape, residual.dtype)
    run_forward(call, x, residual, post_layer_mix, comb_res_mix, out)
    return out


@operator("out")
def _mhc_post_forward_out(
    call: Call, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, out: Tensor
) -> None:
    shape = _check_inputs(x, residual, post_layer_mix, comb_res_mix)
    check.output("out", out, (residual.dtype,), shape)
    STREAMS.require(call, shape[2])
    run_forward(call, x, residual, post_layer_mix, comb_res_mix, out)


@operator()
def _mhc_post_backward(
    call: Call, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, d_o: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shape = _check_inputs(x, residual, post_layer_mix, comb_res_mix)
    check.tensor("d_o", d_o, (residual.dtype,), shape)
    STREAMS.require(call, shape[2])
    return run_backward(call, x, residual, post_layer_mix, comb_res_mix, d_o)


@gradient_of(_mhc_post_forward)
def _gradient(
    d_o: Tensor, *, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _mhc_post_backward(x, residual, post_layer_mix, comb_res_mix, d_o)


def run_forward(
    call: Call, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, out: Tensor
) -> None:
    """Fill `out`, from checked tensors with any axes of tokens."""
    if call.is_real and x.numel():
        streams, hidden = residual.shape[-2:]
        _launch_forward(
            call,
            x=x.reshape(-1, hidden),
            residual=residual.reshape(-1, streams, hidden),
            post_layer_mix=post_layer_mix.reshape(-1, streams),
            comb_res_mix=comb_res_mix.reshape(-1, streams, streams),
            out=out.view(-1, streams, hidden),
        )


def run_backward(
    call: Call, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, d_o: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of `run_forward`."""
    grad_x, grad_residual, grad_post_layer_mix, grad_comb_res_mix = (
        call.empty(tensor.shape, tensor.dtype) for tensor in (x, residual, post_layer_mix, comb_res_mix)
    )
    if call.is_real and x.numel():
        streams, hidden = residual.shape[-2:]
        _launch_backward(
            call,
            x=x.reshape(-1, hidden),
            residual=residual.reshape(-1, streams, hidden),
            post_layer_mix=post_layer_mix.reshape(-1, streams),
            comb_res_mix=comb_res_mix.reshape(-1, streams, streams),
            d_o=d_o.reshape(-1, streams, hidden),
            grad_x=grad_x.view(-1, hidden),
            grad_residual=grad_residual.view(-1, streams, hidden),
            grad_post_layer_mix=grad_post_layer_mix.view(-1, streams),
            grad_comb_res_mix=grad_comb_res_mix.view(-1, streams, streams),
        )
    return grad_x, grad_residual, grad_post_layer_mix, grad_comb_res_mix


def _check_inputs(x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor) -> torch.Size:
    shape = check.axes("residual", residual, check.ACTIVATIONS, "batch", "tokens", "streams", "hidden")
    check.not_empty("residual", shape, first_axis=2)
    batch, tokens, streams, hidden = shape
    check.tensor("x", x, (residual.dtype,), (batch, tokens, hidden))
    check.tensor("post_layer_mix", post_layer_mix, check.FP32, (batch, tokens, streams, 1))
    check.tensor("comb_res_mix", comb_res_mix, check.FP32, (batch, tokens, streams, streams))
    return shape
