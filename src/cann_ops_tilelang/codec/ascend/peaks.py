"""The first pass of a cast: the largest magnitudes of a tile's blocks.

`peaks_ub` has a row for each row of blocks, and in it a *slot* for each `SPAN` columns, or for each column if blocks
are one wide. The steps of a block that is a whole row all share the slots of the first.
"""

import torch

from cann_ops_tilelang.backends.ascend import BLOCK_BYTES, VECTOR_BYTES
from cann_ops_tilelang.backends.ascend.dialect import HALVES, LANES
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend import sources
from cann_ops_tilelang.codec.ascend.decoders import Tile
from cann_ops_tilelang.codec.ascend.sources import Magnitudes, Source
from cann_ops_tilelang.codec.ascend.tiling import SPAN, STEP, Cast
from cann_ops_tilelang.codec.ascend.windows import COLUMNS, ROWS, Buffer, Expr, Register, divide

_STEP_SLOTS = STEP // SPAN


def row_slots(cast: Cast) -> int:
    """Return how many slots a row of blocks has."""
    return _STEP_SLOTS if cast.whole_rows else cast.tile[COLUMNS] // (1 if cast.by_column else SPAN)


def block_slots(cast: Cast) -> int:
    """Return how many slots a block has."""
    return _STEP_SLOTS if cast.whole_rows else max(cast.target.block[COLUMNS] // SPAN, 1)


def slot_of(cast: Cast, block_row: Expr, step: Expr) -> Expr:
    """Return the first slot of a step, counted through all rows."""
    return block_row * row_slots(cast) + (0 if cast.whole_rows else step * (STEP if cast.by_column else _STEP_SLOTS))


def steps(chunk: Tile) -> Expr:
    """Loop over the steps of a chunk that reach into the matrix."""
    return T.serial(T.ceildiv(chunk.width, STEP))


def runs(cast: Cast, chunk: Tile) -> Expr:
    """Loop over a chunk's runs of rows that have the same scales."""
    return T.serial(T.ceildiv(chunk.height, cast.run))


def rows(cast: Cast, chunk: Tile, run: Expr) -> Expr:
    """Loop over the rows of a run that are inside the matrix, counted from its first."""
    return (0,) if cast.run == 1 else T.serial(T.min(cast.run, chunk.height - run * cast.run))


@T.macro
def allocate(cast: Cast) -> Buffer:
    """Allocate `peaks_ub`."""
    entries = cast.tile[ROWS] // cast.target.block[ROWS] * row_slots(cast) * _spacing(cast)
    peaks_ub = T.alloc_shared((-(-entries // STEP) * STEP,), _dtype(cast))
    return peaks_ub


@T.macro
def clear(peaks_ub: Buffer) -> None:
    """Start a tile that comes in several chunks."""
    lanes, zero = VECTOR_BYTES // peaks_ub.dtype.bytes, S.vdup(0, peaks_ub.dtype)
    for k in T.serial(peaks_ub.shape[0] // lanes):
        S.vsts(peaks_ub[k * lanes], zero, dist=f"NORM_B{peaks_ub.dtype.bits}")


@T.macro
def find(source: Source, chunk: Tile, block_row: Expr, peaks_ub: Buffer) -> None:
    """Record the maxima of a chunk, which starts in this row of its tile's blocks."""
    cast = source.cast
    if cast.whole_rows:
        for run in runs(cast, chunk):
            largest = _zeros(cast)
            for step in steps(chunk):
                _raise(largest, source, chunk, run, step, sources.magnitude_masks(source, chunk.width - step * STEP))
            _record(cast, peaks_ub, slot_of(cast, block_row + run, 0), largest)
    else:
        for step in steps(chunk):
            masks = sources.magnitude_masks(source, chunk.width - step * STEP)
            for run in runs(cast, chunk):
                if cast.run == 1:
                    largest = sources.load_magnitudes(source, run, step * STEP, masks)
                else:
                    largest = _zeros(cast)
                    _raise(largest, source, chunk, run, step, masks)
                _record(cast, peaks_ub, slot_of(cast, block_row + run, step), largest)


@T.macro
def gather(cast: Cast, peaks_ub: Buffer, tile: Tile, first: Register, inside: Register) -> Register:
    """Return the fp32 bits of the maxima of the blocks that start at the slots `first`, and zero if not `inside`."""
    start = _entries(cast, first)
    largest = S.alloc_var(_dtype(cast))
    largest = _gather(peaks_ub, start, inside)
    if block_slots(cast) > 1:
        # A block that leaves its first step may reach one that is past the matrix, and was not recorded.
        last = last_of_row(cast, tile, first) if _STEP_SLOTS % block_slots(cast) else None
        for k in T.serial(1, block_slots(cast)):
            if last is None:
                entries = S.vadds(start, T.uint32(k))
            else:
                entries = _entries(cast, S.vmin(S.vadds(first, T.uint32(k)), last))
            largest = S.vmax(largest, _gather(peaks_ub, entries, inside))
    if not cast.is_16_bit:
        bits = T.reinterpret(largest, "int32x64")
    elif cast.dtype == torch.bfloat16:
        bits = S.vshls(T.reinterpret(largest, "int32x64"), 16)
    else:
        bits = T.reinterpret(S.vcvt(T.reinterpret(largest, "float16x128"), "float32"), "int32x64")
    return bits


def _dtype(cast: Cast) -> str:
    return "uint16" if cast.is_16_bit else "uint32"


def _registers(cast: Cast) -> tuple[int, ...]:
    """Return the indices of `Magnitudes`."""
    return (0,) if cast.is_16_bit else HALVES


def _spacing(cast: Cast) -> int:
    """Return the entries of `peaks_ub` per slot. A store is aligned, so a step's 16-bit slots have a gap after them."""
    return BLOCK_BYTES // (2 * _STEP_SLOTS) if cast.is_16_bit and not cast.by_column else 1


def _entries(cast: Cast, slots: Register) -> Register:
    return slots if _spacing(cast) == 1 else S.vadd(slots, S.vand(slots, S.vdup(2**32 - _STEP_SLOTS, "uint32")))


def last_of_row(cast: Cast, tile: Tile, slots: Register) -> Register:
    """Return the last slot inside the matrix of the rows that these are in."""
    return S.vadds(S.vmuls(divide(slots, row_slots(cast)), row_slots(cast)), T.uint32((tile.width - 1) // SPAN))


def _gather(peaks_ub: Buffer, entries: Register, mask: Register) -> Register:
    """16-bit numbers arrive in the lower half of each 32-bit lane."""
    base = T.access_ptr(peaks_ub[0], "r", extent=peaks_ub.shape[0])
    return S.vgather2(base, T.reinterpret(entries, "uint16x128") if peaks_ub.dtype == "uint16" else entries, mask)


@T.macro
def _zeros(cast: Cast) -> Magnitudes:
    largest = S.alloc_local((len(_registers(cast)),), _dtype(cast))
    for index in _registers(cast):
        largest[index] = S.vdup(0, _dtype(cast))
    return largest


@T.macro
def _raise(largest: Magnitudes, source: Source, chunk: Tile, run: Expr, step: Expr, masks: Magnitudes) -> None:
    cast = source.cast
    for k in rows(cast, chunk, run):
        magnitudes = sources.load_magnitudes(source, run * cast.run + k, step * STEP, masks)
        for index in _registers(cast):
            largest[index] = S.vmax(largest[index], magnitudes[index])


@T.macro
def _record(cast: Cast, peaks_ub: Buffer, slot: Expr, largest: Magnitudes) -> None:
    if not cast.by_column:
        spans = S.vcgmax(largest[0] if cast.is_16_bit else S.vmax(largest[0], largest[1]))
        _store(cast, peaks_ub, slot * _spacing(cast), spans, _STEP_SLOTS)
    elif cast.is_16_bit:
        _store(cast, peaks_ub, slot, largest[0], STEP)
    else:
        first, second = S.vintlv(largest[0], largest[1])
        _store(cast, peaks_ub, slot, first, LANES)
        _store(cast, peaks_ub, slot + LANES, second, LANES)


@T.macro
def _store(cast: Cast, peaks_ub: Buffer, entry: Expr, maxima: Register, count: int) -> None:
    bits = peaks_ub.dtype.bits
    so_far = maxima if cast.chunk == cast.tile else S.vmax(maxima, S.vld(peaks_ub[entry]))
    first_lanes = S.pset(bits, f"PAT_VL{count}")
    S.vsts(peaks_ub[entry], so_far, first_lanes, f"NORM_B{bits}", extent=count)
