"""What the rotary embedding's launchers are given."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

WIDEST_HEAD = 4096

Pairs = Sequence[tuple[Tensor, Tensor]]
"""Inputs with their buffers, each `(batch, tokens, heads, head size)` with a last stride of 1. They may be one."""


class Rotation(NamedTuple):
    """Where each token's angles are, and how they apply."""

    cos_sin_cache: Tensor
    positions: Tensor | None
    """`(tokens,)` or `(batch, tokens)`. Without it, a token's position is its index."""
    offset: int
    is_neox: bool
    conjugate: bool

    @property
    def index_dtype(self) -> torch.dtype | None:
        return None if self.positions is None else self.positions.dtype

    @property
    def batched_positions(self) -> Tensor | None:
        return self.positions if self.positions is None or self.positions.ndim == 2 else self.positions[None]

    @property
    def sign(self) -> float:
        """The factor of the sines."""
        return -1.0 if self.conjugate else 1.0

    def columns(self, x: Tensor, out: Tensor) -> int:
        """Return how many columns of a head move. In place, those that keep their bits need not."""
        return self.cos_sin_cache.shape[1] if x is out else x.shape[3]
