"""The launchers of the projection onto the logits."""

import torch
from torch import Tensor

from cann_ops_tilelang.mhc import matmuls
from cann_ops_tilelang.mhc.cuda import logit_gradients, logits, merge, projection, rmsnorm
from cann_ops_tilelang.runtime import Call


def merge_forward(call: Call, *, fn: Tensor, normw: Tensor, out_fn: Tensor) -> None:
    merge.merge_forward(fn.shape[1])(fn, normw, out_fn)


def merge_backward(
    call: Call, *, fn: Tensor, normw: Tensor, out_fn_grad: Tensor, fn_grad: Tensor, normw_grad: Tensor
) -> None:
    merge.merge_backward(fn.shape[1])(fn, normw, out_fn_grad, fn_grad, normw_grad)


def _takes_one_pass(x: Tensor, fn: Tensor) -> bool:
    """Otherwise the products are PyTorch's, on a copy of the residual in fp32."""
    return x.dtype == torch.bfloat16 and len(fn) <= logit_gradients.MOST_LOGITS and x.shape[1] % logits.PACK == 0


def project_forward(call: Call, *, x: Tensor, fn: Tensor, out_mul: Tensor, sqrsum: Tensor) -> None:
    if _takes_one_pass(x, fn):
        logits.forward(call, x=x, fn=fn, out_mul=out_mul, sqrsum=sqrsum)
        return
    kernel = projection.project_forward(x.dtype, x.shape[1])

    def widen(part: Tensor, wide: Tensor | None, squares: Tensor) -> None:
        kernel(part, part if wide is None else wide, squares)

    matmuls.project_forward(widen, x, fn, out_mul, sqrsum)


def project_backward(
    call: Call, *, out_mul_grad: Tensor, sqrsum_grad: Tensor, x: Tensor, fn: Tensor, x_grad: Tensor, fn_grad: Tensor
) -> None:
    if _takes_one_pass(x, fn):
        logit_gradients.backward(
            call, out_mul_grad=out_mul_grad, sqrsum_grad=sqrsum_grad, x=x, fn=fn, x_grad=x_grad, fn_grad=fn_grad
        )
        return
    accumulate = projection.project_backward(x.dtype, x.shape[1])
    matmuls.project_backward(accumulate, out_mul_grad, sqrsum_grad, x, fn, x_grad, fn_grad)


def rmsnorm_forward(
    call: Call,
    *,
    out_mul_splitted: Tensor,
    sqrsum_splitted: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out: Tensor,
    rms_group_size: int,
    rms_eps: float,
) -> None:
    tensors = out_mul_splitted, sqrsum_splitted, out_mul, sqrsum, out
    rmsnorm.rmsnorm_forward(out.shape[1])(*tensors, float(rms_group_size), rms_eps)


def rmsnorm_backward(
    call: Call,
    *,
    out_grad: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out_mul_grad: Tensor,
    sqrsum_grad: Tensor,
    rms_group_size: int,
    rms_eps: float,
) -> None:
    tensors = out_grad, out_mul, sqrsum, out_mul_grad, sqrsum_grad
    rmsnorm.rmsnorm_backward(out_grad.shape[1])(*tensors, float(rms_group_size), rms_eps)
