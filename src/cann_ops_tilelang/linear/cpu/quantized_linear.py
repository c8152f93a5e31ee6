"""The launchers of the product with one weight."""

from torch import Tensor

from cann_ops_tilelang.linear.cpu import few_rows, many_rows
from cann_ops_tilelang.linear.weight import Weight
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, x: Tensor, weight: Weight, bias: Tensor | None, y: Tensor) -> None:
    rows, most = y.numel() // weight.height, few_rows.most_rows(x, weight)
    if rows > most:
        many_rows.multiply(x, weight, bias, None, 1, y)
    elif rows:
        few_rows.multiply(call, x, weight, bias, None, most, y)


def backward(call: Call, *, grad_y: Tensor, weight: Weight, grad_x: Tensor) -> None:
    if grad_x.numel():
        many_rows.multiply_transposed(grad_y, weight, None, grad_x)
