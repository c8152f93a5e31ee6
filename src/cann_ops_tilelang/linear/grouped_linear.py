"""The products of all experts of a layer in one call, and their gradients."""

import torch
from torch import Tensor

from cann_ops_tilelang.linear import arguments
from cann_ops_tilelang.linear.ascend import grouped_linear as ascend
from cann_ops_tilelang.linear.cpu import grouped_linear as cpu
from cann_ops_tilelang.linear.cuda import grouped_linear as cuda
from cann_ops_tilelang.linear.weight import Experts, Weight
from cann_ops_tilelang.runtime import Call, Launchers, check, gradient_of, operator
from cann_ops_tilelang.runtime.experts import require_layout

_launch_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)
_launch_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)
_launch_weight_backward = Launchers(cpu=cpu.weight_backward, ascend=ascend.weight_backward, cuda=cuda.weight_backward)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    psum_num_tokens_per_expert: Tensor,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    block: tuple[int, int] | None = None,
    tensor_scale: Tensor | None = None,
    alignment: int = 1,
) -> Tensor:
    """Return `y[t, n] = Σ_k x[t, k] * w[e, n, k] + bias[e, n]`, where expert e owns row t.

    The weight of an expert with no rows is not read. A row that no expert owns is not read either, and gives zeros.
    The arithmetic is that of `quantized_linear`. Gradients go to `x`, `bias`, and a weight that is not quantized.

    Args:
        x: `(rows, K)`, bf16, fp16 or fp32, sorted by expert. The result is `(rows, N)`, in the same dtype.
        weight: `(E, N, K)` in one of those dtypes, or a stack of E experts' `codes` as `quantized_linear` takes them.
        psum_num_tokens_per_expert: `(E,)` int32, the row after each expert's last. With an alignment of 1, that is
            the running sum of their counts.
        scales: For codes, the stack of their scales.
        bias: `(E, N)`, bf16, fp16 or fp32.
        block: For codes, as in `quantized_linear`.
        tensor_scale: For codes, a further fp32 factor: `(E,)`, or `(E, P)` for P joined weights such as gate and up.
        alignment: Each expert's first row is the next multiple of this.
    """
    if scales is None and block is None and tensor_scale is None:
        return _grouped_linear(x, weight, psum_num_tokens_per_expert, bias, alignment)
    return _grouped_quantized_linear(
        x, weight, psum_num_tokens_per_expert, scales, bias, tensor_scale, block, alignment
    )


def grouped_linear_backward(
    grad_y: Tensor,
    weight: Tensor,
    psum_num_tokens_per_expert: Tensor,
    scales: Tensor | None = None,
    *,
    block: tuple[int, int] | None = None,
    tensor_scale: Tensor | None = None,
    alignment: int = 1,
) -> Tensor:
    """Return `grad_x[t, k] = Σ_n grad_y[t, n] * w[e, n, k]`, in the dtype of `grad_y`, which is `(rows, N)`.

    The other arguments are those of `grouped_linear`. A row that no expert owns gives zeros.
    """
    return _grouped_linear_backward(grad_y, weight, psum_num_tokens_per_expert, scales, tensor_scale, block, alignment)


def grouped_linear_weight_backward(
    grad_y: Tensor,
    x: Tensor,
    psum_num_tokens_per_expert: Tensor,
    *,
    out_dtype: torch.dtype = torch.float32,
    alignment: int = 1,
) -> Tensor:
    """Return `grad_weight[e, n, k] = Σ_t grad_y[t, n] * x[t, k]` over expert e's rows, which is zero if it has none.

    `grad_y` is `(rows, N)` in the dtype of `x`, and `out_dtype` is bf16, fp16 or fp32. The other arguments are those of
    `grouped_linear`. The sums are in fp32 and in the order of the rows.
    """
    return _grouped_linear_weight_backward(grad_y, x, psum_num_tokens_per_expert, out_dtype, alignment)


# Plain weights have an operator of their own, because only their gradient needs `x` to be kept.
@operator()
def _grouped_linear(
    call: Call, x: Tensor, weight: Tensor, psum_num_tokens_per_expert: Tensor, bias: Tensor | None, alignment: int
) -> Tensor:
    return _forward(call, x, _weight(weight, None, None, None), psum_num_tokens_per_expert, bias, alignment)


@operator()
def _grouped_quantized_linear(
    call: Call,
    x: Tensor,
    weight: Tensor,
    psum_num_tokens_per_expert: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    tensor_scale: Tensor | None,
    block: tuple[int, int] | None,
    alignment: int,
) -> Tensor:
    return _forward(call, x, _weight(weight, scales, tensor_scale, block), psum_num_tokens_per_expert, bias, alignment)


