"""The product of the gate's two RMSNorm weights."""

import torch
from torch import Tensor

from cann_ops_tilelang.runtime import Call, check, operator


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
        call.launch("fused_weight", weight_hidden, weight_embed, weight_fused)
    return weight_fused
