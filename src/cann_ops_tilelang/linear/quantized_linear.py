"""The product with one quantized weight, and the gradient of its input."""

from torch import Tensor

from cann_ops_tilelang.linear import arguments
from cann_ops_tilelang.linear.ascend import quantized_linear as ascend
from cann_ops_tilelang.linear.cpu import quantized_linear as cpu
from cann_ops_tilelang.linear.cuda import quantized_linear as cuda
from cann_ops_tilelang.runtime import Call, Launchers, check, gradient_of, operator

_launch_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)
_launch_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)


def quantized_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    block: tuple[int, int],
    tensor_scale: Tensor | None = None,
) -> Tensor:
    """Return `y[t, n] = Σ_k x[t, k] * w[n, k] + bias[n]`, where `w = code * scale * tensor_scale` is never built.

    Sums are in fp32, and are rounded once. A weight may first be rounded to the dtype of `x`. On the CPU, with e2m1
    codes and few rows, each 16 elements of `x` are rounded to 16-bit integers under one exponent. A NaN or an infinity
    in a row of `x` makes that row of `y` non-finite, and no other. A row's result does not depend on the count of
    threads or cores, but may differ in its last bits between few rows and many. Gradients go to `x` and `bias`.

    Args:
        x: `(..., K)`, bf16, fp16 or fp32. The result is `(..., N)`, in the same dtype.
        codes: `(N, K)` float8_e4m3fn, or `(N, K / 2)` uint8 or int8 with two e2m1 codes in a byte, low nibble first.
        scales: One for each block, `(⌈N / block[0]⌉, ⌈K / block[1]⌉)`. They are fp32, float8_e4m3fn, or E8M0 as uint8
            or float8_e8m0fnu.
        bias: `(N,)`, bf16, fp16 or fp32.
        block: The rows and columns of the weight that share a scale; edge blocks may be partial. e4m3 codes take any.
            e2m1 codes take `(1, 32)` with E8M0 scales (MXFP4), or `(1, 16)` with e4m3 scales (NVFP4).
        tensor_scale: A further fp32 factor, `()`. Where P weights of one size are joined along N, it may be `(P,)`.
    """
    return _quantized_linear(x, codes, scales, bias, tensor_scale, block)


def quantized_linear_backward(
    grad_y: Tensor, codes: Tensor, scales: Tensor, *, block: tuple[int, int], tensor_scale: Tensor | None = None
) -> Tensor:
    """Return `grad_x[t, k] = Σ_n grad_y[t, n] * w[n, k]`, in the dtype of `grad_y`, which is `(..., N)`.

    The other arguments are those of `quantized_linear`.
    """
    return _quantized_linear_backward(grad_y, codes, scales, tensor_scale, block)


@operator()
def _quantized_linear(
    call: Call,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    tensor_scale: Tensor | None,
    block: tuple[int, int],
) -> Tensor:
    weight = arguments.quantized_weight("codes", codes, scales, tensor_scale, block)
    check.not_empty("codes", codes.shape)
    arguments.last_axis("x", x, weight.width, "columns")
    if bias is not None:
        check.tensor("bias", bias, arguments.FLOATS, (weight.height,))
    y = call.empty((*x.shape[:-1], weight.height), x.dtype)
    _launch_forward(call, x=x, weight=weight, bias=bias, y=y)
    return y


@operator()
def _quantized_linear_backward(
    call: Call, grad_y: Tensor, codes: Tensor, scales: Tensor, tensor_scale: Tensor | None, block: tuple[int, int]
) -> Tensor:
    weight = arguments.quantized_weight("codes", codes, scales, tensor_scale, block)
    check.not_empty("codes", codes.shape)
    arguments.last_axis("grad_y", grad_y, weight.height, "rows")
    grad_x = call.empty((*grad_y.shape[:-1], weight.width), grad_y.dtype)
    _launch_backward(call, grad_y=grad_y, weight=weight, grad_x=grad_x)
    return grad_x


@gradient_of(_quantized_linear)
def _gradient(
    grad_y: Tensor,
    *,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    tensor_scale: Tensor | None,
    block: tuple[int, int],
) -> tuple[Tensor | None, ...]:
    grad_x = _quantized_linear_backward(grad_y, codes, scales, tensor_scale, block)
    return grad_x, None, None, arguments.bias_gradient(grad_y, bias), None
