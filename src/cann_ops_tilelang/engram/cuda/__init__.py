"""Launchers of the Engram kernels for CUDA."""

from collections.abc import Sequence

from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.runtime import Call

_GATE, _HASHING, _WEIGHTS = f"{__name__}.gate", f"{__name__}.hashing", f"{__name__}.weights"

_SPARE_SHARED_BYTES = 2048  # for the backward's sums over a block, and their alignment


def fused_weight(call: Call, weight_hidden: Tensor, weight_embed: Tensor, weight_fused: Tensor) -> None:
    kernel = cuda.kernel(_WEIGHTS, "fused_weight", weight_hidden.dtype, weight_hidden.shape[1])
    kernel(weight_hidden, weight_embed, weight_fused)


def grad_w_reduce(call: Call, grad_w_partial: Tensor, weight_hidden: Tensor, *others: Tensor) -> None:
    kernel = cuda.kernel(_WEIGHTS, "grad_w_reduce", weight_hidden.dtype, weight_hidden.shape[1])
    kernel(grad_w_partial, weight_hidden, *others)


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
    if tokens:
        saves = statistics[0] is not None
        kernel = cuda.kernel(_GATE, "gate_forward", output.dtype, streams, hidden, residual)
        tensors = hidden_states, kv.reshape(tokens, -1, hidden), weight_fused, output
        kernel(*tensors, *(statistics if saves else [weight_fused.new_empty(0, streams)] * 4), eps, clamp_value)


def gate_partials(cores: int, streams: int) -> int:
    """Each SM sums over its own tokens."""
    return cores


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
    tokens, streams, hidden = grad_out.shape
    if not tokens:
        grad_w_partial.zero_()
        return
    sums_on_chip = weight_fused.nbytes + _SPARE_SHARED_BYTES <= cuda.shared_memory_limit(call.device)
    kernel = cuda.kernel(_GATE, "gate_backward", grad_out.dtype, streams, hidden, residual, sums_on_chip)
    inputs = grad_out, hidden_states, kv.reshape(tokens, -1, hidden), weight_fused, *statistics
    kernel(*inputs, grad_hidden_states, grad_kv.view(tokens, -1, hidden), grad_w_partial, clamp_value)


def ngram_hash(call: Call, ngram_token_ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, *others: Tensor) -> None:
    kernel = cuda.kernel(_HASHING, "ngram_hash", ngram_token_ids.shape[1], vocab_sizes.shape[2])
    kernel(ngram_token_ids, multipliers, vocab_sizes, *others)
