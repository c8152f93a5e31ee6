"""The variants of a cast, and their tiles."""

import functools
import math
from typing import Literal, NamedTuple

import torch

from cann_ops_tilelang.backends.ascend import VECTOR_BYTES
from cann_ops_tilelang.codec.ascend.storage import Storage
from cann_ops_tilelang.codec.formats import E1M2, E4M3_SCALINGS, Rounding
from cann_ops_tilelang.codec.quantized import Writes

Rule = Literal["exact", "power", "low_power", "e4m3", "searched", "given", "given_exponent"]
"""As `formats.Scaling`, but the rules that derive a power of two differ only in run-time numbers. A `low_power` may
leave 8-bit elements above the format's range."""
Form = Literal["bf16", "halves", "alternate"]
"""How registers hold a step: one of bf16; two of fp32 with its halves; or two of fp32 with its even and odd columns."""

STEP = VECTOR_BYTES // 2
"""The columns that a pass takes at a time: one register of 16-bit values, or two of fp32."""
SPAN = STEP // 8
"""The columns of a step that a grouped reduction joins, and that a broadcasting load gives the same number."""
STAGES = 2

LARGEST_BLOCK_SIDE = 1024
LONGEST_WHOLE_ROW = 2**24

# A few hundred tokens still make a tile for every core.
_TILE_ELEMENTS, _TILE_COLUMNS = 2**14, 512
# Two stages leave 40 KiB of UB for the padding of small buffers.
_STAGE_BYTES = 104 * 1024
# A slot has a maximum, a multiplier and at most two stages of a scale.
_SLOT_BYTES = 16
# For stochastic rounding it has two words of a digest too.
_DIGEST_BYTES = 8


class Cast(NamedTuple):
    """What is fixed in a kernel that casts, besides its producer."""

    dtype: torch.dtype
    """That in which the producer's values reach the registers."""
    target: Storage
    rule: Rule
    rounding: Rounding
    writes: Writes
    whole_rows: bool
    """Whether a row has a single block. The target's blocks are then as wide as a tile, and may exceed the row."""
    tile: tuple[int, int]
    """The rows and columns of a task. It has whole words of scales, so that no two cores share one."""
    chunk: tuple[int, int]
    """The part of a tile that is in UB at a time. Unless that is all of it, the tile is read once for each pass."""

    @property
    def has_given_scales(self) -> bool:
        return self.rule in ("given", "given_exponent")

    @property
    def must_clamp(self) -> bool:
        """Whether elements may exceed the format's range, and its conversion does not saturate."""
        return self.target.format.bits == 8 and self.rule not in ("exact", "power")

    @property
    def by_column(self) -> bool:
        """Whether blocks are one column wide, so that no maximum crosses lanes."""
        return self.target.block[1] == 1

    @property
    def has_digests(self) -> bool:
        """Whether the first pass also sums each block's terms for stochastic rounding."""
        return self.rounding == "stochastic" and not self.by_column

    @property
    def is_16_bit(self) -> bool:
        return self.dtype.itemsize == 2

    @property
    def form(self) -> Form:
        """The form of a step in the second pass that takes the fewest instructions."""
        if self.rounding == "stochastic" or self.target.format == E1M2:
            return "halves"
        if self.dtype == torch.bfloat16:  # a power of two changes no significand
            return "halves" if self.rule in ("exact", "given", *E4M3_SCALINGS) else "bf16"
        return "alternate" if self.target.format.bits == 8 and self.writes == "codes" else "halves"

    @property
    def run(self) -> int:
        """How many consecutive rows of a chunk have the same scales."""
        return min(self.target.block[0], self.chunk[0])


def spans_rows(width: int, columns: int) -> bool:
    """Tell whether a kernel takes blocks of this width as whole rows. The common widths keep their own kernels."""
    return width >= columns and width > 1 and (width > STEP or width % SPAN != 0)


def can_tile(block: tuple[int, int], columns: int) -> bool:
    """Tell whether `choose` takes such blocks."""
    height, width = block
    is_tiled = width == 1 or (width % SPAN == 0 and width <= LARGEST_BLOCK_SIDE)
    return height <= LARGEST_BLOCK_SIDE and (columns <= LONGEST_WHOLE_ROW if spans_rows(width, columns) else is_tiled)


def choose(
    dtype: torch.dtype, value_bytes: int, target: Storage, rule: Rule, rounding: Rounding, writes: Writes, columns: int
) -> Cast:
    """Return the variant for a matrix of this width, whose producer needs `value_bytes` of UB a value and stage."""
    height, width = target.block
    if whole_rows := spans_rows(width, columns):
        width = max(1 << (columns - 1).bit_length(), _TILE_COLUMNS)
    target = target._replace(block=(height, width), mx=False)
    return _tiled(dtype, value_bytes, target, rule, rounding, writes, whole_rows)


@functools.cache
def _tiled(
    dtype: torch.dtype,
    value_bytes: int,
    target: Storage,
    rule: Rule,
    rounding: Rounding,
    writes: Writes,
    whole_rows: bool,
) -> Cast:
    height, width = target.block
    result_bytes = {"codes": 1 / target.format.per_byte, "scales": 0, "values": value_bytes}[writes]
    slot_elements = height * (STEP if whole_rows else min(width, SPAN))
    slot_bytes = _SLOT_BYTES + _DIGEST_BYTES * (rounding == "stochastic" and width > 1)
    capacity = int(_STAGE_BYTES / (value_bytes + result_bytes + slot_bytes / slot_elements))
    elements = min(_TILE_ELEMENTS, _power_within(capacity))

    if width == 1:
        rows, columns = height * target.packing, STEP
    else:
        rows, columns = height, width if whole_rows else math.lcm(width * target.packing, STEP)
    if rows * columns <= capacity:
        columns *= max(min(_TILE_COLUMNS, elements // rows) // columns, 1)
        rows *= _power_within(elements // (rows * columns))
        return Cast(dtype, target, rule, rounding, writes, whole_rows, (rows, columns), (rows, columns))

    chunk_columns = min(columns, elements) if whole_rows else columns
    chunk_rows = next(count for count in range(max(elements // chunk_columns, 1), 0, -1) if height % count == 0)
    if chunk_columns < columns:  # all longer rows share a kernel
        columns = LONGEST_WHOLE_ROW
        target = target._replace(block=(height, columns))
    return Cast(dtype, target, rule, rounding, writes, whole_rows, (rows, columns), (chunk_rows, chunk_columns))


def _power_within(limit: int) -> int:
    """Return the largest power of two that does not exceed `limit`, but at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)
