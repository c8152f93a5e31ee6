"""Sinkhorn normalisation, which makes the mix between the streams nearly doubly stochastic."""

import torch
from torch import Tensor

from cann_ops_tilelang.mhc.ascend import sinkhorn as ascend
from cann_ops_tilelang.mhc.cpu import sinkhorn as cpu
from cann_ops_tilelang.mhc.cuda import sinkhorn as cuda
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator

STREAMS = Limit("stream count", cpu=64, ascend=ascend.MOST_STREAMS, cuda=cuda.MOST_STREAMS)
ROUNDS = Limit("round count", cpu=1024, ascend=1024, cuda=1024)

_MOST_BACKWARD_ROUNDS = {"ascend": ascend.most_backward_rounds, "cuda": cuda.most_backward_rounds}
launch_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)
launch_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)


def mhc_sinkhorn_forward(comb_res_mix: Tensor, comb_res_mix_out: Tensor, repeat: int, eps: float) -> None:
    """Normalise each token's matrix of logits.

    A starts as the softmax along its rows, plus `eps`. A column step follows, then `repeat - 1` times a row step and a
    column step:

        row step:     A[i, j] /= Σ_j' A[i, j'] + eps
        column step:  A[i, j] /= Σ_i' A[i', j] + eps

    Args:
        comb_res_mix: `(tokens, streams, streams)` fp32.
        comb_res_mix_out: The same, contiguous.
        repeat: One or more.
        eps: Finite, zero or more.
    """
    _mhc_sinkhorn_forward(comb_res_mix, comb_res_mix_out, repeat, eps)


def mhc_sinkhorn_backward(grad_output: Tensor, x: Tensor, grad_input: Tensor, repeat: int, eps: float) -> None:
    """Write the exact gradient of `mhc_sinkhorn_forward`, whose steps it runs again and then walks back.

    Args:
        grad_output: `(tokens, streams, streams)` fp32.
        x: The forward's input, not its result.
        grad_input: Like `x`, contiguous.
        repeat: As in the forward, and so is `eps`.
    """
    _mhc_sinkhorn_backward(grad_output, x, grad_input, repeat, eps)


def require_forward(call: Call, streams: int, repeat: int) -> None:
    """Refuse what is beyond the limits of the forward, also where it is one step of a longer operator."""
    STREAMS.require(call, streams)
    ROUNDS.require(call, repeat)


def require_backward(call: Call, streams: int, repeat: int) -> None:
    """Do the same for the backward, which on an accelerator keeps something of each round in the chip's own memory."""
    require_forward(call, streams, repeat)
    if call.is_real and call.backend in _MOST_BACKWARD_ROUNDS:  # a fake call cannot ask its device
        most = _MOST_BACKWARD_ROUNDS[call.backend](streams, call.device)
        call.require_at_most(ROUNDS.what, repeat, most, f"the gradient with {streams} streams")


@operator("comb_res_mix_out")
def _mhc_sinkhorn_forward(call: Call, comb_res_mix: Tensor, comb_res_mix_out: Tensor, repeat: int, eps: float) -> None:
    shape = _check_inputs("comb_res_mix", comb_res_mix, repeat, eps)
    check.output("comb_res_mix_out", comb_res_mix_out, check.FP32, shape)
    require_forward(call, shape[1], repeat)
    if shape[0]:
        launch_forward(call, comb_res_mix=comb_res_mix, comb_res_mix_out=comb_res_mix_out, repeat=repeat, eps=eps)


@operator("grad_input")
def _mhc_sinkhorn_backward(
    call: Call, grad_output: Tensor, x: Tensor, grad_input: Tensor, repeat: int, eps: float
) -> None:
    shape = _check_inputs("x", x, repeat, eps)
    check.tensor("grad_output", grad_output, check.FP32, shape)
    check.output("grad_input", grad_input, check.FP32, shape)
    require_backward(call, shape[1], repeat)
    if shape[0]:
        launch_backward(call, grad_output=grad_output, x=x, grad_input=grad_input, repeat=repeat, eps=eps)


def _check_inputs(name: str, matrices: Tensor, repeat: int, eps: float) -> torch.Size:
    tokens, streams, _ = shape = check.axes(name, matrices, check.FP32, "tokens", "streams", "streams")
    check.tensor(name, matrices, check.FP32, (tokens, streams, streams))
    check.not_empty(name, shape, first_axis=1)
    check.count("repeat", repeat)
    check.not_negative("eps", eps)
    return shape
