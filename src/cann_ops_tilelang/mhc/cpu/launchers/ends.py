"""Launchers of the entry and the head."""

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.runtime import Call

_EXPAND, _HEAD = "cann_ops_tilelang.mhc.cpu.expand", "cann_ops_tilelang.mhc.cpu.head"

_HEAD_TOKENS_PER_TASK = 1024


def expand_forward(call: Call, x: Tensor, output: Tensor) -> None:
    tokens, streams, hidden = output.shape
    if tokens:
        stream = cpu.should_stream(output, hidden * output.itemsize)
        cpu.kernel(_EXPAND, "expand_forward", x.dtype, streams)(tokens, x.nbytes + output.nbytes, x, output, stream)


def expand_backward(call: Call, output_grad: Tensor, x_grad: Tensor) -> None:
    tokens, streams, hidden = output_grad.shape
    if tokens:
        kernel = cpu.kernel(_EXPAND, "expand_backward", x_grad.dtype, streams)
        stream = cpu.should_stream(x_grad, hidden * x_grad.itemsize)
        kernel(tokens, output_grad.nbytes + x_grad.nbytes, output_grad, x_grad, stream)


def head_mix_forward(
    call: Call, input_mix: Tensor, mhc_scale: Tensor, mhc_base: Tensor, output_mix: Tensor, eps: float
) -> None:
    tokens, streams = input_mix.shape
    if tokens:
        slices = -(-tokens // _HEAD_TOKENS_PER_TASK)
        kernel = cpu.kernel(_HEAD, "head_mix_forward", streams)
        kernel(slices, 2 * input_mix.nbytes, input_mix, mhc_scale, mhc_base, output_mix, eps, slices)


def head_mix_backward(
    call: Call,
    output_mix_grad: Tensor,
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    gradients: tuple[Tensor, Tensor, Tensor],
) -> None:
    partials, streams = gradients[2].shape
    kernel = cpu.kernel(_HEAD, "head_mix_backward", streams)
    kernel(partials, 3 * input_mix.nbytes, output_mix_grad, input_mix, mhc_scale, mhc_base, *gradients)
