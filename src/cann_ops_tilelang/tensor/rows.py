"""Tensors as the bytes that an accelerator's kernels copy."""

import torch
from torch import Tensor


def as_bytes(tensor: Tensor, width: int) -> Tensor:
    """Return a tensor as rows of `width` bytes: a view if it is contiguous, else a copy."""
    # The stride of a single element may be anything, which `view` would refuse.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).view(-1, width)
