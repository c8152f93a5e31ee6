"""What a launcher needs of the codec: the tiles of a cast, and quantized matrices in the form that kernels take."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu, dry_run
from cann_ops_tilelang.codec.cpu.reordering import reorder
from cann_ops_tilelang.codec.cpu.variants import (
    REORDERED_ROWS,
    TILE_BLOCKS,
    TILE_COLUMNS,
    TILE_ELEMENTS,
    WHOLE_ROW,
    Cast,
    Encoding,
)
from cann_ops_tilelang.codec.formats import Format, Recipe
from cann_ops_tilelang.codec.quantized import Quantized, Target
from cann_ops_tilelang.runtime import Call

TASK_ELEMENTS = 1 << 14
"""A task's own overhead stops mattering at about this size."""

# Tiles start at multiples of this, which is a whole number of vectors and of cache lines in every format.
_TILE_ALIGNMENT = 128
# Column-major scales of one row each lie in another cache line. From this many on, a row-major copy is faster.
_FEWEST_REORDERED = 1 << 14


def cast(
    call: Call,
    kernel_for: Callable[[Cast], Callable[..., None]],
    inputs: Sequence[Any],
    target: Target,
    how: Recipe,
    holds_tiles: bool = True,
) -> None:
    """Run a kernel that has parameters for its task and for `inputs`, and then `casting.parameters`.

    `holds_tiles` says that its producer uses `producers.alloc_tile`, as all do but that of a plain matrix.
    """
    (rows, columns), period, sf = target.shape, target.period, target.sf
    if holds_tiles and not can_hold_tiles(target):
        call.refuse(f"takes blocks whose tiles have at most {TILE_ELEMENTS} values, got blocks of {target.block}")
    encoding = encoding_of(target.format, target.block, columns, torch.float32 if sf is None else sf.dtype, target.mx)
    encoding = encoding._replace(has_tensor_scale=target.tensor_scale is not None)
    block_rows = min(target.block[0], period)
    tile_rows, tile_columns = _tile(block_rows, encoding.width, columns)
    tasks = rows // period * -(-period // tile_rows) * -(-columns // tile_columns)
    data = target.data if target.writes == "codes" else None
    bypasses_cache = data is not None and cpu.should_stream(data, data.shape[1])
    kernel = kernel_for(Cast(encoding, how.scaling, how.rounding, target.writes))
    sizes = period, columns, block_rows, tile_rows, tile_columns
    passed: AbstractContextManager[Tensor | None] = nullcontext()
    if sf is not None:
        passed = nullcontext(readable_scales(sf, target.block)) if how.has_given_scales else writable_scales(sf)
    with passed as scales:
        kernel(
            tasks,
            3 * rows * columns,
            *inputs,
            data,
            scales,
            *sizes,
            how.bound,
            bypasses_cache,
            *tensor_scale_of(target),
            *target.search_arguments,
        )


def can_hold_tiles(target: Target) -> bool:
    """Tell whether a tile fits `producers.alloc_tile`. It goes by whole blocks, so the token count does not matter."""
    columns = target.shape[1]
    width = encoding_of(target.format, target.block, columns, torch.float32).width
    tile_rows, tile_columns = _tile(target.block[0], width, columns)
    return tile_rows * min(tile_columns, columns) <= TILE_ELEMENTS


def _tile(block_rows: int, width: int, columns: int) -> tuple[int, int]:
    """Return the rows and columns of a tile."""
    if width == WHOLE_ROW:
        tile_columns, across = columns, 1
    else:
        unit = math.lcm(width, _TILE_ALIGNMENT)
        widest = min(TILE_COLUMNS if width == 1 else TILE_BLOCKS * width, TILE_ELEMENTS // block_rows)
        # Tiles of equal width, since each prefetches only as much of the next as it has itself.
        pieces = -(-columns // (max(widest // unit, 1) * unit))
        tile_columns = -(-columns // (pieces * unit)) * unit
        across = -(-min(columns, tile_columns) // width)
    if width == 1:
        return block_rows, tile_columns
    down = min(TILE_BLOCKS // across, TASK_ELEMENTS // (block_rows * columns))
    return max(down, 1) * block_rows, tile_columns


def encoding_of(
    element: Format, block: tuple[int, int], columns: int, dtype: torch.dtype, mx: bool = False
) -> Encoding:
    """Return how a kernel sees a quantized matrix of this width."""
    # Each width is a kernel. Past the common ones, all blocks that span their rows share one.
    is_whole = block[1] >= columns and block[1] > 128
    return Encoding(element, WHOLE_ROW if is_whole else block[1], dtype, mx)


def readable(source: Quantized) -> tuple[Tensor, Tensor, Encoding]:
    """Return the codes and scales of a pair as `decoding.reader` takes them, and their encoding."""
    encoding = encoding_of(source.format, source.block, source.shape[1], source.sf.dtype, source.mx)
    encoding = encoding._replace(has_tensor_scale=source.tensor_scale is not None)
    return with_adjacent_columns(source.data), readable_scales(source.sf, source.block), encoding


def tensor_scale_of(matrix: Quantized | Target) -> tuple[Tensor, ...]:
    """Return the arguments for `scales.tensor_scale_parameter`."""
    return () if matrix.tensor_scale is None else (matrix.tensor_scale,)


def readable_scales(sf: Tensor, block: tuple[int, int]) -> Tensor:
    """Return scales, or a row-major copy where a kernel needs one or is faster with it."""
    if _has_adjacent_columns(sf) or (block[1] != 1 and _are_few(sf)):
        return sf
    _reorder(sf, row_major := cpu.empty(sf.shape, sf.dtype))
    return row_major


@contextmanager
def writable_scales(sf: Tensor) -> Iterator[Tensor]:
    """Yield the tensor for a kernel to fill. If that is not `sf`, it is copied there afterwards."""
    if _has_adjacent_columns(sf) or _are_few(sf):
        yield sf
    else:
        yield (row_major := cpu.empty(sf.shape, sf.dtype))
        _reorder(row_major, sf)


def _are_few(sf: Tensor) -> bool:
    return sf.numel() < _FEWEST_REORDERED and dry_run.state.wanted is None  # a dry run stands for every token count


def _reorder(source: Tensor, target: Tensor) -> None:
    reorder(source.dtype)(-(-len(source) // REORDERED_ROWS), 2 * source.nbytes, source, target)


def _has_adjacent_columns(matrix: Tensor) -> bool:
    return matrix.stride(1) == 1 or matrix.shape[1] == 1


def with_adjacent_columns(matrix: Tensor) -> Tensor:
    """Return a matrix as `matrix.declare` describes it, by a copy if need be."""
    return matrix if _has_adjacent_columns(matrix) else matrix.contiguous()
