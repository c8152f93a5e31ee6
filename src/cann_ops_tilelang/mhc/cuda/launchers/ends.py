"""Launchers of the entry and the head."""

from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.mhc.cuda.launchers.common import clear, require_streams
from cann_ops_tilelang.runtime import Call

_EXPAND, _HEAD = "cann_ops_tilelang.mhc.cuda.expand", "cann_ops_tilelang.mhc.cuda.head"

_MOST_HEAD_STREAMS = 1024  # the backward has a thread for each


def expand_forward(call: Call, x: Tensor, output: Tensor) -> None:
    if len(x):
        cuda.kernel(_EXPAND, "expand_forward", x.dtype, *output.shape[1:])(x, output)


def expand_backward(call: Call, output_grad: Tensor, x_grad: Tensor) -> None:
    if len(x_grad):
        cuda.kernel(_EXPAND, "expand_backward", x_grad.dtype, *output_grad.shape[1:])(output_grad, x_grad)


def head_mix_forward(call: Call, input_mix: Tensor, *others: Tensor | float) -> None:
    if len(input_mix):
        cuda.kernel(_HEAD, "head_mix_forward", input_mix.shape[1])(input_mix, *others)


def head_mix_backward(
    call: Call,
    output_mix_grad: Tensor,
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    gradients: tuple[Tensor, Tensor, Tensor],
) -> None:
    tokens, streams = input_mix.shape
    require_streams("mhc_head_compute_mix_backward", streams, _MOST_HEAD_STREAMS)
    if tokens:
        cuda.kernel(_HEAD, "head_mix_backward", streams)(output_mix_grad, input_mix, mhc_scale, mhc_base, *gradients)
    else:
        clear(*gradients[1:])
