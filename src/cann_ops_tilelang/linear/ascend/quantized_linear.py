"""The launchers of the product with one weight, which is a stack of one."""

from torch import Tensor

from cann_ops_tilelang.linear.ascend import grouped_linear
from cann_ops_tilelang.linear.weight import Weight
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, x: Tensor, weight: Weight, bias: Tensor | None, y: Tensor) -> None:
    grouped_linear.forward(call, x=x, weight=weight, bias=bias, experts=None, y=y)


def backward(call: Call, *, grad_y: Tensor, weight: Weight, grad_x: Tensor) -> None:
    grouped_linear.backward(call, grad_y=grad_y, weight=weight, experts=None, grad_x=grad_x)
