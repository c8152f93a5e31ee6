"""Launchers of the kernels that mix the streams themselves."""

from array import array
from collections.abc import Sequence
from itertools import chain, zip_longest

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.runtime import Call

_STREAMS = "cann_ops_tilelang.mhc.cpu.streams"


def apply_forward(call: Call, x: Tensor, mix: Tensor, o: Tensor) -> None:
    tokens, streams, hidden = x.shape
    kernel = cpu.kernel(_STREAMS, "apply_forward", x.dtype, streams)
    kernel(tokens, x.nbytes + o.nbytes, x, mix, o, cpu.should_stream(o, hidden * o.itemsize))


def apply_backward(call: Call, o_grad: Tensor, x: Tensor, mix: Tensor, x_grad: Tensor, mix_grad: Tensor) -> None:
    tokens, streams, _ = x.shape
    cpu.kernel(_STREAMS, "apply_backward", x.dtype, streams)(tokens, 3 * x.nbytes, o_grad, x, mix, x_grad, mix_grad)


def post_forward(call: Call, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, out: Tensor) -> None:
    tokens, streams, hidden = out.shape
    kernel = cpu.kernel(_STREAMS, "post_forward", x.dtype, streams)
    kernel(tokens, x.nbytes + 2 * out.nbytes, x, residual, post, comb, out, cpu.should_stream(out, hidden * x.itemsize))


def post_backward(call: Call, *tensors: Tensor) -> None:
    """`tensors` are the four inputs, `d_o` and the four gradients."""
    grad_x, grad_residual = tensors[5:7]
    tokens, streams, hidden = grad_residual.shape
    stream = _should_stream([grad_residual, grad_x], hidden)
    kernel = cpu.kernel(_STREAMS, "post_backward", grad_x.dtype, streams)
    kernel(tokens, 2 * grad_x.nbytes + 3 * grad_residual.nbytes, *tensors, stream)


def recompute(
    call: Call, initial: Tensor, saved: Sequence[list[Tensor]], layer_inputs: list[Tensor], residuals: list[Tensor]
) -> None:
    tokens, streams, hidden = initial.shape
    lists = [*([tensor.contiguous() for tensor in tensors] for tensors in saved), layer_inputs, residuals]
    by_layer = zip_longest(*([tensor.data_ptr() for tensor in tensors] for tensors in lists), fillvalue=0)
    addresses = torch.frombuffer(array("q", chain.from_iterable(by_layer)), dtype=torch.int64)
    traffic = initial.nbytes * (1 + len(residuals)) + 2 * layer_inputs[0].nbytes * len(layer_inputs)
    stream = _should_stream([*residuals, *layer_inputs], hidden)
    kernel = cpu.kernel(_STREAMS, "recompute", initial.dtype, streams)
    kernel(tokens, traffic, initial, addresses, len(layer_inputs), len(residuals), stream)


def _should_stream(results: list[Tensor], hidden: int) -> bool:
    """The first result is the largest, and decides. The others need only its alignment."""
    first = results[0]
    return cpu.should_stream(first, hidden * first.itemsize) and all(other.data_ptr() % 64 == 0 for other in results)
