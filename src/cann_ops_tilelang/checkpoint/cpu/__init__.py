"""The converter's own kernel, which measures what a cast lost."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu


def squares(x: Tensor, y: Tensor) -> tuple[float, float]:
    """Return `Σ(x - y)²` and `Σx²` of two matrices of one dtype. The first is not finite if an element is not."""
    sums = torch.empty(len(x), 2, dtype=torch.float32, device="cpu")
    cpu.kernel(f"{__name__}.sums", "squares", x.dtype)(len(x), 2 * x.nbytes, x, y, sums)
    error, energy = sums.sum(0, dtype=torch.float64).tolist()
    return error, energy
