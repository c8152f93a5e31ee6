"""Operands in whole tiles, so that no kernel has an edge. Those of real models have that shape, and are not copied."""

import torch
from torch import Tensor

COLUMNS = 128
"""A head is padded to a multiple of this, its *width*."""


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def width_of(x: Tensor) -> int:
    return round_up(x.shape[-1], COLUMNS)


def padded(x: Tensor, *sizes: int, value: float = 0) -> Tensor:
    """Return a contiguous tensor whose last axes have grown to these sizes."""
    added = [count for size, own in zip(sizes[::-1], x.shape[::-1], strict=False) for count in (0, size - own)]
    return (torch.nn.functional.pad(x, added, value=value) if any(added) else x).contiguous()
