"""Launchers of the steps from the projection's sums to the mixes."""

from collections.abc import Sequence

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.mhc.pre_big_fuse import Constants
from cann_ops_tilelang.runtime import Call

_MIXES, _SINKHORN = "cann_ops_tilelang.mhc.cpu.mixes", "cann_ops_tilelang.mhc.cpu.sinkhorn"

# A task keeps a few vectors for each logit on its thread's stack, which then takes 2 MiB.
_MOST_STREAMS = 64


def rmsnorm_forward(
    call: Call,
    out_mul_splitted: Tensor,
    sqrsum_splitted: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out: Tensor,
    group_size: int,
    eps: float,
) -> None:
    tokens, logits = out.shape
    tensors = out_mul_splitted, sqrsum_splitted, out_mul, sqrsum, out
    cpu.kernel(_MIXES, "rmsnorm_forward", logits)(_groups(tokens), 3 * out.nbytes, *tensors, group_size, eps)


def rmsnorm_backward(call: Call, out_grad: Tensor, *others: Tensor | float) -> None:
    tokens, logits = out_grad.shape
    cpu.kernel(_MIXES, "rmsnorm_backward", logits)(_groups(tokens), 3 * out_grad.nbytes, out_grad, *others)


def split_forward(
    call: Call, input_mixes: Tensor, mhc_scale: Tensor, mhc_base: Tensor, mixes: Sequence[Tensor], *scalars: float
) -> None:
    tokens, streams = mixes[0].shape
    kernel = cpu.kernel(_MIXES, "split_forward", _held(streams))
    kernel(_groups(tokens), 2 * input_mixes.nbytes, input_mixes, mhc_scale, mhc_base, *mixes, *scalars)


def split_backward(
    call: Call, mix_grads: Sequence[Tensor], saved: Sequence[Tensor], gradients: Sequence[Tensor], *scalars: float
) -> None:
    cpu.kernel(_MIXES, "split_backward", _held(mix_grads[0].shape[1]))(1, 0, *mix_grads, *saved, *gradients, *scalars)


def sinkhorn_forward(call: Call, logits: Tensor, result: Tensor, repeat: int, eps: float) -> None:
    tokens, streams, _ = logits.shape
    kernel = cpu.kernel(_SINKHORN, "sinkhorn_forward", _held(streams))
    kernel(_groups(tokens), 2 * repeat * logits.nbytes, logits, result, repeat, eps)


def sinkhorn_backward(
    call: Call, grad_output: Tensor, logits: Tensor, grad_input: Tensor, repeat: int, eps: float
) -> None:
    tokens, streams, _ = logits.shape
    kernel = cpu.kernel(_SINKHORN, "sinkhorn_backward", _held(streams))
    kernel(_groups(tokens), 4 * repeat * logits.nbytes, grad_output, logits, grad_input, repeat, eps)


def big_fuse(call: Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor], constants: Constants) -> None:
    residual, layer_input = inputs[-1], outputs[-1]
    tokens, streams, hidden = residual.shape
    traffic = residual.nbytes + layer_input.nbytes
    size = min(isa.current().lanes, -(-tokens // cpu.threads_for(tokens, traffic)))
    stream = cpu.should_stream(layer_input, hidden * residual.itemsize)
    kernel = cpu.kernel(_MIXES, "big_fuse", residual.dtype, _held(streams))
    kernel(-(-tokens // size), traffic, *inputs, *outputs, *constants, size, stream)


def _groups(tokens: int) -> int:
    """Return the number of tasks that have a token for each lane."""
    return -(-tokens // isa.current().lanes)


def _held(streams: int) -> int:
    if streams > _MOST_STREAMS:
        raise NotImplementedError(f"the mixes take a stream count of at most {_MOST_STREAMS} on the CPU, got {streams}")
    return streams
