"""The product of the gate's two RMSNorm weights."""

import torch
from torch import Tensor

from cann_ops_tilelang.engram.ascend import engram_fused_weight as ascend
from cann_ops_tilelang.engram.cpu import engram_fused_weight as cpu
from cann_ops_tilelang.engram.cuda import engram_fused_weight as cuda
from cann_ops_tilelang.engram.engram_grad_w_reduce import engram_grad_w_reduce
from cann_ops_tilelang.runtime import Call, Launchers, check, gradient_of, operator

_launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)


def engram_fused_weight(weight_hidden: Tensor, weight_embed: Tensor) -> Tensor:
    """Return `weight_fused[h, d] = weight_hidden[h, d] * weight_embed[h, d]` in fp32, for `engram_gate_fwd`.

    Args:
        weight_hidden: `(streams, hidden)`, bf16 or fp32.
        weight_embed: The same shape and dtype.
    """
    return _engram_fused_weight(weight_hidden, weight_embed)


@operator()
def _engram_fused_weight(call: Call, weight_hidden: Tensor, weight_embed: Tensor) -> Tensor:
    shape = check.axes("weight_hidden", weight_hidden, check.ACTIVATIONS, "streams", "hidden")
    check.tensor("weight_embed", weight_embed, (weight_hidden.dtype,), shape)
    weight_fused = call.empty(shape, torch.float32)
    if weight_fused.numel():
        _launch(call, weight_hidden=weight_hidden, weight_embed=weight_embed, weight_fused=weight_fused)
    return weight_fused


@gradient_of(_engram_fused_weight)
def _gradient(grad: Tensor, *, weight_hidden: Tensor, weight_embed: Tensor) -> tuple[Tensor, Tensor]:
    grad_hidden, grad_embed = grad.new_zeros(grad.shape), grad.new_zeros(grad.shape)
    if grad.numel():
        engram_grad_w_reduce(grad[None], weight_hidden, weight_embed, grad_hidden, grad_embed)
    return grad_hidden.to(weight_hidden.dtype), grad_embed.to(weight_embed.dtype)
