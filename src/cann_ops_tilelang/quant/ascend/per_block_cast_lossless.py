"""The kernel of `per_block_cast_lossless`.

An e4m3 code follows from the e2m1 code and the *level* of its input block, `E_in - E_out + _DEPTH`. With the level
in the high nibble, the two make a byte that picks the result from a table in one register.
"""

from typing import Any

import torch

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend import decoders
from cann_ops_tilelang.codec.ascend.decoders import EXPONENT, LANES, Reader, Tile
from cann_ops_tilelang.codec.ascend.storage import Storage, in_rows, operands, scale_operands
from cann_ops_tilelang.codec.ascend.windows import (
    COLUMNS,
    ROWS,
    Buffer,
    Expr,
    Register,
    Window,
    divide,
    lane_numbers,
    scatter_scales,
)
from cann_ops_tilelang.codec.quantized import Quantized, Target
from cann_ops_tilelang.runtime import Call

HEIGHTS = (1, 2, 4, 8, 16, 32, 64, 128)
"""Those of the output blocks."""
WIDTHS = (32, 64, 128, 256)

_HEADROOM = 6  # 6 * 2^6 is the largest such product in e4m3
_DEPTH = 5  # 0.5 * 2^-5 is its smallest normal number
_OUT_OF_REACH = _DEPTH + _HEADROOM + 1
"""The level of a block that must be all zeros."""
_CHANGED = 0xFF
"""The code of any other value there. It is NaN, and above every valid code."""

# A row of a tile is one register of input and two of output. Two stages of 128 such rows take 192 KiB.
_TILE_ROWS, _TILE_COLUMNS = 64, 512
_HALF = _TILE_COLUMNS // 2
_STAGES = 2
# A broadcasting load spreads a level over 32 codes. A register of scales then holds 4 rows of 16.
_SPAN = 32
_SLOTS = _TILE_COLUMNS // _SPAN
_REGISTER_ROWS = LANES // _SLOTS


def forward(call: Call, *, source: Quantized, target: Target) -> None:
    assert target.data is not None
    assert target.sf is not None
    # The input blocks divide the output blocks, so their width is a power of two as well.
    (x_height, x_width), (height, width) = source.block, target.block
    if x_height != 1 or x_width < WIDTHS[0] or height not in HEIGHTS or width not in WIDTHS:
        call.refuse(
            f"takes blocks that are {WIDTHS} columns wide, and 1 row high in the input and {HEIGHTS} in the output, "
            f"got x_block_size {source.block} and out_block_size {target.block}"
        )
    (x, x_sf, x_storage), (sf, storage) = operands(call, source), scale_operands(call, target, target.sf)
    widen_losslessly(x_storage, storage)(x, x_sf, in_rows(target.data.view(torch.uint8)), sf, call.cores)


@ascend.kernel
def widen_losslessly(source: Storage, target: Storage) -> Any:
    """The input blocks are one row high. All other sides are powers of two, and a tile holds whole output words."""
    tile_rows = max(_TILE_ROWS, target.block[ROWS])
    window = Window(target, (tile_rows, _TILE_COLUMNS))
    x_type, x_sf_type = decoders.declare(source, "x", "x_sf")
    data_type, sf_type = decoders.declare(target)
    rows, columns = data_type.shape

    @T.prim_func
    def widen_losslessly(x: x_type, x_sf: x_sf_type, data: data_type, sf: sf_type, cores: T.int32) -> None:
        with T.Kernel(cores) as core:
            reader = decoders.allocate(source, window.tile, span=_SPAN)
            levels_ub = T.alloc_shared((tile_rows * _SLOTS,), "uint16")
            data_ub = T.alloc_shared(window.tile, "uint8")
            sf_ub = T.alloc_shared(window.shape, window.dtype)
            changed_ub = T.alloc_shared((LANES,), "uint32")
            T.annotate_buffer_versions(
                {**reader.versions(_STAGES), levels_ub: 1, data_ub: _STAGES, sf_ub: _STAGES, changed_ub: 1}
            )
            with T.SimdVF():
                S.vsts(changed_ub[0], S.vdup(0, "uint32"))

            tiles = T.ceildiv(rows, tile_rows) * T.ceildiv(columns, _TILE_COLUMNS)
            for index in T.Persistent([tiles], cores, core, group_size=1, num_stages=_STAGES):
                T.assume_no_conflict(data)
                T.assume_no_conflict(sf)
                tile = decoders.locate(reader, index, rows, columns)
                decoders.fetch(reader, x, x_sf, tile)
                with T.SimdVF():
                    decoders.spread_scales(reader, tile)
                    top_exponents = _rescale(reader, tile, window, sf_ub, levels_ub)
                    S.mem_bar("VST_VLD")
                    top_codes = _recode(reader, tile, levels_ub, data_ub)
                    # The exponent of a scale that is not finite equals `_CHANGED` too.
                    _record(S.vmax(T.reinterpret(top_exponents, "uint8x256"), top_codes), changed_ub)
                _store(data_ub, data, (tile.top, tile.left, tile.height, tile.width))
                _store(sf_ub, sf, decoders.scale_region(window, tile))

            T.device_assert(changed_ub[0] == 0, "x cannot be cast losslessly: a value would change")

    return widen_losslessly


