"""Tensors in dirty memory between guard bytes, which shows what a kernel left unwritten or wrote out of bounds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.evaluation.case import Layout
from cann_ops_tilelang.evaluation.compare import bits

_GUARD = 512  # it keeps the alignment of an allocation
# No common result: not zero, and in a wide float about 1e33 rather than a number small enough to pass for zero.
_DIRT = 0x76


class Fences:
    """An allocator that remembers what it handed out."""

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return a dirty contiguous tensor."""
        size = torch.Size(shape).numel() * dtype.itemsize
        block = torch.full((size + 2 * _GUARD,), _DIRT, dtype=torch.uint8, device=device)
        self._blocks.append(block)
        return block[_GUARD : _GUARD + size].view(dtype).view(tuple(shape)).detach()

    def place(self, tensor: Tensor, device: torch.device, layout: Layout = "dense") -> Tensor:
        """Return a copy of `tensor` that lies in memory as `layout` says. A dense copy keeps the order of the axes."""
        shape = tensor.shape
        if layout == "spaced":
            placed = self.empty((*shape[:-1], shape[-1] + 3), tensor.dtype, device)[..., 1:-2]
        elif layout == "transposed" or not tensor.is_contiguous():
            placed = self.empty(shape[::-1], tensor.dtype, device).permute(*reversed(range(tensor.ndim)))
        else:
            placed = self.empty(shape, tensor.dtype, device)
        bits(placed).copy_(bits(tensor))
        return placed

    def are_intact(self) -> bool:
        """Tell whether every guard byte is as it was."""
        return all(bool((torch.cat([block[:_GUARD], block[-_GUARD:]]) == _DIRT).all()) for block in self._blocks)
