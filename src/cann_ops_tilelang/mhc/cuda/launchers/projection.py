"""Launchers of the projection onto the logits."""

from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.mhc import matmuls
from cann_ops_tilelang.runtime import Call

_PROJECTION = "cann_ops_tilelang.mhc.cuda.projection"


def merge_forward(call: Call, fn: Tensor, *others: Tensor) -> None:
    cuda.kernel(_PROJECTION, "merge_forward", fn.shape[1])(fn, *others)


def merge_backward(call: Call, fn: Tensor, *others: Tensor) -> None:
    cuda.kernel(_PROJECTION, "merge_backward", fn.shape[1])(fn, *others)


def project_forward(call: Call, x: Tensor, *others: Tensor) -> None:
    kernel = cuda.kernel(_PROJECTION, "project_forward", x.dtype, x.shape[1])

    def widen(part: Tensor, wide: Tensor | None, sqrsum: Tensor) -> None:
        kernel(part, part if wide is None else wide, sqrsum[:, 0])

    matmuls.project_forward(widen, x, *others)


def project_backward(call: Call, out_mul_grad: Tensor, sqrsum_grad: Tensor, x: Tensor, *others: Tensor) -> None:
    kernel = cuda.kernel(_PROJECTION, "project_backward", x.dtype, x.shape[1])
    matmuls.project_backward(lambda grad, *tensors: kernel(grad[:, 0], *tensors), out_mul_grad, sqrsum_grad, x, *others)
