"""The Engram gate."""

import torch
from torch import Tensor

from cann_ops_tilelang import engram
from cann_ops_tilelang.engram.engram_gate import BACKWARD_STREAMS, STREAMS
from cann_ops_tilelang.nn.functional.common import checked, converted, flat, needs_gradient, streams_of


def engram_gate(
    hidden_states: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    *,
    eps: float = 1e-20,
    clamp_value: float = 1e-6,
    residual: bool = True,
    image_token_mask: Tensor | None = None,
) -> Tensor:
    """Add to each stream a value, gated by how well the stream matches its key. `engram_gate_fwd` has the formula.

    Args:
        hidden_states: `(..., streams, hidden)`, bf16 or fp32. The result is like it.
        kv: `(..., (streams + 1) * hidden)` or `(..., streams + 1, hidden)`: a key for each stream, then the value. It
            is converted to the dtype of `hidden_states`.
        weight_hidden: `(streams, hidden)`, the weight of the streams' RMSNorm. Both weights are used in fp32.
        weight_embed: Likewise, for the keys.
        residual: With `False` the result is the gated value alone.
        image_token_mask: `(...)` bool. Where it is true the gate is shut, and `kv` may hold anything.
    """
    leading, streams, hidden = streams_of("hidden_states", hidden_states)
    has_rows = isinstance(kv, Tensor) and kv.ndim == hidden_states.ndim
    per_token = (streams + 1, hidden) if has_rows else ((streams + 1) * hidden,)
    kv = flat(converted("kv", kv, hidden_states.dtype, (*leading, *per_token)), len(per_token))
    weight_hidden = converted("weight_hidden", weight_hidden, torch.float32, (streams, hidden))
    weight_embed = converted("weight_embed", weight_embed, torch.float32, (streams, hidden))
    is_trained = needs_gradient(hidden_states, kv, weight_hidden, weight_embed)
    (BACKWARD_STREAMS if is_trained else STREAMS).require_for(hidden_states, "engram_gate", streams)
    inputs = flat(hidden_states, 2), kv, engram.engram_fused_weight(weight_hidden, weight_embed)
    mask = (
        None
        if image_token_mask is None
        else flat(checked("image_token_mask", image_token_mask, torch.bool, leading), 0)
    )
    output = engram.engram_gate_fwd(*inputs, eps, clamp_value, is_trained, mask, residual=residual)[0]
    return output.view(hidden_states.shape)
