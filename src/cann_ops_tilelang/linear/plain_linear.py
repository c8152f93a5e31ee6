"""The product with one weight that is not quantized, for patched models. These operators are not exported."""

import torch
from torch import Tensor

from cann_ops_tilelang.linear import arguments
from cann_ops_tilelang.linear.cpu import grouped_linear as cpu_grouped
from cann_ops_tilelang.linear.cpu import quantized_linear as cpu
from cann_ops_tilelang.linear.weight import Weight
from cann_ops_tilelang.runtime import Call, Launchers, check, gradient_of, operator

_launch_forward = Launchers(cpu=cpu.forward)
_launch_backward = Launchers(cpu=cpu.backward)
_launch_weight_backward = Launchers(cpu=cpu_grouped.one_weight_backward)


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` in the dtype of `x`, summed in fp32. Each may be bf16, fp16 or fp32."""
    return _plain_linear(x, weight, bias, x if weight.requires_grad and torch.is_grad_enabled() else None)


@operator()
def _plain_linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, kept: Tensor | None) -> Tensor:
    """`kept` is `x` again, if the weight's gradient will need it. A frozen layer saves no activation."""
    checked = _weight(weight)
    arguments.last_axis("x", x, checked.width, "columns")
    if bias is not None:
        check.tensor("bias", bias, arguments.FLOATS, (checked.height,))
    y = call.empty((*x.shape[:-1], checked.height), x.dtype)
    _launch_forward(call, x=x, weight=checked, bias=bias, y=y)
    return y


@operator()
def _plain_linear_backward(call: Call, grad_y: Tensor, weight: Tensor) -> Tensor:
    checked = _weight(weight)
    arguments.last_axis("grad_y", grad_y, checked.height, "rows")
    grad_x = call.empty((*grad_y.shape[:-1], checked.width), grad_y.dtype)
    _launch_backward(call, grad_y=grad_y, weight=checked, grad_x=grad_x)
    return grad_x


@operator()
def _plain_linear_weight_backward(call: Call, grad_y: Tensor, x: Tensor, out_dtype: torch.dtype) -> Tensor:
    check.tensor("grad_y", grad_y, (x.dtype,), (*x.shape[:-1], grad_y.shape[-1]))
    grad_weight = call.empty((grad_y.shape[-1], x.shape[-1]), out_dtype)
    rows, grads = x.reshape(-1, x.shape[-1]), grad_y.reshape(-1, grad_y.shape[-1])
    _launch_weight_backward(call, grad_y=grads, x=rows, grad_weight=grad_weight)
    return grad_weight


@gradient_of(_plain_linear)
def _gradient(grad_y: Tensor, *, weight: Tensor, bias: Tensor | None, kept: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_y, grad_weight = grad_y.contiguous(), None
    if weight.requires_grad:
        if kept is None:
            raise NotImplementedError("this graph was captured for inference, and has no gradient for its weights")
        grad_weight = _plain_linear_weight_backward(grad_y, kept, weight.dtype)
    return _plain_linear_backward(grad_y, weight), grad_weight, arguments.bias_gradient(grad_y, bias), None


def _weight(weight: Tensor) -> Weight:
    height, width = shape = check.axes("weight", weight, arguments.FLOATS, "N", "K")
    check.not_empty("weight", shape)
    return Weight(weight, None, None, None, height, width)
