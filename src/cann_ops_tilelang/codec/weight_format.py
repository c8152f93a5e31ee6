"""How the weight of a product is stored: as in a checkpoint, with no packing or padding of its scales."""

from typing import NamedTuple

import torch

WHOLE = 1 << 40
"""The extent of a block that spans its axis."""


class WeightFormat(NamedTuple):
    """All that a kernel must know of a weight when it is built."""

    codes: torch.dtype
    """float8_e4m3fn; uint8 for two e2m1 codes; or the dtype of a plain weight."""
    scales: torch.dtype | None = None
    """float32, float8_e4m3fn, or uint8 for E8M0."""
    block_rows: int = WHOLE
    block_columns: int = WHOLE

    @property
    def is_plain(self) -> bool:
        return self.scales is None

    @property
    def is_e2m1(self) -> bool:
        return self.codes == torch.uint8

    @property
    def is_e4m3(self) -> bool:
        return self.codes == torch.float8_e4m3fn

    @property
    def bits(self) -> int:
        """Those of one code or value."""
        return 4 if self.is_e2m1 else 8 * self.codes.itemsize

    @property
    def item(self) -> torch.dtype:
        """As what an accelerator takes the codes or values."""
        return self.codes if self.is_plain else torch.uint8

    @property
    def scale_storage(self) -> str:
        return "uint8" if self.scales in (torch.uint8, torch.float8_e4m3fn) else "float32"
