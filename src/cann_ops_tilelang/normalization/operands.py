"""What the contracts hand to the launchers."""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.runtime import Limit

HIDDEN = Limit("hidden size", cpu=2**17, ascend=2**14, cuda=2**15)
"""A row stays on the chip between its passes."""


class Inputs(NamedTuple):
    """The forward's tensors. A launcher gets the first three as matrices, whose rows may be spaced apart."""

    x: Tensor
    x2: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Formula(NamedTuple):
    """The forward's numbers and choices, as `norm_fn` describes them."""

    eps: float
    out_scale: float
    x_scale: float | None
    is_rms_norm: bool
    down_cast_before_norm: bool


def weight_dtypes(x: Tensor) -> tuple[torch.dtype, ...]:
    """Return those that a weight may have. Training in mixed precision keeps it in fp32."""
    return (x.dtype,) if x.dtype == torch.float32 else (x.dtype, torch.float32)


def add_partials(partials: Tensor, weight_grad: Tensor, accumulates: bool) -> None:
    """Complete the weight's gradient from an accelerator's fp32 partial sums, with one rounding."""
    total = partials.sum(0)
    weight_grad.copy_(total.add_(weight_grad) if accumulates else total)
