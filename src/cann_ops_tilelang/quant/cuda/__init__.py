"""Launchers of the quantization kernels for CUDA.

Kernels take each tensor as flat memory with strides, so that one serves every size and every layout of scales.
"""

import math

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.quant.cuda import variants
from cann_ops_tilelang.quant.cuda.variants import Cast, Codes, Scales, Tiling
from cann_ops_tilelang.quant.formats import Format, Recipe
from cann_ops_tilelang.quant.types import Quantized
from cann_ops_tilelang.runtime import Call

_QUANTIZE, _DEQUANTIZE, _LOSSLESS = (f"{__name__}.{module}" for module in ("quantizing", "dequantizing", "lossless"))

_LONGEST_SIDE = 2**31 - 1  # TileLang cuts a constant divisor to 32 bits

_Block = tuple[int, int]


def quantize(call: Call, source: Tensor | Quantized, target: Quantized, how: Recipe) -> None:
    data, sf, element, block, period, mx = target
    _cast(source, data.view(torch.uint8).view(-1), sf, element, block, period, how, "codes", mx)


def compute_scales(call: Call, x: Tensor, sf: Tensor, element: Format, block: _Block, how: Recipe) -> None:
    _cast(x, x.new_empty(0, dtype=torch.uint8), sf, element, block, len(x), how, "scales")


def round_trip(call: Call, x: Tensor, element: Format, group: int, how: Recipe) -> None:
    rows = x if cuda.is_aligned(x[0]) else cuda.aligned(x)  # a flat copy would also write back the gaps between rows
    _cast(rows, x.new_empty(0, dtype=torch.uint8), None, element, (1, group), len(x), how, "values")
    cuda.copy_back(x, rows)


