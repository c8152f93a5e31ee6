"""What tells one kernel of a cast from another, and the choice of its tiling."""

import functools
import math
from typing import NamedTuple

from cann_ops_tilelang.codec.formats import Format, Rounding, Scaling
from cann_ops_tilelang.codec.quantized import Writes

_THREADS, _MOST_THREADS, _WARP = 256, 512, 32
_HELD_VALUES, _HELD_PACKS = 64, 8  # for each thread
_TILE_COLUMNS = 256


class Scales(NamedTuple):
    """The storage of a scale tensor."""

    packing: int
    """The bytes in a word, or 1 for fp32 and e4m3."""
    by_column: bool
    """Whether a block is one column wide, so that a word's bytes run down."""
    mx: bool
    is_e4m3: bool = False
    has_tensor_scale: bool = False


class Codes(NamedTuple):
    """A quantized matrix that is read."""

    element: Format
    scales: Scales
    block: tuple[int, int]


class Tiling(NamedTuple):
    """A thread takes packs of neighbouring values. A team of `across` by `down` threads takes one block of the cast.

    If blocks are one column wide, a team takes as many of them as a pack has values.
    """

    pack: int
    across: int
    down: int
    held: tuple[int, int] | None
    """How many packs down and across a thread has, if they stay in its registers. Otherwise it reads them twice."""
    teams: tuple[int, int]
    """How many lie down and across a block of threads."""

    @property
    def threads(self) -> int:
        return self.across * self.down * math.prod(self.teams)

    @property
    def least_blocks(self) -> int:
        """How many blocks of threads an SM must hold. Otherwise nvcc takes so many registers that few loads overlap."""
        is_light = self.held is not None and math.prod(self.held) * self.pack <= 32 and self.down == 1
        return (1024 if is_light else 512) // self.threads


class Cast(NamedTuple):
    """What is fixed in a kernel that casts, besides its producer."""

    element: Format
    scales: Scales
    scaling: Scaling
    rounding: Rounding
    writes: Writes
    tiling: Tiling
    aligned: bool
    """Whether rows consist of whole packs and start at multiples of one. Otherwise each access is a single value."""


def widest_pack(element: Format) -> int:
    """Return the values in 16 bytes of codes."""
    return 16 * element.per_byte


@functools.cache
def tiling(height: int, width: int, pack: int) -> Tiling:
    """Return the tiling for blocks of this size. Their width is 1 or a multiple of `pack`."""
    packs, most_held = -(-width // pack), min(_HELD_VALUES // pack, _HELD_PACKS)
    across = _power_of_two(packs)
    if across > _WARP:
        across = _WARP if height > 1 else min(max(_power_of_two(-(-packs // most_held)), _WARP), _MOST_THREADS)
    columns = -(-packs // across)
    least_lanes = max(across, _TILE_COLUMNS // 2 // pack if width == 1 else 1)
    down = min(_power_of_two(-(-height // max(most_held // columns, 1))), max(_THREADS // least_lanes, 1))
    rows = -(-height // down)
    teams = max(_THREADS // (across * down), 1)
    lanes = _WARP if down > 1 else min(_TILE_COLUMNS // pack, _WARP)
    beside = min(max(lanes // across, 1), teams)
    held = (rows, columns) if rows * columns <= most_held else None
    return Tiling(pack, across, down, held, (teams // beside, beside))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


DECODED_LANES = 16
"""A block that dequantizes is this many packs wide."""


def decoded_rows(codes: Codes) -> int:
    """Return the rows that a thread dequantizes. Where each column has a scale, several rows share its load."""
    return math.gcd(codes.block[0], 8) if codes.scales.by_column else 1
