"""What a launcher needs of the codec: the grid of a cast, and matrices in the form that kernels take.

Kernels take each tensor as flat memory with strides, so that one serves every size and every layout of scales.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.codec.cuda import variants
from cann_ops_tilelang.codec.cuda.variants import Cast, Codes, Scales, Tiling
from cann_ops_tilelang.codec.formats import Recipe
from cann_ops_tilelang.codec.quantized import Quantized, Target
from cann_ops_tilelang.runtime import Call

_LONGEST_SIDE = 2**31 - 1  # TileLang cuts a constant divisor to 32 bits

_Block = tuple[int, int]


def cast(
    call: Call,
    kernel_for: Callable[[Cast], Callable[..., None]],
    others: Sequence[Any],
    sources: Sequence[Tensor | Quantized],
    target: Target,
    how: Recipe,
) -> None:
    """Run a kernel that has parameters for `others`, `matrices.parameters` for each source, and `casting.parameters`.

    The sources have the target's shape.
    """
    columns, (height, width), writes = target.shape[1], target.block, target.writes
    formats = [target.format, *(each.format for each in sources if isinstance(each, Quantized))]
    pack = max(map(variants.widest_pack, formats))
    if width >= columns and width > 1:  # the common widths keep their kernels
        width = width if width <= 128 and width % pack == 0 else -(-columns // pack) * pack
    pack = pack if width == 1 else math.gcd(width, pack)
    in_memory = formats if writes == "codes" else formats[1:]
    if pack == 1 and any(each.bits == 4 for each in in_memory):
        call.refuse(f"takes 4-bit codes in blocks that are 1 or an even number wide, got {target.block}")
    tiling, is_written = variants.tiling(height, width, pack), not how.has_given_scales
    inputs, is_aligned = readable(sources, pack)
    outputs = _outputs(target, is_written)
    scales = scales_of(target)
    kernel = kernel_for(Cast(target.format, scales, how.scaling, how.rounding, writes, tiling, is_aligned))
    sizes = units(columns, pack, is_aligned), how.bound, *grid(target, (height, width), tiling, is_written)
    kernel(*others, *inputs, *outputs, *sizes, *target.search_arguments)


def grid(target: Target, block: _Block, tiling: Tiling, is_written: bool) -> tuple[int, ...]:
    """Return the fields of `teams.Grid`. Scales that are written have a team for each place of their padding too."""
    (rows, columns), period, scales = target.shape, target.period, scales_of(target)
    batches, down, across = rows // period, -(-period // block[0]), -(-columns // block[1])
    if target.sf is not None and is_written:
        down, across = target.sf_rows // batches, target.sf.shape[1]
        down, across = (down * scales.packing, across) if scales.by_column else (down, across * scales.packing)
    teams_across = -(-across // tiling.pack) if scales.by_column else across
    tiles = -(-down // tiling.teams[0]), -(-teams_across // tiling.teams[1])
    return period, min(block[0], period), -(-block[1] // tiling.pack), down, across, batches, *tiles


def readable(sources: Sequence[Tensor | Quantized], pack: int) -> tuple[list[Tensor | int], bool]:
    """Return the arguments of each source's `matrices.parameters`, and whether the rows of all are aligned."""
    found = list(map(_in_rows, sources))
    is_aligned = all(columns % pack == 0 and pitch % pack == 0 for _, columns, pitch in found)
    arguments: list[Tensor | int] = []
    for source, (memory, _, pitch) in zip(sources, found, strict=True):
        if isinstance(source, Tensor):
            arguments += memory, units(pitch, pack, is_aligned)
        else:
            scales = flat_scales(source.sf, len(source.sf))
            arguments += memory.view(torch.uint8), units(pitch, pack, is_aligned), *scales, *_tensor_scale(source)
    return arguments, is_aligned


def in_packs(matrix: Tensor, pack: int) -> Tensor:
    """Return a matrix whose rows start at whole packs, by a copy if need be. `cuda.copy_back` completes a write."""
    is_aligned = cuda.is_aligned(matrix[0]) and (len(matrix) == 1 or matrix.stride(0) % pack == 0)
    return matrix if is_aligned else matrix.detach().clone(memory_format=torch.contiguous_format)


def kind_of(call: Call, source: Tensor | Quantized) -> torch.dtype | Codes:
    """Return what `matrices.parameters` takes for a source."""
    return source.dtype if isinstance(source, Tensor) else codes_of(call, source)


def codes_of(call: Call, source: Quantized) -> Codes:
    """Return how a kernel sees a quantized matrix."""
    block = min(source.block[0], _LONGEST_SIDE), min(source.block[1], _LONGEST_SIDE)
    if block != source.block and max(source.shape) > _LONGEST_SIDE:
        call.refuse(f"takes blocks whose sides are at most {_LONGEST_SIDE}, got {source.block}")
    return Codes(source.format, scales_of(source), block)


def scales_of(matrix: Quantized | Target) -> Scales:
    """Return how a kernel sees a matrix's scales."""
    dtype = torch.float32 if matrix.sf is None else matrix.sf.dtype
    packing, is_e4m3 = 1 if dtype.is_floating_point else dtype.itemsize, dtype == torch.float8_e4m3fn
    return Scales(packing, matrix.block[1] == 1, matrix.mx, is_e4m3, matrix.tensor_scale is not None)


def units(values: int, pack: int, is_aligned: bool) -> int:
    """An aligned kernel counts in packs, from which TileLang can tell that its accesses are aligned."""
    return values // pack if is_aligned else values


def flat_scales(sf: Tensor, rows: int) -> tuple[Tensor, int, int]:
    """Return this many rows of scales, which may include padding, as floats or as bytes, and their strides in those."""
    flat = _flat(sf, rows, sf.shape[1])
    if sf.dtype == torch.float32:
        return flat, sf.stride(0), sf.stride(1)
    return flat.view(torch.uint8), sf.stride(0) * sf.itemsize, sf.stride(1) * sf.itemsize


def _outputs(target: Target, is_written: bool) -> list[Tensor | int]:
    if target.sf is None:
        return []
    scales = flat_scales(target.sf, target.sf_rows if is_written else len(target.sf))
    data = [] if target.data is None else [target.data.view(torch.uint8).view(-1)]
    return [*data, *scales, *_tensor_scale(target)]


def _tensor_scale(matrix: Quantized | Target) -> tuple[Tensor, ...]:
    return () if matrix.tensor_scale is None else (matrix.tensor_scale,)


def _in_rows(source: Tensor | Quantized) -> tuple[Tensor, int, int]:
    """Return a source's memory, with its width and its pitch in values."""
    matrix, per_byte = (source, 1) if isinstance(source, Tensor) else (source.data, source.format.per_byte)
    rows, width = matrix.shape
    if width > 1 and matrix.stride(1) != 1:
        matrix = matrix.contiguous()
    return _flat(matrix, rows, width), width * per_byte, (matrix.stride(0) if rows > 1 else width) * per_byte


def _flat(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Return the memory from a matrix's first element to that at the end of these rows and columns."""
    return matrix.as_strided(((rows - 1) * matrix.stride(0) + (columns - 1) * matrix.stride(1) + 1,), (1,))
