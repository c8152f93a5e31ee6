"""Pooling each group of tokens into one entry for sparse attention, forward and backward."""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.ascend import compression as ascend
from cann_ops_tilelang.attention.cpu import compression as cpu
from cann_ops_tilelang.attention.cuda import compression as cuda
from cann_ops_tilelang.attention.operands import Groups
from cann_ops_tilelang.runtime import Call, Launchers, check, gradient_of, operator
from cann_ops_tilelang.runtime.indices import require_values

_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)
_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)


def compress_forward(values: Tensor, gates: Tensor, bias: Tensor, members: Tensor, overlap: bool = False) -> Tensor:
    """Return `(batch, groups, D)`: for each group and column, its tokens' values under a softmax of their gates.

    With t the token in place i of group c, in fp32 and rounded once:

        entries[c, d] = Σ_i softmax_i(gates[t, d] + bias[i, d]) * values[t, d]

    With `overlap`, a token has 2D columns. The last D count for its own group, and the first D for the next, in the
    same softmax. A group with no token to pool gives zeros. Gradients go to `values`, `gates` and `bias`.

    Args:
        values: `(batch, tokens, D)` or with `overlap` `(batch, tokens, 2D)`, bf16 or fp32. The result has its dtype.
        gates: Like `values`.
        bias: `(group size, D or 2D)` fp32.
        members: `(batch, groups, group size)` int64: the token in each place, or -1. In a sequence they rise.
            Any other number is a `ValueError` on the CPU, and an empty place elsewhere.
    """
    return _compress_forward(values, gates, bias, members, overlap)


def compress_backward(
    grad_entries: Tensor, values: Tensor, gates: Tensor, bias: Tensor, members: Tensor, overlap: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(grad_values, grad_gates, grad_bias)` of `compress_forward`. A token that is in no group gets zeros."""
    return _compress_backward(grad_entries, values, gates, bias, members, overlap)


@operator()
def _compress_forward(
    call: Call, values: Tensor, gates: Tensor, bias: Tensor, members: Tensor, overlap: bool
) -> Tensor:
    groups = _checked(call, values, gates, bias, members, overlap)
    if not (values.numel() and members.numel()):
        return call.zeros(groups.shape, values.dtype)
    entries = call.empty(groups.shape, values.dtype)
    _forward(call, groups=groups, entries=entries)
    return entries


@operator()
def _compress_backward(
    call: Call, grad_entries: Tensor, values: Tensor, gates: Tensor, bias: Tensor, members: Tensor, overlap: bool
) -> tuple[Tensor, Tensor, Tensor]:
    groups = _checked(call, values, gates, bias, members, overlap)
    check.tensor("grad_entries", grad_entries, (values.dtype,), groups.shape)
    grad_values, grad_gates, grad_bias = (call.zeros(each.shape, each.dtype) for each in (values, gates, bias))
    if values.numel() and members.numel():
        _backward(call, groups=groups, grad_entries=grad_entries, grads=(grad_values, grad_gates, grad_bias))
    return grad_values, grad_gates, grad_bias


@gradient_of(_compress_forward)
def _gradient(
    grad_entries: Tensor, *, values: Tensor, gates: Tensor, bias: Tensor, members: Tensor, overlap: bool
) -> tuple[Tensor | None, ...]:
    return *_compress_backward(grad_entries, values, gates, bias, members, overlap), None


def _checked(call: Call, values: Tensor, gates: Tensor, bias: Tensor, members: Tensor, overlap: bool) -> Groups:
    batch, _, width = shape = check.axes("values", values, check.ACTIVATIONS, "batch", "tokens", "width")
    check.not_empty("values", shape, 2)
    check.tensor("gates", gates, (values.dtype,), shape)
    _, count, size = check.axes("members", members, (torch.int64,), "batch", "groups", "group size")
    check.tensor("members", members, (torch.int64,), (batch, count, size))
    check.tensor("bias", bias, check.FP32, (size, width))
    if overlap and width % 2:
        raise ValueError(f"with overlap, values must have an even width, got {width}")
    require_values(call, _require_rising, members, values)
    return Groups(values, gates, bias, members, overlap)


def _require_rising(members: Tensor, values: Tensor) -> None:
    """A token in two places would have two gradients."""
    if not members.numel():
        return
    places = members.flatten(1)
    highest = places.cummax(1).values
    is_early = (places[:, 1:] <= highest[:, :-1]) & (places[:, 1:] >= 0)
    if is_early.any() or places.min() < -1 or highest.max() >= values.shape[1]:
        raise ValueError(f"members must be -1 or tokens below {values.shape[1]}, which rise in each sequence")
