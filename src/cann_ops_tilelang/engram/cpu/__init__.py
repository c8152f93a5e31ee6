"""Launchers of the Engram kernels for the CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.runtime import Call

_GATE, _HASHING, _WEIGHTS = f"{__name__}.gate", f"{__name__}.hashing", f"{__name__}.weights"

_FEWEST_SLICE_TOKENS = 16  # fewer save less than clearing and adding a slice's sums costs
_HASHED_TOKENS_PER_TASK = 64
_BYTES_PER_DIVISION = 64  # what memory moves in the time of one


def fused_weight(call: Call, weight_hidden: Tensor, weight_embed: Tensor, weight_fused: Tensor) -> None:
    kernel = cpu.kernel(_WEIGHTS, "fused_weight", weight_hidden.dtype)
    kernel(len(weight_fused), 2 * weight_fused.nbytes, weight_hidden, weight_embed, weight_fused)


def grad_w_reduce(call: Call, grad_w_partial: Tensor, weight_hidden: Tensor, *others: Tensor) -> None:
    kernel = cpu.kernel(_WEIGHTS, "grad_w_reduce", weight_hidden.dtype)
    traffic = grad_w_partial.nbytes + 10 * weight_hidden.nbytes
    kernel(weight_hidden.shape[0], traffic, grad_w_partial, weight_hidden, *others)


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
        kernel = cpu.kernel(_GATE, "gate_forward", output.dtype, residual)
        stream = cpu.should_stream(output, hidden * output.itemsize)
        tensors = hidden_states, kv, weight_fused, output, *statistics
        kernel(tokens * streams, 3 * output.nbytes, *tensors, eps, clamp_value, statistics[0] is not None, stream)


def gate_partials(cores: int, streams: int) -> int:
    """The threads' sums are added up before they are returned, so that no shape depends on the thread count."""
    return 1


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
    traffic, row_bytes = 5 * grad_out.nbytes, hidden * grad_out.itemsize
    slices = cpu.threads_for(tokens // _FEWEST_SLICE_TOKENS, traffic)
    sums = grad_w_partial if slices == 1 else cpu.empty((slices, streams, hidden), torch.float32)
    stream = cpu.should_stream(grad_hidden_states, row_bytes) and cpu.should_stream(grad_kv, row_bytes)
    kernel = cpu.kernel(_GATE, "gate_backward", grad_out.dtype, streams, residual)
    inputs = grad_out, hidden_states, kv, weight_fused, *statistics
    kernel(slices, traffic, *inputs, grad_hidden_states, grad_kv, sums, clamp_value, stream)
    if slices > 1:
        torch.sum(sums, 0, keepdim=True, out=grad_w_partial)


def ngram_hash(
    call: Call, ngram_token_ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor, indices: Tensor
) -> None:
    cpu.check_values(_require_positive, vocab_sizes)
    tasks = -(-len(ngram_token_ids) // _HASHED_TOKENS_PER_TASK)
    kernel = cpu.kernel(_HASHING, "ngram_hash", _HASHED_TOKENS_PER_TASK)
    kernel(tasks, _BYTES_PER_DIVISION * indices.numel(), ngram_token_ids, multipliers, vocab_sizes, offsets, indices)


def _require_positive(vocab_sizes: Tensor) -> None:
    if (smallest := int(vocab_sizes.min())) < 1:
        raise ValueError(f"vocab_sizes must be positive, got {smallest}")
