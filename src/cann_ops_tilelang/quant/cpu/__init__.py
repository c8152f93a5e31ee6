"""Launchers of the quantization kernels for the CPU, and their tile choices."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.quant.cpu.variants import TILE_BLOCKS, TILE_COLUMNS, WHOLE_ROW, Cast, Encoding
from cann_ops_tilelang.quant.formats import Format, Recipe
from cann_ops_tilelang.quant.types import Quantized
from cann_ops_tilelang.runtime import Call

_QUANTIZE, _DEQUANTIZE, _LOSSLESS = (f"{__name__}.{module}" for module in ("quantizing", "dequantizing", "lossless"))

# A tile is read twice while the next is prefetched, so two should fit the L2 cache with room to spare.
_TILE_ELEMENTS = 1 << 16
# A task's own overhead stops mattering at about this size.
_TASK_ELEMENTS = 1 << 14
# Tiles start at multiples of this, which is a whole number of vectors and of cache lines in every format.
_TILE_ALIGNMENT = 128


def quantize(call: Call, source: Tensor | Quantized, target: Quantized, how: Recipe) -> None:
    data, sf, element, block, period, mx = target
    encoding = _encoding(element, block, target.shape[1], sf.dtype, mx)
    if block[1] == 1 and how.scaling in ("given", "given_exponent"):
        sf = _with_adjacent_columns(sf)
    _cast(source, data, sf, encoding, block, period, how, "codes")


def compute_scales(call: Call, x: Tensor, sf: Tensor, element: Format, block: tuple[int, int], how: Recipe) -> None:
    rows, columns = x.shape
    _cast(x, None, sf, _encoding(element, block, columns, sf.dtype), block, rows, how, "scales")


def round_trip(call: Call, x: Tensor, element: Format, group: int, how: Recipe) -> None:
    rows, columns = x.shape
    _cast(x, None, None, _encoding(element, (1, group), columns, torch.float32), (1, group), rows, how, "values")


def dequantize(call: Call, source: Quantized, result: Tensor) -> None:
    rows, columns = result.shape
    data, sf, encoding = _readable(source)
    task_rows = -(-_TASK_ELEMENTS // columns)
    stream = cpu.should_stream(result, columns * result.itemsize)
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
    tensors = _with_adjacent_columns(source.data), source.sf, target.data, target.sf, fault
    kernel = cpu.kernel(_LOSSLESS, "widen_losslessly", *encodings)
    stream = cpu.should_stream(target.data, columns)
    kernel(tasks, 2 * target.data.nbytes, *tensors, min(x_rows, rows), min(block_rows, rows), stream)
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
    kind: torch.dtype | Encoding
    if isinstance(source, Tensor):
        x, x_sf, kind, x_block_rows = _with_adjacent_columns(source), None, source.dtype, 1
    else:
        (x, x_sf, kind), x_block_rows = _readable(source), min(source.block[0], rows)
    block_rows = min(block[0], period)
    tile_rows, tile_columns = _tile(block_rows, target.width, columns)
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
        widest = min(TILE_COLUMNS if width == 1 else TILE_BLOCKS * width, _TILE_ELEMENTS // block_rows)
        # Tiles of equal width, since each prefetches only as much of the next as it has itself.
        pieces = -(-columns // (max(widest // unit, 1) * unit))
        tile_columns = -(-columns // (pieces * unit)) * unit
        across = -(-min(columns, tile_columns) // width)
    if width == 1:
        return block_rows, tile_columns
    down = min(TILE_BLOCKS // across, _TASK_ELEMENTS // (block_rows * columns))
    return max(down, 1) * block_rows, tile_columns


def _encoding(element: Format, block: tuple[int, int], columns: int, dtype: torch.dtype, mx: bool = False) -> Encoding:
    # Each width is a kernel. Past the common ones, all blocks that span their rows share one.
    is_whole = block[1] >= columns and block[1] > 128
    return Encoding(element, WHOLE_ROW if is_whole else block[1], dtype, mx)


def _readable(source: Quantized) -> tuple[Tensor, Tensor, Encoding]:
    data, sf, element, block, _, mx = source
    encoding = _encoding(element, block, source.shape[1], sf.dtype, mx)
    return _with_adjacent_columns(data), _with_adjacent_columns(sf) if block[1] == 1 else sf, encoding


def _with_adjacent_columns(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 or matrix.shape[1] == 1 else matrix.contiguous()
