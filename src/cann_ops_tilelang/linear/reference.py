"""The products in plain PyTorch. They build the decoded weight, which the operators never do."""

import torch
from torch import Tensor

from cann_ops_tilelang.runtime.experts import spans

_E2M1_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


def decoded_weight(
    codes: Tensor,
    scales: Tensor | None,
    block: tuple[int, int] | None,
    tensor_scale: Tensor | None = None,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """Return `code * scale * tensor_scale` for a weight or a stack of them. A plain weight has no scales."""
    if scales is None or block is None:
        return codes.to(precision)
    if codes.dtype == torch.float8_e4m3fn:
        values = codes.to(precision)
    else:
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=precision, device=codes.device)
        nibbles = torch.stack([codes & 15, codes >> 4 & 15], dim=-1).flatten(-2)
        values = torch.cat([magnitudes, -magnitudes])[nibbles.int()]
    *stack, height, width = values.shape
    rows, columns = torch.arange(height, device=codes.device), torch.arange(width, device=codes.device)
    factors = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).to(precision)
    values = values * factors[..., rows // block[0], :][..., columns // block[1]]
    if tensor_scale is None:
        return values
    parts = tensor_scale.to(precision).reshape(*stack, -1, 1)
    return values * parts[..., rows // (height // parts.shape[-2]), :]


def quantized_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    block: tuple[int, int],
    tensor_scale: Tensor | None = None,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.quantized_linear`."""
    y = x.to(precision) @ decoded_weight(codes, scales, block, tensor_scale, precision).T
    return (y if bias is None else y + bias.to(precision)).to(x.dtype)


def quantized_linear_backward(
    grad_y: Tensor,
    codes: Tensor,
    scales: Tensor,
    *,
    block: tuple[int, int],
    tensor_scale: Tensor | None = None,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.quantized_linear_backward`."""
    return (grad_y.to(precision) @ decoded_weight(codes, scales, block, tensor_scale, precision)).to(grad_y.dtype)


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
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.grouped_linear`."""
    values = decoded_weight(weight, scales, block, tensor_scale, precision)
    y = x.new_zeros(len(x), values.shape[1], dtype=precision)
    for expert, rows in enumerate(_rows(psum_num_tokens_per_expert, alignment)):
        y[rows] = x[rows].to(precision) @ values[expert].T + (0 if bias is None else bias[expert].to(precision))
    return y.to(x.dtype)


def grouped_linear_backward(
    grad_y: Tensor,
    weight: Tensor,
    psum_num_tokens_per_expert: Tensor,
    scales: Tensor | None = None,
    *,
    block: tuple[int, int] | None = None,
    tensor_scale: Tensor | None = None,
    alignment: int = 1,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.grouped_linear_backward`."""
    transposed = decoded_weight(weight, scales, block, tensor_scale, precision).mT
    return grouped_linear(grad_y, transposed, psum_num_tokens_per_expert, alignment=alignment, precision=precision)


def grouped_linear_weight_backward(
    grad_y: Tensor,
    x: Tensor,
    psum_num_tokens_per_expert: Tensor,
    *,
    out_dtype: torch.dtype = torch.float32,
    alignment: int = 1,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.grouped_linear_weight_backward`."""
    every = _rows(psum_num_tokens_per_expert, alignment)
    return torch.stack([grad_y[rows].to(precision).T @ x[rows].to(precision) for rows in every]).to(out_dtype)


def _rows(ends: Tensor, alignment: int) -> list[slice]:
    return [slice(span.start, span.stop) for span in spans(ends, alignment)]
