"""The rotary position embedding as a layer."""

import torch
from torch import Tensor

from cann_ops_tilelang.nn import functional
from cann_ops_tilelang.runtime import check


class RotaryEmbedding(torch.nn.Module):
    """Rotates pair i of each head by the angle `position * base ** (-2 * i / rotary_dim)`.

    Its table is not in the state dict, and stays in fp32 when the module's dtype changes. For scaled frequencies, write
    into `cos_sin_cache`, or call `functional.rope` with a table of your own.

    Args:
        rotary_dim: The columns at the start of each head that are rotated, an even number.
        max_positions: The rows of the table.
        interleaved: Pair neighbouring columns, rather than the two halves.
    """

    table_bits: Tensor

    def __init__(
        self,
        rotary_dim: int,
        max_positions: int,
        *,
        base: float = 10000.0,
        interleaved: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        check.count("rotary_dim", rotary_dim)
        check.count("max_positions", max_positions)
        check.positive("base", base)
        if rotary_dim % 2:
            raise ValueError(f"rotary_dim must be even, got {rotary_dim}")
        self.base, self.interleaved = base, interleaved
        # `Module.to` converts only floats, and a table in bf16 would move each angle by up to 2^-9.
        bits = torch.empty(max_positions, rotary_dim, dtype=torch.int32, device=device)
        self.register_buffer("table_bits", bits, persistent=False)
        self.reset_parameters()

    @property
    def cos_sin_cache(self) -> Tensor:
        """A view of the table, `(max_positions, rotary_dim)` in fp32."""
        return self.table_bits.view(torch.float32)

    def reset_parameters(self) -> None:
        """Fill the table, as is needed after `to_empty`. Late positions need float64, which only the CPU surely has."""
        rows, width = self.table_bits.shape
        if not self.table_bits.is_meta:
            positions, pairs = (torch.arange(size, dtype=torch.float64, device="cpu") for size in (rows, width // 2))
            angles = torch.outer(positions, self.base ** (-2 * pairs / width))
            self.cos_sin_cache.copy_(torch.cat([angles.cos().float(), angles.sin().float()], 1))

    def forward(self, x: Tensor, positions: Tensor | None = None, *, offset: int = 0) -> Tensor:
        """Rotate `(..., length, heads, head_size)`, as `functional.rope` does."""
        return functional.rope(x, self.cos_sin_cache, positions, interleaved=self.interleaved, offset=offset)

    def extra_repr(self) -> str:
        rows, width = self.table_bits.shape
        return f"{width}, {rows}, base={self.base}, interleaved={self.interleaved}"
