"""The gradients of RMSNorm."""

from torch import Tensor

from cann_ops_tilelang.normalization.ascend import norm_backward as ascend
from cann_ops_tilelang.normalization.cpu import norm_backward as cpu
from cann_ops_tilelang.normalization.cuda import norm_backward as cuda
from cann_ops_tilelang.normalization.operands import HIDDEN, weight_dtypes
from cann_ops_tilelang.runtime import Call, Launchers, check, operator

_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)


def norm_backward(
    out_grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    residual_out_grad: Tensor | None = None,
    out_scale: float = 1.0,
    weight_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return `(x_grad, weight_grad)` of `norm_forward`. `x_grad` is also the gradient of its residual.

    With `n = x * rstd` and `g = out_grad * out_scale`, in fp32 and each rounded once:

        x_grad[t, d]   = (g * weight - n * Σ_d (n * g * weight) / hidden) * rstd[t] + residual_out_grad[t, d]
        weight_grad[d] = Σ_t n * g

    Args:
        out_grad: Like `x`, as is `residual_out_grad`. Their rows may be spaced apart.
        x: `(tokens, hidden)`, bf16 or fp32: the forward's `norm_input`.
        weight: `(hidden,)` as in the forward. A new `weight_grad` is like it. With `None` there is none.
        rstd: `(tokens,)` fp32, from the forward.
        weight_grad: A `(hidden,)` bf16 or fp32 buffer to **add to** and return.
    """
    if weight_grad is not None:
        return _norm_backward_into(out_grad, x, weight, rstd, residual_out_grad, out_scale, weight_grad), weight_grad
    x_grad, weight_grad = _norm_backward(out_grad, x, weight, rstd, residual_out_grad, out_scale)
    return x_grad, None if weight is None else weight_grad


def gradients(
    out_grad: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor, sum_grad: Tensor | None, out_scale: float
) -> tuple[Tensor, Tensor | None]:
    """Do the same for a forward's derivative, whose tensors may have batches."""
    rows = out_grad.flatten(0, -2), x.flatten(0, -2), weight, rstd.flatten()
    x_grad, weight_grad = _norm_backward(*rows, None if sum_grad is None else sum_grad.flatten(0, -2), out_scale)
    return x_grad if x.ndim == 2 else x_grad.view(x.shape), None if weight is None else weight_grad


@operator()
def _norm_backward(
    call: Call,
    out_grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    residual_out_grad: Tensor | None,
    out_scale: float,
) -> tuple[Tensor, Tensor]:
    return _run(call, out_grad, x, weight, rstd, residual_out_grad, out_scale, None)


@operator("weight_grad")
def _norm_backward_into(
    call: Call,
    out_grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    residual_out_grad: Tensor | None,
    out_scale: float,
    weight_grad: Tensor,
) -> Tensor:
    if weight is None:
        raise ValueError("weight_grad needs a weight")
    return _run(call, out_grad, x, weight, rstd, residual_out_grad, out_scale, weight_grad)[0]


def _run(
    call: Call,
    out_grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    residual_out_grad: Tensor | None,
    out_scale: float,
    buffer: Tensor | None,
) -> tuple[Tensor, Tensor]:
    tokens, hidden = shape = check.axes("x", x, check.ACTIVATIONS, "tokens", "hidden")
    check.not_empty("x", shape, 1)
    check.tensor("out_grad", out_grad, (x.dtype,), shape)
    check.tensor("rstd", rstd, check.FP32, (tokens,))
    if residual_out_grad is not None:
        check.tensor("residual_out_grad", residual_out_grad, (x.dtype,), shape)
    if weight is not None:
        check.tensor("weight", weight, weight_dtypes(x), (hidden,))
    if buffer is not None:
        check.output("weight_grad", buffer, check.ACTIVATIONS, (hidden,))
    check.finite("out_scale", out_scale)
    HIDDEN.require(call, hidden)
    x_grad, allocate = call.empty(shape, x.dtype), call.empty if tokens else call.zeros
    weight_grad = buffer
    if weight_grad is None:
        weight_grad = allocate((0,), x.dtype) if weight is None else allocate((hidden,), weight.dtype)
    if tokens:
        _backward(
            call,
            out_grad=out_grad,
            x=x,
            weight=weight,
            rstd=rstd,
            residual_out_grad=residual_out_grad,
            out_scale=out_scale,
            x_grad=x_grad,
            weight_grad=weight_grad,
            accumulates=buffer is not None,
        )
    return x_grad, weight_grad
