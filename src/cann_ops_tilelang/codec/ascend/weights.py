"""Decoding a tile of a weight for the Cube, straight from a checkpoint's layout.

Each of a block's two vector cores takes half of the tile's rows. It writes their values to UB in the Cube's order, in
columns of 32 bytes, and copies them to L1.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.dialect import LANES, STEP
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.backends.deferred import Deferred
from cann_ops_tilelang.codec.ascend import decoders
from cann_ops_tilelang.codec.ascend.decoders import Tile
from cann_ops_tilelang.codec.ascend.storage import LONGEST_SIDE, Storage
from cann_ops_tilelang.codec.ascend.windows import Buffer, Expr, Register, lane_numbers
from cann_ops_tilelang.codec.formats import E2M1, E4M3
from cann_ops_tilelang.codec.weight_format import WeightFormat

_layouts = Deferred("tilelang.layout")
_STAGES = 2


@dataclass(frozen=True)
class Stack:
    """Weights `(height, width)`, whose rows follow each other in `codes`, as do their rows of blocks in `scales`."""

    format: WeightFormat
    codes: Buffer
    scales: Buffer
    tensor_scale: Buffer
    """Flat, with `parts` factors for each weight, each for `part_rows` rows."""
    parts: Expr
    part_rows: Expr
    height: Expr
    width: Expr


@dataclass(frozen=True)
class Decoder:
    """One vector core's buffers. A plain weight has `values_ub`, and a quantized one a `reader`."""

    stack: Stack
    reader: Any
    values_ub: Buffer
    parts_ub: Buffer
    """The tensor scales under its rows, or `None` if there are none."""
    factors_ub: Buffer
    """The same, with one for each row."""
    decoded_ub: Buffer
    """Its spare row spreads the blocks of one store over the banks."""

    @property
    def rows(self) -> int:
        return int(self.decoded_ub.shape[0]) - 1

    @property
    def columns(self) -> int:
        return int(self.decoded_ub.shape[1])


def _storage_of(weight_format: WeightFormat) -> Storage:
    block = min(weight_format.block_rows, LONGEST_SIDE), min(weight_format.block_columns, LONGEST_SIDE)
    is_e8m0, is_e4m3 = (weight_format.scales == each for each in (torch.uint8, torch.float8_e4m3fn))
    return Storage(E2M1 if weight_format.is_e2m1 else E4M3, block, 1, False, is_e8m0, is_e4m3)


def allocate(stack: Stack, shape: tuple[int, int], dtype: str, has_tensor_scale: bool) -> Decoder:
    """Allocate the buffers for tiles of this shape. Half its rows must divide a block's, or be a multiple of them."""
    half = shape[0] // 2, shape[1]
    reader = values_ub = parts_ub = factors_ub = None
    if stack.format.is_plain:
        values_ub = T.alloc_shared(half, stack.codes.dtype)
        versions = {values_ub: _STAGES}
    else:
        storage = _storage_of(stack.format)
        stays_narrow = dtype == "bfloat16" and storage.is_exact_in_bf16 and not has_tensor_scale
        reader = decoders.allocate(storage, half, dtype if stays_narrow else "float32")
        versions = reader.versions(_STAGES)
    if has_tensor_scale:
        parts_ub, factors_ub = (T.alloc_shared((max(half[0], LANES),), "float32") for _ in range(2))
        versions |= {parts_ub: _STAGES, factors_ub: 1}
    decoded_ub = T.alloc_shared((half[0] + 1, half[1]), dtype)
    T.annotate_layout({decoded_ub: _layouts.make_ascend_compact_nz_layout(decoded_ub)})
    T.annotate_buffer_versions(versions | {decoded_ub: _STAGES})
    return Decoder(stack, reader, values_ub, parts_ub, factors_ub, decoded_ub)


def _locate(decoder: Decoder, index: Expr, top: Expr, left: Expr) -> Tile:
    stack = decoder.stack
    height, width = T.max(T.min(decoder.rows, stack.height - top), 0), T.min(decoder.columns, stack.width - left)
    blocks = T.truncdiv(stack.height - 1, min(stack.format.block_rows, LONGEST_SIDE)) + 1
    return Tile(top, left, height, width, index * stack.height, index * blocks)


