"""The mHC operators in plain PyTorch. They compute in `precision`, and round where the contracts do."""

import torch
from torch import Tensor


def expand_to_mhc_forward(x: Tensor, output: Tensor) -> None:
    """See `cann_ops_tilelang.expand_to_mhc_forward`."""
    output.copy_(x[:, None])


def expand_to_mhc_backward(output_grad: Tensor, x_grad: Tensor) -> None:
    """See `cann_ops_tilelang.expand_to_mhc_backward`, which fixes the precision and the order of the sum."""
    first, *others = output_grad.float().unbind(1)
    x_grad.copy_(sum(others, first))


def mhc_head_compute_mix_forward(
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    output_mix: Tensor,
    mhc_pre_eps: float,
    token_block_size: int = 0,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_head_compute_mix_forward`."""
    output_mix.copy_(torch.sigmoid(input_mix.to(precision) * mhc_scale + mhc_base) + mhc_pre_eps)


def mhc_head_compute_mix_backward(
    output_mix_grad: Tensor,
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    input_mix_grad: Tensor,
    mhc_scale_grad_partial: Tensor,
    mhc_base_grad_partial: Tensor,
    num_vec_cores: int,
    token_block_size: int = 0,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_head_compute_mix_backward`. The first partial takes the whole sum."""
    x = input_mix.to(precision)
    sigmoid = torch.sigmoid(x * mhc_scale + mhc_base)
    grad_logit = sigmoid * (1 - sigmoid) * output_mix_grad
    input_mix_grad.copy_(grad_logit * mhc_scale)
    mhc_scale_grad_partial.zero_()[0] = (grad_logit * x).sum()
    mhc_base_grad_partial.zero_()[0] = grad_logit.sum(0)
