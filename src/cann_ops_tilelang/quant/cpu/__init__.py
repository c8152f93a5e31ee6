"""Launchers of the quantization kernels for the CPU, and their tile choices."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu, dry_run
from cann_ops_tilelang.quant.cpu.variants import (
    REORDERED_ROWS,
    TILE_BLOCKS,
    TILE_COLUMNS,
    TILE_ELEMENTS,
    WHOLE_ROW,
    Cast,
    Encoding,
)
from cann_ops_tilelang.quant.formats import Format, Recipe
from cann_ops_tilelang.quant.types import Quantized
from cann_ops_tilelang.runtime import Call

_QUANTIZE, _DEQUANTIZE, _LOSSLESS, _REORDER = (
    f"{__name__}.{module}" for module in ("quantizing", "dequantizing", "lossless", "reordering")
)

# A task's own overhead stops mattering at about this size.
_TASK_ELEMENTS = 1 << 14
# Tiles start at multiples of this, which is a whole number of vectors and of cache lines in every format.
_TILE_ALIGNMENT = 128
# Column-major scales of one row each lie in another cache line. From this many on, a row-major copy is faster.
_FEWEST_REORDERED = 1 << 14


def quantize(call: Call, source: Tensor | Quantized, target: Quantized, how: Recipe) -> None:
    data, sf, element, block, period, mx = target
    encoding = _encoding(element, block, target.shape[1], sf.dtype, mx)
    if how.scaling in ("given", "given_exponent"):
        _cast(source, data, _readable_scales(sf, block), encoding, block, period, how, "codes")
    else:
        with _writable_scales(sf) as written:
            _cast(source, data, written, encoding, block, period, how, "codes")


def compute_scales(call: Call, x: Tensor, sf: Tensor, element: Format, block: tuple[int, int], how: Recipe) -> None:
    rows, columns = x.shape
    with _writable_scales(sf) as written:
        _cast(x, None, written, _encoding(element, block, columns, sf.dtype), block, rows, how, "scales")


def round_trip(call: Call, x: Tensor, element: Format, group: int, how: Recipe) -> None:
    rows, columns = x.shape
    _cast(x, None, None, _encoding(element, (1, group), columns, torch.float32), (1, group), rows, how, "values")


def dequantize(call: Call, source: Quantized, result: Tensor) -> None:
    _dequantize(source, result)


def _dequantize(source: Quantized, result: Tensor) -> None:
    rows, columns = result.shape
    data, sf, encoding = _readable(source)
    # The rows of a task share the work on their scales.
    task_rows = max(-(-_TASK_ELEMENTS // columns), min(source.block[0], 32))
    stream = cpu.should_stream(result, columns * result.itemsize, reads_little=True)
    kernel = cpu.kernel(_DEQUANTIZE, "dequantize", encoding, result.dtype)
    sizes = source.period, min(source.block[0], rows), task_rows
    kernel(-(-rows // task_rows), data.nbytes + result.nbytes, data, sf, result, *sizes, stream)


def widen_losslessly(call: Call, source: Quantized, target: Quantized) -> None:
    rows, columns = target.shape
    (x_rows, x_width), (block_rows, width) = source.block, target.block
    width = min(width, max(-(-columns // x_width) * x_width, 2 * x_width))  # a block may be far wider than the matrix
    encodings = Encoding(source.format, x_width, source.sf.dtype), Encoding(target.format, width, target.sf.dtype)
    tasks = -(-rows // block_rows) * -(-columns // (width * TILE_BLOCKS))
    fault = torch.full((1,), -1, dtype=torch.int64, device="cpu")
    inputs = _with_adjacent_columns(source.data), _readable_scales(source.sf, source.block)
    kernel = cpu.kernel(_LOSSLESS, "widen_losslessly", *encodings)
    stream = cpu.should_stream(target.data, columns)
    heights = min(x_rows, rows), min(block_rows, rows)
    with _writable_scales(target.sf) as sf:
        kernel(tasks, 2 * target.data.nbytes, *inputs, target.data, sf, fault, *heights, stream)
    if (index := int(fault)) >= 0:
        raise ValueError(
            f"x cannot be cast losslessly: the value at {divmod(index, columns)} would change. Scales must be finite "
            "powers of two (round_sf=True); under one output block, those of non-zero blocks must be within a factor "
            "of 2^11 of the largest, which must be above 2^-121"
        )


def _cast(
    source: Tensor | Quantized,
    data: Tensor | None,
    sf: Tensor | None,
    target: Encoding,
    block: tuple[int, int],
    period: int,
    how: Recipe,
    writes: str,
) -> None:
    rows, columns = source.shape
    block_rows = min(block[0], period)
    tile_rows, tile_columns = _tile(block_rows, target.width, columns)
    if isinstance(source, Quantized) and _is_too_large_to_hold(block[0], target.width, columns):
        pair, source = source, torch.empty(rows, columns, dtype=torch.float32, device="cpu")
        _dequantize(pair, source)  # the kernel has no room to decode such a tile
    kind: torch.dtype | Encoding
    if isinstance(source, Tensor):
        x, x_sf, kind, x_block_rows = _with_adjacent_columns(source), None, source.dtype, 1
    else:
        (x, x_sf, kind), x_block_rows = _readable(source), min(source.block[0], rows)
    tasks = rows // period * -(-period // tile_rows) * -(-columns // tile_columns)
    stream = data is not None and cpu.should_stream(data, data.shape[1])
    kernel = cpu.kernel(_QUANTIZE, "quantize", Cast(kind, target, how.scaling, how.rounding, writes))
    sizes = x_block_rows, period, columns, block_rows, tile_rows, tile_columns
    kernel(tasks, 3 * rows * columns, x, x_sf, data, sf, *sizes, how.bound, stream)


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
    down = min(TILE_BLOCKS // across, _TASK_ELEMENTS // (block_rows * columns))
    return max(down, 1) * block_rows, tile_columns


def _is_too_large_to_hold(block_rows: int, width: int, columns: int) -> bool:
    """It goes by whole blocks, so that the token count chooses no kernel."""
    tile_rows, tile_columns = _tile(block_rows, width, columns)
    return tile_rows * min(tile_columns, columns) > TILE_ELEMENTS


def _encoding(element: Format, block: tuple[int, int], columns: int, dtype: torch.dtype, mx: bool = False) -> Encoding:
    # Each width is a kernel. Past the common ones, all blocks that span their rows share one.
    is_whole = block[1] >= columns and block[1] > 128
    return Encoding(element, WHOLE_ROW if is_whole else block[1], dtype, mx)


def _readable(source: Quantized) -> tuple[Tensor, Tensor, Encoding]:
    data, sf, element, block, _, mx = source
    encoding = _encoding(element, block, source.shape[1], sf.dtype, mx)
    return _with_adjacent_columns(data), _readable_scales(sf, block), encoding


def _readable_scales(sf: Tensor, block: tuple[int, int]) -> Tensor:
    if _has_adjacent_columns(sf) or (block[1] != 1 and _are_few(sf)):
        return sf
    _reorder(sf, row_major := cpu.empty(sf.shape, sf.dtype))
    return row_major


@contextmanager
def _writable_scales(sf: Tensor) -> Iterator[Tensor]:
    if _has_adjacent_columns(sf) or _are_few(sf):
        yield sf
    else:
        yield (row_major := cpu.empty(sf.shape, sf.dtype))
        _reorder(row_major, sf)


def _are_few(sf: Tensor) -> bool:
    return sf.numel() < _FEWEST_REORDERED and dry_run.state.wanted is None  # a dry run stands for every token count


def _reorder(source: Tensor, target: Tensor) -> None:
    cpu.kernel(_REORDER, "reorder", source.dtype)(-(-len(source) // REORDERED_ROWS), 2 * source.nbytes, source, target)


def _has_adjacent_columns(matrix: Tensor) -> bool:
    return matrix.stride(1) == 1 or matrix.shape[1] == 1


def _with_adjacent_columns(matrix: Tensor) -> Tensor:
    return matrix if _has_adjacent_columns(matrix) else matrix.contiguous()
