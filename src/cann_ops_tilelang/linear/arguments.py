"""The checks that the products share."""

import torch
from torch import Tensor

from cann_ops_tilelang.linear.weight import Weight
from cann_ops_tilelang.runtime import check

FLOATS = torch.bfloat16, torch.float16, torch.float32

_E2M1 = torch.uint8, torch.int8
_E8M0 = torch.uint8, torch.float8_e8m0fnu
_E2M1_SCALES = {32: _E8M0, 16: (torch.float8_e4m3fn,)}


def quantized_weight(
    name: str, codes: Tensor, scales: Tensor, tensor_scale: Tensor | None, block: tuple[int, int], *stack_axis: str
) -> Weight:
    """Check a quantized weight, or with a `stack_axis` a stack of them."""
    *stack, height, width = check.axes(name, codes, (torch.float8_e4m3fn, *_E2M1), *stack_axis, "N", "K")
    if len(block) != 2 or min(block) < 1:
        raise ValueError(f"block must be two positive sizes, got {tuple(block)}")
    rows, columns = map(int, block)
    scale_dtypes: tuple[torch.dtype, ...] = (torch.float32, *_E8M0, torch.float8_e4m3fn)
    if codes.dtype in _E2M1:
        check.one_of("block of e2m1 codes", (rows, columns), [(1, each) for each in _E2M1_SCALES])
        width, scale_dtypes = 2 * width, _E2M1_SCALES[columns]
    check.tensor("scales", scales, scale_dtypes, (*stack, -(-height // rows), -(-width // columns)))
    if tensor_scale is not None:
        check.dtype("tensor_scale", tensor_scale, check.FP32)
        shape, parts = tensor_scale.shape[: len(stack)], tensor_scale.shape[len(stack) :]
        if list(shape) != stack or len(parts) > 1 or (parts and (parts[0] == 0 or height % parts[0])):
            raise ValueError(
                f"tensor_scale must have shape {tuple(stack)}, or a further axis whose size divides the {height} rows "
                f"of the weight, got {tuple(tensor_scale.shape)}"
            )
    return Weight(codes, scales, tensor_scale, (rows, columns), height, width)


def last_axis(name: str, value: Tensor, size: int, meaning: str) -> None:
    """Require floats whose last axis has `size`, the weight's count of `meaning`."""
    check.dtype(name, value, FLOATS)
    if value.ndim == 0 or value.shape[-1] != size:
        raise ValueError(f"{name} must have shape (..., {size}) for the weight's {meaning}, got {tuple(value.shape)}")


def bias_gradient(grad_y: Tensor, bias: Tensor | None) -> Tensor | None:
    """Return the gradient of one weight's bias, if it wants one."""
    if bias is None or not bias.requires_grad:
        return None
    return grad_y.reshape(-1, len(bias)).sum(0, dtype=torch.float32).to(bias.dtype)
