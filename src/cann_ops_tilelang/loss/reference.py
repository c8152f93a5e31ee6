"""The cross entropy in plain PyTorch."""

import torch
from torch import Tensor


def cross_entropy_forward(
    logits: Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "none",
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.cross_entropy_forward`."""
    wide = logits.to(precision)
    return torch.nn.functional.cross_entropy(wide, targets, ignore_index=ignore_index, reduction=reduction).float()
