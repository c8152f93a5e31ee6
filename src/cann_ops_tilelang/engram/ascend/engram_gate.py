"""The gate's launchers. Sizes and the core count are run-time arguments of the kernels."""

from collections.abc import Sequence

from torch import Tensor

from cann_ops_tilelang.engram.ascend import gate_tiling as tiling
from cann_ops_tilelang.engram.ascend.gate_backward import gate_backward
from cann_ops_tilelang.engram.ascend.gate_forward import gate_forward
from cann_ops_tilelang.engram.masks import mask_bytes
from cann_ops_tilelang.runtime import Call

MOST_BACKWARD_STREAMS = tiling.MAX_BACKWARD_STREAMS


def forward(
    call: Call,
    *,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    image_token_mask: Tensor | None,
    output: Tensor,
    statistics: Sequence[Tensor],
    eps: float,
    clamp_value: float,
    residual: bool,
) -> None:
    tokens, streams, hidden = output.shape
    call.require_at_most("hidden size", hidden, tiling.forward_width(output.dtype), str(output.dtype))
    group = tiling.forward_group(tokens, streams, call.cores)
    slices = min(tokens, _slices(call.cores, streams // group))
    tasks = slices * streams // group
    gate_forward(output.dtype, bool(statistics), residual, image_token_mask is not None)(
        *_inputs(hidden_states, kv, weight_fused),
        mask_bytes(call, image_token_mask),
        output,
        *(statistics or (None, None, None, None)),
        eps,
        clamp_value,
        1 / hidden,
        hidden**-0.5,
        int(output is hidden_states),
        group,
        slices,
        tasks,
        min(call.cores, tasks),
    )


def partials(cores: int, streams: int) -> int:
    """A core sums the weight gradient of one stream over one slice of the tokens."""
    return _slices(cores, streams)


def backward(
    call: Call,
    *,
    grad_out: Tensor,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    statistics: Sequence[Tensor],
    image_token_mask: Tensor | None,
    grad_hidden_states: Tensor,
    grad_kv: Tensor,
    grad_w_partial: Tensor,
    clamp_value: float,
    residual: bool,
) -> None:
    (tokens, streams, hidden), dtype = grad_out.shape, grad_out.dtype
    # With three versions a load, the arithmetic and a store all overlap. Two leave room for longer rows.
    versions = 3 if hidden <= tiling.backward_width(dtype, streams, 3) else 2
    call.require_at_most(
        "hidden size", hidden, tiling.backward_width(dtype, streams, versions), f"{streams} streams of {dtype}"
    )
    gate_backward(dtype, streams, versions, residual, image_token_mask is not None)(
        grad_out.contiguous(),
        *_inputs(hidden_states, kv, weight_fused),
        *(statistic.contiguous() for statistic in statistics),
        mask_bytes(call, image_token_mask),
        grad_hidden_states,
        grad_kv.view(tokens, streams + 1, hidden),
        grad_w_partial,
        clamp_value,
        1 / hidden,
        hidden**-0.5,
        tiling.backward_share(hidden, streams),
        min(call.cores, len(grad_w_partial) * streams),
    )


def _slices(cores: int, cores_per_token: int) -> int:
    return max(1, cores // cores_per_token)


def _inputs(hidden_states: Tensor, kv: Tensor, weight_fused: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    tokens, streams, hidden = hidden_states.shape
    return hidden_states.contiguous(), kv.contiguous().view(tokens, streams + 1, hidden), weight_fused.contiguous()