def dequantize(call: Call, source: Quantized, result: Tensor) -> None:
    (rows, columns), period = result.shape, source.period
    codes, pack = _codes(source), variants.widest_pack(source.format)
    inputs, is_aligned = _readable(source, pack)
    batches, tile_rows = rows // period, variants.decoded_rows(codes) * variants.DECODED_LANES
    tiles = -(-period // tile_rows), -(-columns // (pack * variants.DECODED_LANES))
    scale_rows = len(source.sf) // batches * codes.scales.packing
    kernel = cuda.kernel(_DEQUANTIZE, "dequantize", codes, result.dtype, is_aligned)
    kernel(*inputs, result.view(-1), period, _units(columns, pack, is_aligned), scale_rows, batches, *tiles)


def widen_losslessly(call: Call, source: Quantized, target: Quantized) -> None:
    (rows, columns), pack = target.shape, math.gcd(source.block[1], variants.widest_pack(source.format))
    if pack == 1:
        raise NotImplementedError(f"on CUDA the blocks of x must have an even width, got {source.block}")
    block = target.block[0], min(target.block[1], -(-columns // pack) * pack)
    tiling, scales = variants.tiling(*block, pack), _scales(target.sf, block)
    inputs, is_aligned = _readable(source, pack)
    outputs = target.data.view(torch.uint8).view(-1), *_flat_scales(target.sf, is_written=True)
    grid = _grid(target.sf, scales, (rows, columns), block, 1, tiling, is_written=True)
    kernel = cuda.kernel(_LOSSLESS, "widen_losslessly", _codes(source), scales, tiling, is_aligned)
    kernel(*inputs, *outputs, _units(columns, pack, is_aligned), *grid)


def _cast(
    source: Tensor | Quantized,
    data: Tensor,
    sf: Tensor | None,
    element: Format,
    block: _Block,
    period: int,
    how: Recipe,
    writes: str,
    mx: bool = False,
) -> None:
    (rows, columns), (height, width) = source.shape, block
    formats = [element, *([source.format] if isinstance(source, Quantized) else [])]
    pack = max(map(variants.widest_pack, formats))
    if width >= columns and width > 1:  # the common widths keep their kernels
        width = width if width <= 128 and width % pack == 0 else -(-columns // pack) * pack
    pack = pack if width == 1 else math.gcd(width, pack)
    if pack == 1 and writes == "codes" and any(each.bits == 4 for each in formats):
        raise NotImplementedError(f"on CUDA blocks of 4-bit codes must be 1 or an even number wide, got {block}")
    tiling, is_written = variants.tiling(height, width, pack), not how.scaling.startswith("given")
    scales = _scales(sf, block, mx)
    inputs, is_aligned = _readable(source, pack)
    kind = source.dtype if isinstance(source, Tensor) else _codes(source)
    scale_arguments = (data.new_empty(0, dtype=torch.float32), 0, 0) if sf is None else _flat_scales(sf, is_written)
    grid = _grid(sf, scales, (period, columns), (height, width), rows // period, tiling, is_written)
    cast = Cast(kind, element, scales, how.scaling, how.rounding, writes, tiling, is_aligned)
    sizes = _units(columns, pack, is_aligned), how.bound, *grid
    cuda.kernel(_QUANTIZE, "quantize", cast)(*inputs, data, *scale_arguments, *sizes)


def _grid(
    sf: Tensor | None, scales: Scales, shape: _Block, block: _Block, batches: int, tiling: Tiling, is_written: bool
) -> tuple[int, ...]:
    """Return the fields of `teams.Grid`. Scales that are written have a team for each place of their padding too."""
    down, across = (-(-size // side) for size, side in zip(shape, block, strict=True))
    if sf is not None and is_written:
        down, across = _stored_rows(sf) // batches, sf.shape[1]
        down, across = (down * scales.packing, across) if scales.by_column else (down, across * scales.packing)
    teams_across = -(-across // tiling.pack) if scales.by_column else across
    tiles = -(-down // tiling.teams[0]), -(-teams_across // tiling.teams[1])
    return shape[0], min(block[0], shape[0]), -(-block[1] // tiling.pack), down, across, batches, *tiles


def _readable(source: Tensor | Quantized, pack: int) -> tuple[tuple[Tensor | int, ...], bool]:
    """Return the arguments of `matrices.Source`, and whether the rows are aligned."""
    matrix, per_byte = (source, 1) if isinstance(source, Tensor) else (source.data, source.format.per_byte)
    rows, width = matrix.shape
    if width > 1 and matrix.stride(1) != 1:
        matrix = matrix.contiguous()
    pitch = (matrix.stride(0) if rows > 1 else width) * per_byte
    is_aligned = width * per_byte % pack == 0 and pitch % pack == 0
    flat, pitch = _flat(matrix, rows, width), _units(pitch, pack, is_aligned)
    if isinstance(source, Tensor):
        return (flat, pitch, flat.new_empty(0, dtype=torch.float32), 0, 0), is_aligned
    return (flat.view(torch.uint8), pitch, *_flat_scales(source.sf)), is_aligned


def _units(values: int, pack: int, is_aligned: bool) -> int:
    """An aligned kernel counts in packs, from which TileLang can tell that its accesses are aligned."""
    return values // pack if is_aligned else values


def _flat(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Return the memory from a matrix's first element to that at the end of these rows and columns."""
    return matrix.as_strided(((rows - 1) * matrix.stride(0) + (columns - 1) * matrix.stride(1) + 1,), (1,))


def _flat_scales(sf: Tensor, is_written: bool = False) -> tuple[Tensor, int, int]:
    """Return scales as floats or as bytes, and their two strides in those."""
    flat = _flat(sf, _stored_rows(sf) if is_written else len(sf), sf.shape[1])
    if sf.dtype == torch.float32:
        return flat, sf.stride(0), sf.stride(1)
    return flat.view(torch.uint8), sf.stride(0) * sf.itemsize, sf.stride(1) * sf.itemsize


def _stored_rows(sf: Tensor) -> int:
    """Return the rows of new scales with their padding. Only column-major ones have a stride between columns."""
    return max(len(sf), sf.stride(1))


def _scales(sf: Tensor | None, block: _Block, mx: bool = False) -> Scales:
    return Scales(1 if sf is None or sf.dtype == torch.float32 else sf.itemsize, block[1] == 1, mx)


def _codes(source: Quantized) -> Codes:
    block = min(source.block[0], _LONGEST_SIDE), min(source.block[1], _LONGEST_SIDE)
    if block != source.block and max(source.shape) > _LONGEST_SIDE:
        raise NotImplementedError(f"on CUDA the sides of a block are at most {_LONGEST_SIDE}, got {source.block}")
    return Codes(source.format, _scales(source.sf, block, source.mx), block)