@T.macro
def _rescale(reader: Reader, tile: Tile, window: Window, sf_ub: Buffer, levels_ub: Buffer) -> Register:
    """Write the output scales and the levels. Return the largest input exponent that each lane has seen."""
    block_rows, block_columns = window.storage.block
    # A band is the registers of scales under one row of output blocks, or the one register under several.
    band_rows = max(block_rows, _REGISTER_ROWS)
    per_band = band_rows // _REGISTER_ROWS
    # The numbers of the lanes under one output block differ in just these bits.
    within = (min(block_rows, _REGISTER_ROWS) - 1) * _SLOTS + block_columns // _SPAN - 1

    lanes, exponent = lane_numbers(), S.vdup(EXPONENT, "int32")
    slots = S.vand(lanes, S.vdup(_SLOTS - 1, "uint32"))
    is_inside = S.vcmps(slots, T.uint32(T.ceildiv(tile.width, _SPAN)), op="lt")
    is_first = S.vcmps(S.vand(lanes, S.vdup(within, "uint32")), 0, op="eq")
    offsets = S.vadd(
        window.offsets(ROWS, divide(lanes, _SLOTS * block_rows)),
        window.offsets(COLUMNS, divide(slots, block_columns // _SPAN)),
    )
    zero, never = S.vdup(0, "int32"), S.vdup(2**31 - 1, "int32")
    out_of_reach = S.vdup(_OUT_OF_REACH << 4, "int32")

    peak, highest = S.alloc_var("int32"), S.alloc_var("int32")
    peak = zero
    for band in T.serial(T.ceildiv(tile.height, band_rows)):
        count = T.min(per_band, T.ceildiv(tile.height, _REGISTER_ROWS) - band * per_band) if per_band > 1 else 1
        highest = zero
        for k in T.serial(count):
            highest = S.vmax(highest, S.vand(_scale_bits(reader, band * per_band + k), exponent))
        peak = S.vmax(peak, highest)
        out_scale = S.vmaxs(S.vadds(_largest_within(highest, lanes, within), -(_HEADROOM << 23)), 0)
        place = S.vadds(offsets, T.uint32(window.offset(ROWS, band * (band_rows // block_rows))))
        scatter_scales(window, sf_ub, S.vsel(out_scale, zero, is_inside), place, is_first)

        base = S.vadds(out_scale, -(_DEPTH << 23))
        # An exponent of 0 means a scale of zero, in the input and in the output.
        lowest = S.vsel(S.vmaxs(base, 1 << 23), never, S.vcmps(out_scale, 0, op="gt"))
        for k in T.serial(count):
            scale = _scale_bits(reader, band * per_band + k)
            is_power = S.vcmp(scale, S.vand(scale, exponent), op="eq")
            level = S.vsel(S.vshrs(S.vsub(scale, base), 23 - 4), out_of_reach, S.vcmp(scale, lowest, is_power, "ge"))
            in_both_bytes = T.reinterpret(S.vmuls(level, 0x0101), "uint16x128")
            S.vsts(levels_ub[(band * per_band + k) * LANES], in_both_bytes, dist="PK_B32")
    return S.vshrs(peak, 23)


@T.macro
def _scale_bits(reader: Reader, register: Expr) -> Register:
    return T.reinterpret(S.vld(reader.scales_ub[register * LANES]), "int32x64")


@T.macro
def _largest_within(values: Register, lanes: Register, bits: int) -> Register:
    """Give each lane the largest value of the lanes whose numbers differ from its own only in `bits`."""
    if bits:
        partial = _largest_within(values, lanes, bits & (bits - 1))
        largest = S.vmax(partial, S.vselr(partial, S.vxor(lanes, S.vdup(bits & -bits, "uint32"))))
    else:
        largest = values
    return largest


@T.macro
def _code_table() -> Register:
    """Return the e4m3 code for each level and e2m1 code."""
    index = T.reinterpret(S.vci(0, "int8"), "uint8x256")
    magnitude, zero = S.vand(index, S.vdup(7, "uint8")), S.vdup(0, "uint8")
    # A factor of two is 8 codes in e4m3. In e2m1 it is 2 codes, but only 1 from 0.5 to 1.
    at_level_0 = S.vmin(S.vadds(S.vshls(magnitude, 2), 8), S.vshls(magnitude, 3))
    scaled = S.vadd(at_level_0, S.vshls(S.vshrs(index, 4), 3))
    checked = S.vsel(scaled, S.vdup(_CHANGED, "uint8"), S.vcmps(index, T.uint8(_OUT_OF_REACH << 4), op="lt"))
    return S.vor(S.vsel(zero, checked, S.vcmp(magnitude, zero, op="eq")), S.vshls(S.vshrs(index, 3), 7))


@T.macro
def _recode(reader: Reader, tile: Tile, levels_ub: Buffer, data_ub: Buffer) -> Register:
    """Write the e4m3 codes. Return the largest inside the matrix that each lane has seen."""
    table, low_nibble = _code_table(), S.vdup(0x0F, "uint8")
    top_left, top_right = S.alloc_var("uint8"), S.alloc_var("uint8")
    top_left = S.vdup(0, "uint8")
    top_right = top_left
    for row in T.serial(tile.height):
        pairs = S.vld(reader.codes_ub[row, 0])
        left, right = S.vintlv(S.vand(pairs, low_nibble), S.vshrs(pairs, 4))
        top_left = S.vmax(top_left, _look_up(table, left, levels_ub, data_ub, row, 0))
        top_right = S.vmax(top_right, _look_up(table, right, levels_ub, data_ub, row, _HALF))
    in_left, in_right = S.update_mask(tile.width, 8), S.update_mask(T.max(tile.width - _HALF, 0), 8)
    return S.vmax(top_left, S.vmax(top_right, top_right, in_right), in_left)


@T.macro
def _look_up(
    table: Register, nibbles: Register, levels_ub: Buffer, data_ub: Buffer, row: Expr, column: int
) -> Register:
    levels = S.vld(levels_ub[row * _SLOTS + column // _SPAN], "E2B_B16")
    codes = S.vselr(table, S.vor(nibbles, T.reinterpret(levels, "uint8x256")))
    S.vsts(data_ub[row, column], codes, dist="NORM_B8")
    return codes


@T.macro
def _record(found: Register, changed_ub: Buffer) -> None:
    """Make the first word of `changed_ub` non-zero, for good, if a byte of `found` is `_CHANGED`."""
    marks = S.vsel(found, S.vdup(0, "uint8"), S.vcmps(found, T.uint8(_CHANGED), op="eq"))
    S.vsts(changed_ub[0], S.vor(S.vld(changed_ub[0]), S.vcmax(T.reinterpret(marks, "uint32x64"))))


@T.macro
def _store(buffer: Buffer, tensor: Buffer, region: tuple[Expr, Expr, Expr, Expr]) -> None:
    top, left, height, width = region
    T.copy(buffer[:height, :width], tensor[top : top + height, left : left + width])
