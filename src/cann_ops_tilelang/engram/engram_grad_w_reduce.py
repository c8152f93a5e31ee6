"""From the gate's partial weight gradients to the gradients of its two weights."""

from torch import Tensor

from cann_ops_tilelang.engram.ascend import engram_grad_w_reduce as ascend
from cann_ops_tilelang.engram.cpu import engram_grad_w_reduce as cpu
from cann_ops_tilelang.engram.cuda import engram_grad_w_reduce as cuda
from cann_ops_tilelang.runtime import Call, Launchers, check, operator

_launch = Launchers(cpu=cpu.reduce, ascend=ascend.reduce, cuda=cuda.reduce)


def engram_grad_w_reduce(
    grad_w_partial: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    grad_weight_hidden: Tensor,
    grad_weight_embed: Tensor,
) -> None:
    """Accumulate the gradients of the two weights. With `S = grad_w_partial.sum(0)`, in fp32:

        grad_weight_hidden += S * weight_embed
        grad_weight_embed  += S * weight_hidden

    Args:
        grad_w_partial: `(partials, streams, hidden)` fp32 from `engram_gate_bwd`, with at least one partial.
        weight_hidden: `(streams, hidden)`, bf16 or fp32.
        weight_embed: The same shape and dtype.
        grad_weight_hidden: `(streams, hidden)` fp32, contiguous. It is added to, so the caller initialises it.
        grad_weight_embed: Likewise.
    """
    _engram_grad_w_reduce(grad_w_partial, weight_hidden, weight_embed, grad_weight_hidden, grad_weight_embed)


@operator("grad_weight_hidden", "grad_weight_embed")
def _engram_grad_w_reduce(
    call: Call,
    grad_w_partial: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    grad_weight_hidden: Tensor,
    grad_weight_embed: Tensor,
) -> None:
    partial_shape = check.axes("grad_w_partial", grad_w_partial, check.FP32, "partials", "streams", "hidden")
    check.not_empty("grad_w_partial", partial_shape)
    shape = partial_shape[1:]
    check.tensor("weight_hidden", weight_hidden, check.ACTIVATIONS, shape)
    check.tensor("weight_embed", weight_embed, (weight_hidden.dtype,), shape)
    check.output("grad_weight_hidden", grad_weight_hidden, check.FP32, shape)
    check.output("grad_weight_embed", grad_weight_embed, check.FP32, shape)
    _launch(
        call,
        grad_w_partial=grad_w_partial,
        weight_hidden=weight_hidden,
        weight_embed=weight_embed,
        grad_weight_hidden=grad_weight_hidden,
        grad_weight_embed=grad_weight_embed,
    )