@operator()
def _grouped_linear_backward(
    call: Call,
    grad_y: Tensor,
    weight: Tensor,
    psum_num_tokens_per_expert: Tensor,
    scales: Tensor | None,
    tensor_scale: Tensor | None,
    block: tuple[int, int] | None,
    alignment: int,
) -> Tensor:
    checked = _weight(weight, scales, tensor_scale, block)
    rows, _ = check.axes("grad_y", grad_y, arguments.FLOATS, "rows", "N")
    arguments.last_axis("grad_y", grad_y, checked.height, "rows")
    experts = _experts(call, psum_num_tokens_per_expert, rows, alignment, weight.shape[0])
    grad_x = call.empty((rows, checked.width), grad_y.dtype)
    _launch_backward(call, grad_y=grad_y, weight=checked, experts=experts, grad_x=grad_x)
    return grad_x


@operator()
def _grouped_linear_weight_backward(
    call: Call, grad_y: Tensor, x: Tensor, psum_num_tokens_per_expert: Tensor, out_dtype: torch.dtype, alignment: int
) -> Tensor:
    rows, width = check.axes("x", x, arguments.FLOATS, "rows", "K")
    _, height = check.axes("grad_y", grad_y, (x.dtype,), "rows", "N")
    check.tensor("grad_y", grad_y, (x.dtype,), (rows, height))
    check.one_of("out_dtype", out_dtype, arguments.FLOATS)
    experts = _experts(call, psum_num_tokens_per_expert, rows, alignment)
    shape = experts.ends.shape[0], height, width
    if 0 in (rows, *shape):
        return call.zeros(shape, out_dtype)
    grad_weight = call.empty(shape, out_dtype)
    _launch_weight_backward(call, grad_y=grad_y, x=x, experts=experts, grad_weight=grad_weight)
    return grad_weight


@gradient_of(_grouped_linear)
def _gradient(
    grad_y: Tensor,
    *,
    x: Tensor,
    weight: Tensor,
    psum_num_tokens_per_expert: Tensor,
    bias: Tensor | None,
    alignment: int,
) -> tuple[Tensor | None, ...]:
    ends = psum_num_tokens_per_expert
    grad_x = _grouped_linear_backward(grad_y, weight, ends, None, None, None, alignment) if x.requires_grad else None
    grad_weight = None
    if weight.requires_grad:
        grad_weight = _grouped_linear_weight_backward(grad_y, x, ends, weight.dtype, alignment)
    return grad_x, grad_weight, None, _bias_gradient(grad_y, bias, ends, alignment)


@gradient_of(_grouped_quantized_linear)
def _quantized_gradient(
    grad_y: Tensor,
    *,
    weight: Tensor,
    psum_num_tokens_per_expert: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    tensor_scale: Tensor | None,
    block: tuple[int, int],
    alignment: int,
) -> tuple[Tensor | None, ...]:
    ends = psum_num_tokens_per_expert
    grad_x = _grouped_linear_backward(grad_y, weight, ends, scales, tensor_scale, block, alignment)
    return grad_x, None, None, None, _bias_gradient(grad_y, bias, ends, alignment), None


def _bias_gradient(grad_y: Tensor, bias: Tensor | None, ends: Tensor, alignment: int) -> Tensor | None:
    """A bias is the weight of a column of ones."""
    if bias is None or not bias.requires_grad:
        return None
    ones = grad_y.new_ones(grad_y.shape[0], 1)
    return _grouped_linear_weight_backward(ones, grad_y, ends, bias.dtype, alignment).squeeze(1)


def _forward(call: Call, x: Tensor, weight: Weight, ends: Tensor, bias: Tensor | None, alignment: int) -> Tensor:
    rows, _ = check.axes("x", x, arguments.FLOATS, "rows", "K")
    arguments.last_axis("x", x, weight.width, "columns")
    count = weight.codes.shape[0]
    if bias is not None:
        check.tensor("bias", bias, arguments.FLOATS, (count, weight.height))
    experts = _experts(call, ends, rows, alignment, count)
    y = call.empty((rows, weight.height), x.dtype)
    _launch_forward(call, x=x, weight=weight, bias=bias, experts=experts, y=y)
    return y


def _weight(
    weight: Tensor, scales: Tensor | None, tensor_scale: Tensor | None, block: tuple[int, int] | None
) -> Weight:
    check.not_empty("weight", weight.shape)
    if weight.dtype in arguments.FLOATS:
        if scales is not None or tensor_scale is not None or block is not None:
            raise ValueError(f"a weight of dtype {weight.dtype} takes no scales, block or tensor_scale")
        _, height, width = check.axes("weight", weight, arguments.FLOATS, "experts", "N", "K")
        return Weight(weight, None, None, None, height, width)
    if scales is None or block is None:
        raise TypeError(f"weight must be bf16, fp16 or fp32, or else come with scales and block, got {weight.dtype}")
    return arguments.quantized_weight("weight", weight, scales, tensor_scale, block, "experts")


def _experts(call: Call, ends: Tensor, rows: int, alignment: int, count: int | None = None) -> Experts:
    check.count("alignment", alignment)
    if count is not None:
        check.tensor("psum_num_tokens_per_expert", ends, (torch.int32,), (count,))
    require_layout(call, ends, rows, alignment)
    return Experts(ends, alignment)
