"""The Engram gate."""

from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import engram
from cann_ops_tilelang.nn.functional.common import converted, flat, gradient, needs_gradient, save, shaped, streams_of


def engram_gate(
    hidden_states: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    *,
    eps: float = 1e-20,
    clamp_value: float = 1e-6,
    residual: bool = True,
) -> Tensor:
    """Add to each stream a value, gated by how well the stream matches its key. `engram_gate_fwd` has the formula.

    Args:
        hidden_states: `(..., streams, hidden)`, bf16 or fp32. The result is like it.
        kv: `(..., (streams + 1) * hidden)` or `(..., streams + 1, hidden)`: a key for each stream, then the value. It
            is converted to the dtype of `hidden_states`.
        weight_hidden: `(streams, hidden)`, the weight of the streams' RMSNorm. Both weights are used in fp32.
        weight_embed: Likewise, for the keys.
        residual: With `False` the result is the gated value alone.
    """
    leading, streams, hidden = streams_of("hidden_states", hidden_states)
    has_rows = isinstance(kv, Tensor) and kv.ndim == hidden_states.ndim
    per_token = (streams + 1, hidden) if has_rows else ((streams + 1) * hidden,)
    tensors = (
        hidden_states,
        converted("kv", kv, hidden_states.dtype, (*leading, *per_token)),
        converted("weight_hidden", weight_hidden, torch.float32, (streams, hidden)),
        converted("weight_embed", weight_embed, torch.float32, (streams, hidden)),
    )
    if needs_gradient(*tensors):
        return _Gate.apply(*tensors, eps, clamp_value, residual)
    inputs = *_flat_inputs(*tensors[:2]), engram.engram_fused_weight(*tensors[2:])
    return engram.engram_gate_fwd(*inputs, eps, clamp_value, False, residual=residual)[0].view(hidden_states.shape)


def _flat_inputs(hidden_states: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
    return flat(hidden_states, 2), flat(kv, 2 if kv.ndim == hidden_states.ndim else 1)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        kv: Tensor,
        weight_hidden: Tensor,
        weight_embed: Tensor,
        eps: float,
        clamp_value: float,
        residual: bool,
    ) -> Tensor:
        fused = engram.engram_fused_weight(weight_hidden, weight_embed)
        statistics: list[Any]
        output, *statistics = engram.engram_gate_fwd(
            *_flat_inputs(hidden_states, kv), fused, eps, clamp_value, residual=residual
        )
        save(ctx, hidden_states, kv, weight_hidden, weight_embed, fused, *statistics)
        ctx.clamp_value, ctx.residual = clamp_value, residual
        return shaped(output, hidden_states.shape)

    @staticmethod
    @gradient
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_states, kv, weight_hidden, weight_embed, fused, dot, gate_score, rstd_x, rstd_k = ctx.saved_tensors
        inputs = flat(grad, 2), *_flat_inputs(hidden_states, kv), fused, dot, gate_score, rstd_x, rstd_k
        grad_states, grad_kv, partials = engram.engram_gate_bwd(*inputs, ctx.clamp_value, residual=ctx.residual)
        grad_weights = partials.new_zeros(fused.shape), partials.new_zeros(fused.shape)
        engram.engram_grad_w_reduce(partials, weight_hidden, weight_embed, *grad_weights)
        return shaped(grad_states, hidden_states.shape), shaped(grad_kv, kv.shape), *grad_weights, None, None, None