@T.macro
def fill(decoder: Decoder, vector_core: Expr, index: Expr, tile_l1: Buffer, top: Expr, left: Expr) -> None:
    """Decode one core's half of a tile of the `index`-th weight. Past the weight, the tile holds anything."""
    stack, tile = decoder.stack, _locate(decoder, index, top + vector_core * decoder.rows, left)
    # Both cores decode as many rows as the first has. Else TileLang would schedule each apart, which is slow.
    decoded = replace(tile, height=T.min(decoder.rows, stack.height - top))
    if decoder.parts_ub is not None:
        part = A.computed_once(T.truncdiv(tile.top, stack.part_rows))
    with T.Task():
        if decoder.reader is None:
            first, height, width = tile.rows_before + tile.top, tile.height, tile.width
            T.copy(stack.codes[first : first + height, left : left + width], decoder.values_ub[:height, :width])
        else:
            decoders.fetch(decoder.reader, stack.codes, stack.scales, tile)
        if decoder.parts_ub is not None:
            start, count = index * stack.parts + part, T.max(T.min(decoder.rows, stack.parts - part), 0)
            T.copy(stack.tensor_scale[start : start + count], decoder.parts_ub[:count])
    with T.SimdVF():
        if decoder.parts_ub is not None:
            _spread_factors(decoder, tile, part)
        if decoder.reader is not None:
            decoders.spread_scales(decoder.reader, decoded)
        for row in T.serial(decoded.height):
            for column in A.steps(tile.width):
                _decode_step(decoder, row, column)
    T.dual_copy(decoder.decoded_ub[: decoder.rows, :], tile_l1)


@T.macro
def _spread_factors(decoder: Decoder, tile: Tile, first_part: Expr) -> None:
    """Give each row its tensor scale. The barrier of `spread_scales` follows."""
    part_rows = S.vdup(T.uint32(decoder.stack.part_rows), "uint32")
    lanes = S.vadds(lane_numbers(), T.uint32(tile.top - first_part * decoder.stack.part_rows))
    for k in T.serial(T.ceildiv(decoder.rows, LANES)):
        parts = S.vdiv(S.vadds(lanes, T.uint32(k * LANES)), part_rows)
        factors = S.vgather2(T.access_ptr(decoder.parts_ub[0], "r", extent=decoder.parts_ub.shape[0]), parts)
        S.vsts(decoder.factors_ub[k * LANES], factors)


@T.macro
def _decode_step(decoder: Decoder, row: Expr, column: Expr) -> None:
    reader, dtype = decoder.reader, decoder.decoded_ub.dtype
    if reader is not None and reader.scales_ub.dtype == "bfloat16":
        scales = decoders.load_bf16_scales(reader, row // reader.run, column)
        _store(decoder, row, column, S.vmul(decoders.load_e2m1(reader, row, column), scales))
    elif dtype == "float32":
        first, second = S.vintlv(*_load(decoder, row, column))
        _store(decoder, row, column, first)
        _store(decoder, row, column + STEP // 2, second)
    else:
        _store(decoder, row, column, _narrow(_load(decoder, row, column), dtype))


@T.macro
def _load(decoder: Decoder, row: Expr, column: Expr) -> A.Pair:
    if decoder.reader is None:
        return A.load(decoder.values_ub[row, column])
    scales = decoders.load_scales(decoder.reader, row // decoder.reader.run, column)
    if decoder.factors_ub is None:
        return decoders.load_values(decoder.reader, None, row, column, scales)
    factors = A.both(S.vld(decoder.factors_ub[row], "BRC_B32"))
    return decoders.load_values(decoder.reader, None, row, column, A.product(scales, factors))


def _narrow(pair: A.Pair, dtype: str) -> Register:
    even, odd = (T.reinterpret(S.vcvt(pair[k], dtype, sat=False, part=k), "uint16x128") for k in A.HALVES)
    return T.reinterpret(S.vor(even, odd), f"{dtype}x128")


def _store(decoder: Decoder, row: Expr, column: Expr, values: Register) -> Expr:
    """Scatter a register's blocks of 32 bytes over the Cube's columns."""
    return S.vsstb(values, decoder.decoded_ub[row, column], T.int32((decoder.rows + 1) << 16))
