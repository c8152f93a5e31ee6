"""Launchers of the kernels that mix the streams themselves."""

from collections.abc import Sequence

from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.mhc.cuda.launchers.common import require_streams
from cann_ops_tilelang.runtime import Call

_MULTILAYER, _STREAMS = "cann_ops_tilelang.mhc.cuda.multilayer", "cann_ops_tilelang.mhc.cuda.streams"

RECOMPUTE_LAYERS = 16
"""In one launch."""


def apply_forward(call: Call, x: Tensor, mix: Tensor, o: Tensor) -> None:
    _kernel("apply_forward", "mhc_pre_apply_mix_forward", x)(x, mix, o)


def apply_backward(call: Call, o_grad: Tensor, x: Tensor, *others: Tensor) -> None:
    _kernel("apply_backward", "mhc_pre_apply_mix_backward", x)(o_grad, x, *others)


def post_forward(call: Call, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, out: Tensor) -> None:
    _kernel("post_forward", "mhc_post_forward", residual)(x, residual, post[..., 0], comb, out)


def post_backward(call: Call, x: Tensor, residual: Tensor, post: Tensor, *others: Tensor) -> None:
    comb, d_o, grad_x, grad_residual, grad_post, grad_comb = others
    kernel = _kernel("post_backward", "mhc_post_backward", residual)
    kernel(x, residual, post[..., 0], comb, d_o, grad_x, grad_residual, grad_post[..., 0], grad_comb.flatten(1))


def recompute(
    call: Call, initial: Tensor, saved: Sequence[list[Tensor]], layer_inputs: list[Tensor], residuals: list[Tensor]
) -> None:
    _, streams, hidden = initial.shape
    require_streams("mhc_multilayer_recompute", streams)
    kernel = cuda.kernel(_MULTILAYER, "recompute", initial.dtype, streams, hidden, RECOMPUTE_LAYERS)
    for first in range(0, len(layer_inputs), RECOMPUTE_LAYERS):
        given = [tensors[first : first + RECOMPUTE_LAYERS] for tensors in (*saved, layer_inputs, residuals)]
        # A copy made here may be freed once the launch is queued, since its memory is reused in the stream's order.
        lists = [[cuda.aligned(tensor) for tensor in tensors] for tensors in given]
        addresses = (each for tensors in lists for each in _addresses(tensors))
        start = residuals[first - 1].view(initial.shape) if first else initial
        kernel(start, *map(len, lists[-2:]), *addresses, indirect=[tensor for tensors in lists for tensor in tensors])
        for result, written in zip(given[-2] + given[-1], lists[-2] + lists[-1], strict=True):
            cuda.copy_back(result, written)


def _kernel(function: str, operator: str, residual: Tensor) -> cuda.Kernel:
    _, streams, hidden = residual.shape
    return cuda.kernel(_STREAMS, function, residual.dtype, require_streams(operator, streams), hidden)


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors] + [0] * (RECOMPUTE_LAYERS - len(tensors))
