"""The parameters that choose a quantization kernel. All else, sizes and strides included, is passed at launch."""

from typing import NamedTuple

import torch

from cann_ops_tilelang.codec.formats import E4M3_SCALINGS, Format, Rounding, Scaling
from cann_ops_tilelang.codec.quantized import Writes

WHOLE_ROW = 0
"""The width of a block that spans its row, however long that is."""

TILE_BLOCKS = 256
"""The most blocks in a tile, unless they are one column wide. Their slots take 16 KiB of the L1 cache."""

TILE_ELEMENTS = 1 << 16
"""The most in a tile, unless its blocks are larger. Two tiles should fit the L2 cache with room to spare."""

TILE_COLUMNS = 2048
"""The most columns in a tile of blocks that are one column wide."""

REORDERED_ROWS = 32
"""The rows of scales in a task that changes their order."""


class Encoding(NamedTuple):
    """How a quantized matrix is stored."""

    format: Format
    width: int
    """The columns of a block, or `WHOLE_ROW`."""
    scale_dtype: torch.dtype
    mx: bool = False
    has_tensor_scale: bool = False

    @property
    def has_e4m3_scales(self) -> bool:
        return self.scale_dtype == torch.float8_e4m3fn

    @property
    def packing(self) -> int:
        """How many scales share an element of the scale tensor."""
        return 1 if self.scale_dtype == torch.float32 else self.scale_dtype.itemsize


class Cast(NamedTuple):
    """What is fixed in a kernel that casts, besides its producer."""

    target: Encoding
    scaling: Scaling
    rounding: Rounding
    writes: Writes

    @property
    def has_given_scales(self) -> bool:
        return self.scaling in ("given", "given_exponent")

    def may_stay_narrow(self, dtype: torch.dtype) -> bool:
        """Tell whether codes can come straight from the bits of such values, in tiles whose scales are moderate."""
        is_bfloat = dtype == torch.bfloat16 and self.writes == "codes"
        return is_bfloat and self.scaling not in ("exact", *E4M3_SCALINGS) and self.rounding in ("rint", "round")

    def may_round_narrow(self, dtype: torch.dtype) -> bool:
        """Tell whether such values can be rounded without being scaled, in those tiles."""
        return dtype == torch.bfloat16 and self.writes == "values" and self.scaling == "ceil"
