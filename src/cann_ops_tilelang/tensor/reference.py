"""`gather` and `unbind` in plain PyTorch."""

import torch
from torch import Tensor


def gather(x: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """See `cann_ops_tilelang.gather`."""
    padded = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
    result = padded[torch.where((index >= 0) & (index < len(x)), index, len(x))]
    return result if out is None else out.copy_(result)


def unbind(from_: Tensor) -> list[Tensor]:
    """See `cann_ops_tilelang.unbind`."""
    return [row.clone(memory_format=torch.contiguous_format) for row in from_.unbind()]
