"""Launchers of the entry and the head."""

from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.mhc.ascend import tiling
from cann_ops_tilelang.runtime import Call

_EXPAND, _HEAD = "cann_ops_tilelang.mhc.ascend.expand", "cann_ops_tilelang.mhc.ascend.head"


def expand_forward(call: Call, x: Tensor, output: Tensor) -> None:
    tokens, hidden = x.shape
    if tokens:
        tiles, columns = tiling.even_tiles(hidden, tiling.expand_width(x.dtype, 1))
        kernel = ascend.kernel(_EXPAND, "expand_forward", x.dtype)
        kernel(x.contiguous(), output, tiles, columns, min(call.cores, tokens * tiles))


def expand_backward(call: Call, output_grad: Tensor, x_grad: Tensor) -> None:
    tokens, streams, hidden = output_grad.shape
    tiling.require_streams("expand_to_mhc_backward", streams)
    if tokens:
        tiles, columns = tiling.even_tiles(hidden, tiling.expand_width(x_grad.dtype, streams + 1))
        kernel = ascend.kernel(_EXPAND, "expand_backward", x_grad.dtype, streams)
        kernel(output_grad.contiguous(), x_grad, tiles, columns, min(call.cores, tokens * tiles))


def head_mix_forward(
    call: Call, input_mix: Tensor, mhc_scale: Tensor, mhc_base: Tensor, output_mix: Tensor, eps: float
) -> None:
    tokens, streams = input_mix.shape
    tiling.require_streams("mhc_head_compute_mix_forward", streams)
    if tokens:
        inputs = (tensor.contiguous() for tensor in (input_mix, mhc_scale, mhc_base))
        cores = min(call.cores, -(-tokens // tiling.HEAD_TOKENS))
        ascend.kernel(_HEAD, "head_mix_forward", streams)(*inputs, output_mix, eps, cores)


def head_mix_backward(
    call: Call,
    output_mix_grad: Tensor,
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    gradients: tuple[Tensor, Tensor, Tensor],
) -> None:
    tokens, streams = input_mix.shape
    tiling.require_streams("mhc_head_compute_mix_backward", streams)
    if tokens:
        inputs = (tensor.contiguous() for tensor in (output_mix_grad, input_mix, mhc_scale, mhc_base))
        ascend.kernel(_HEAD, "head_mix_backward", streams)(*inputs, *gradients)
    else:
        for partial in gradients[1:]:
            partial.zero_()
