"""The variants of the quantizing kernel, and their tiles. Launchers use this module, so it imports no TileLang."""

import functools
import math
from typing import Literal, NamedTuple

import torch

from cann_ops_tilelang.backends.ascend import VECTOR_BYTES
from cann_ops_tilelang.quant.ascend.storage import Storage
from cann_ops_tilelang.quant.formats import E1M2, Rounding

Rule = Literal["exact", "power", "low_power", "given", "given_exponent"]
"""As `formats.Scaling`, but the rules that derive a power of two differ only in run-time numbers. A `low_power` may
leave 8-bit elements above the format's range."""
Writes = Literal["codes", "scales", "values"]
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


class Cast(NamedTuple):
    """All that is fixed when the quantizing kernel is lowered."""

    source: torch.dtype | Storage
    target: Storage
    rule: Rule
    rounding: Rounding
    writes: Writes
    """`"codes"` come with their scales, unless those are given. `"values"` are the codes, dequantized."""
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
    def dtype(self) -> torch.dtype:
        """The dtype in which values reach the registers."""
        if isinstance(self.source, Storage):
            return torch.bfloat16 if self.source.is_exact_in_bf16 else torch.float32
        return self.source

    @property
    def is_16_bit(self) -> bool:
        return self.dtype.itemsize == 2

    @property
    def form(self) -> Form:
        """The form of a step in the second pass that takes the fewest instructions."""
        if self.rounding == "stochastic" or self.target.format == E1M2:
            return "halves"
        if self.dtype == torch.bfloat16:  # a power of two changes no significand
            return "halves" if self.rule in ("exact", "given") else "bf16"
        return "alternate" if self.target.format.bits == 8 and self.writes == "codes" else "halves"

    @property
    def run(self) -> int:
        """How many consecutive rows of a chunk have the same scales."""
        return min(self.target.block[0], self.chunk[0])


def choose(
    source: torch.dtype | Storage, target: Storage, rule: Rule, rounding: Rounding, writes: Writes, columns: int
) -> Cast:
    """Return the variant for a matrix of this width, or raise `NotImplementedError`."""
    height, width = target.block
    whole_rows = width >= columns and width > 1 and (width > STEP or width % SPAN != 0)
    is_tiled = width == 1 or (width % SPAN == 0 and width <= LARGEST_BLOCK_SIDE)
    if height > LARGEST_BLOCK_SIDE or not (columns <= LONGEST_WHOLE_ROW if whole_rows else is_tiled):
        raise NotImplementedError(
            f"on Ascend the blocks of a cast are at most {LARGEST_BLOCK_SIDE} rows high, and their width is 1, a "
            f"multiple of {SPAN} up to {LARGEST_BLOCK_SIDE}, or a whole row of up to {LONGEST_WHOLE_ROW} columns, "
            f"got blocks of {target.block} in {columns} columns"
        )
    if isinstance(source, Storage) and (source.block[0].bit_count() > 1 or source.block[1] % SPAN):
        raise NotImplementedError(
            f"on Ascend the blocks of a pair that is cast again have a power of two of rows and a multiple of {SPAN} "
            f"columns, got {source.block}"
        )
    if whole_rows:
        width = max(1 << (columns - 1).bit_length(), _TILE_COLUMNS)
    return _tiled(source, target._replace(block=(height, width), mx=False), rule, rounding, writes, whole_rows)


@functools.cache
def _tiled(
    source: torch.dtype | Storage, target: Storage, rule: Rule, rounding: Rounding, writes: Writes, whole_rows: bool
) -> Cast:
    height, width = target.block
    # A pair needs room for its scales too. Down a column each takes a block of UB, however few rows a tile has.
    value_bytes = (3 if whole_rows else 2) if isinstance(source, Storage) else source.itemsize
    result_bytes = {"codes": 1 / target.format.per_byte, "scales": 0, "values": value_bytes}[writes]
    slot_elements = height * (STEP if whole_rows else min(width, SPAN))
    capacity = int(_STAGE_BYTES / (value_bytes + result_bytes + _SLOT_BYTES / slot_elements))
    elements = min(_TILE_ELEMENTS, _power_within(capacity))

    if width == 1:
        rows, columns = height * target.packing, STEP
    else:
        rows, columns = height, width if whole_rows else math.lcm(width * target.packing, STEP)
    if rows * columns <= capacity:
        columns *= max(min(_TILE_COLUMNS, elements // rows) // columns, 1)
        rows *= _power_within(elements // (rows * columns))
        return Cast(source, target, rule, rounding, writes, whole_rows, (rows, columns), (rows, columns))

    chunk_columns = min(columns, elements) if whole_rows else columns
    chunk_rows = next(count for count in range(max(elements // chunk_columns, 1), 0, -1) if height % count == 0)
    if chunk_columns < columns:  # all longer rows share a kernel
        columns = LONGEST_WHOLE_ROW
        target = target._replace(block=(height, columns))
    return Cast(source, target, rule, rounding, writes, whole_rows, (rows, columns), (chunk_rows, chunk_columns))


def _power_within(limit: int) -> int:
    """Return the largest power of two that does not exceed `limit`, but at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)
