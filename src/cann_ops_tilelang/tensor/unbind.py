"""Rows of a tensor, each as a tensor of its own."""

import torch
from torch import Tensor

from cann_ops_tilelang.runtime import Call, Launchers, gradient_of, operator
from cann_ops_tilelang.tensor.ascend import unbind as ascend
from cann_ops_tilelang.tensor.cpu import unbind as cpu
from cann_ops_tilelang.tensor.cuda import unbind as cuda

_launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)


def unbind(from_: Tensor) -> list[Tensor]:
    """Return each `from_[i]` as a contiguous copy with its own storage, where `torch.unbind` gives views.

    Args:
        from_: `(rows, ...)` with at least one row, of any dtype.
    """
    return _unbind(from_)


@operator()
def _unbind(call: Call, from_: Tensor) -> list[Tensor]:
    if from_.ndim == 0 or from_.shape[0] == 0:
        raise ValueError(f"from_ must have shape (rows, ...) with at least one row, got {tuple(from_.shape)}")
    rows = [call.empty(from_.shape[1:], from_.dtype) for _ in range(from_.shape[0])]
    if from_.numel():
        _launch(call, from_=from_, rows=rows)
    return rows


@gradient_of(_unbind)
def _gradient(*grads: Tensor) -> Tensor:
    return torch.stack(grads)
