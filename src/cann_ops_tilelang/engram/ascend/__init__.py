"""Launchers of the Engram kernels for Ascend 950. Sizes and the core count are run-time arguments of the kernels."""

from collections.abc import Sequence

from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.engram.ascend import hash_tiling, tiling
from cann_ops_tilelang.runtime import Call

_FORWARD, _BACKWARD, _WEIGHTS = f"{__name__}.forward", f"{__name__}.backward", f"{__name__}.weights"
_HASHING = f"{__name__}.hashing"


def fused_weight(call: Call, weight_hidden: Tensor, weight_embed: Tensor, weight_fused: Tensor) -> None:
    kernel = ascend.kernel(_WEIGHTS, "fused_weight", weight_hidden.dtype)
    kernel(*map(_flat, (weight_hidden, weight_embed, weight_fused)), _weight_cores(call, weight_fused))


def grad_w_reduce(call: Call, grad_w_partial: Tensor, weight_hidden: Tensor, *others: Tensor) -> None:
    kernel = ascend.kernel(_WEIGHTS, "grad_w_reduce", weight_hidden.dtype)
    partials = grad_w_partial.contiguous().flatten(1)
    kernel(partials, *map(_flat, (weight_hidden, *others)), _weight_cores(call, weight_hidden))


def gate_forward(
    call: Call,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    output: Tensor,
    statistics: Sequence[Tensor | None],
    eps: float,
    clamp_value: float,
    residual: bool,
) -> None:
    tokens, streams, hidden = output.shape
    _require_at_most("engram_gate_fwd", "hidden size", hidden, tiling.forward_width(output.dtype), output.dtype)
    if not tokens:
        return
    group = tiling.forward_group(tokens, streams, call.cores)
    slices = min(tokens, _slices(call.cores, streams // group))
    tasks = slices * streams // group
    kernel = ascend.kernel(_FORWARD, "gate_forward", output.dtype, statistics[0] is not None, residual)
    inputs = _gate_inputs(hidden_states, kv, weight_fused)
    kernel(
        *inputs,
        output,
        *statistics,
        eps,
        clamp_value,
        1 / hidden,
        hidden**-0.5,
        group,
        slices,
        tasks,
        min(call.cores, tasks),
    )


def gate_partials(cores: int, streams: int) -> int:
    """A core sums the weight gradient of one stream over one slice of the tokens."""
    return _slices(cores, streams)


def gate_backward(
    call: Call,
    grad_out: Tensor,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    statistics: Sequence[Tensor],
    gradients: tuple[Tensor, Tensor, Tensor],
    clamp_value: float,
    residual: bool,
) -> None:
    grad_hidden_states, grad_kv, grad_w_partial = gradients
    (tokens, streams, hidden), dtype = grad_out.shape, grad_out.dtype
    _require_at_most("engram_gate_bwd", "stream count", streams, tiling.MAX_BACKWARD_STREAMS, dtype)
    # With three versions a load, the arithmetic and a store all overlap. Two leave room for longer rows.
    versions = 3 if hidden <= tiling.backward_width(dtype, streams, 3) else 2
    width = tiling.backward_width(dtype, streams, versions)
    _require_at_most("engram_gate_bwd", "hidden size", hidden, width, f"{streams} streams of {dtype}")
    if not tokens:
        grad_w_partial.zero_()
        return
    kernel = ascend.kernel(_BACKWARD, "gate_backward", dtype, streams, versions, residual)
    kernel(
        grad_out.contiguous(),
        *_gate_inputs(hidden_states, kv, weight_fused),
        *(statistic.contiguous() for statistic in statistics),
        grad_hidden_states,
        grad_kv.view(tokens, streams + 1, hidden),
        grad_w_partial,
        clamp_value,
        1 / hidden,
        hidden**-0.5,
        tiling.backward_share(hidden, streams),
        min(call.cores, len(grad_w_partial) * streams),
    )


def ngram_hash(
    call: Call, ngram_token_ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor, indices: Tensor
) -> None:
    (tokens, longest), columns = ngram_token_ids.shape, offsets.shape[1]
    _require_at_most("engram_hash", "table count", offsets.numel(), hash_tiling.MAX_TABLES, "all layers together")
    most_tokens = hash_tiling.MAX_ELEMENTS // max(longest, columns)
    _require_at_most("engram_hash", "token count", tokens, most_tokens, f"{columns} tables in a layer")
    tile = hash_tiling.tile_tokens(tokens, columns, call.cores)
    inputs = map(_flat, (ngram_token_ids, multipliers, vocab_sizes, offsets))
    sizes = tokens, longest, vocab_sizes.shape[2], tile
    ascend.kernel(_HASHING, "ngram_hash")(*inputs, indices.flatten(1), *sizes, min(call.cores, -(-tokens // tile)))


def _slices(cores: int, cores_per_token: int) -> int:
    return max(1, cores // cores_per_token)


def _gate_inputs(hidden_states: Tensor, kv: Tensor, weight_fused: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    tokens, streams, hidden = hidden_states.shape
    return hidden_states.contiguous(), kv.contiguous().view(tokens, streams + 1, hidden), weight_fused.contiguous()


def _flat(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1)


def _weight_cores(call: Call, weight: Tensor) -> int:
    return min(call.cores, -(-weight.numel() // tiling.WEIGHT_TILE))


def _require_at_most(operator: str, what: str, value: int, limit: int, inputs: object) -> None:
    if value > limit:
        raise NotImplementedError(f"{operator} on Ascend takes a {what} of at most {limit} for {inputs}, got {value}")
