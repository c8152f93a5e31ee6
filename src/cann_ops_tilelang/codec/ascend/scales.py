"""Between the passes of a cast: the scales and multipliers of a tile's blocks, a register of blocks at a time.

Both travel as the bits of their fp32 values. The scales go to a copy of their words in GM. The multipliers go to a
table with the slots of `peaks`, from which the second pass loads those of a step.
"""

from dataclasses import dataclass

from cann_ops_tilelang.backends.ascend.dialect import LANES
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend import e4m3_scales, peaks, stochastic
from cann_ops_tilelang.codec.ascend.decoders import EXPONENT, Tile, scale_region
from cann_ops_tilelang.codec.ascend.sources import Source, Step
from cann_ops_tilelang.codec.ascend.tiling import STAGES, STEP, Cast
from cann_ops_tilelang.codec.ascend.windows import (
    COLUMNS,
    ROWS,
    Buffer,
    Expr,
    Register,
    Window,
    divide,
    from_e4m3,
    hold_tensor_scale,
    lane_numbers,
    scatter_scales,
)
from cann_ops_tilelang.codec.formats import E4M3_SCALINGS

_NAN = 0x7FC00000
_TWO_TO_127, _TWO_TO_MINUS_127 = 0x7F000000, 0x00400000


@dataclass(frozen=True)
class Limits:
    """The run-time numbers of a rule. They apply to the bits of a block's largest magnitude."""

    least: Expr
    """A smaller magnitude counts as this one."""
    threshold: Expr
    """Below this, a power of two has the exponent field 0."""
    shift: Expr
    """Otherwise its exponent field is that of the sum with this."""


@dataclass(frozen=True)
class Tables:
    """The buffers that last for a tile. One that the cast has no use for is `None`."""

    cast: Cast
    window: Window
    peaks_ub: Buffer
    sf_ub: Buffer
    multipliers_ub: Buffer
    factors_ub: Buffer
    """The scales once more, in the form of `multipliers_ub`, for a cast that dequantizes its codes."""
    terms_ub: Buffer
    digests_ub: Buffer
    """For stochastic rounding: the sum of each slot's terms, and that of its block in the form of `multipliers_ub`."""
    importance_ub: Buffer
    """For a search: that of the tile's columns."""
    tensor_scale_ub: Buffer

    def versions(self) -> dict[Buffer, int]:
        """Return the entries for `T.annotate_buffer_versions`. Only `sf_ub` and `importance_ub` are copied."""
        stages = {self.peaks_ub: 1, self.sf_ub: STAGES, self.multipliers_ub: 1, self.factors_ub: 1}
        stages |= {self.terms_ub: 1, self.digests_ub: 1, self.importance_ub: STAGES}
        return {buffer: count for buffer, count in stages.items() if buffer is not None}


@dataclass(frozen=True)
class _Constants:
    """Registers that a loop should not fill again and again."""

    zero: Register
    nan: Register
    exponent: Register
    two_to_127: Register


@T.macro
def allocate(cast: Cast, tensor_scale: Buffer) -> Tables:
    """Allocate the buffers for a tile."""
    window = Window(cast.target, cast.tile)
    slots = cast.tile[ROWS] // cast.target.block[ROWS] * peaks.row_slots(cast)
    peaks_ub = None if cast.has_given_scales else peaks.allocate(cast)
    sf_ub = None if cast.writes == "values" else T.alloc_shared(window.shape, window.dtype)
    multipliers_ub = None if cast.writes == "scales" else T.alloc_shared((slots,), "float32")
    factors_ub = T.alloc_shared((slots,), "float32") if cast.writes == "values" else None
    terms_ub = T.alloc_shared((-(-slots // LANES) * LANES,), "uint32") if cast.has_digests else None
    digests_ub = T.alloc_shared((slots,), "float32") if cast.has_digests else None
    importance_ub = T.alloc_shared((cast.tile[COLUMNS],), "float32") if cast.rule == "searched" else None
    buffers = peaks_ub, sf_ub, multipliers_ub, factors_ub, terms_ub, digests_ub, importance_ub
    return Tables(cast, window, *buffers, hold_tensor_scale(tensor_scale))


@T.macro
def fetch(tables: Tables, sf: Buffer, tile: Tile) -> None:
    """Copy a tile's given scales into UB."""
    top, left, height, width = scale_region(tables.window, tile)
    T.copy(sf[top : top + height, left : left + width], tables.sf_ub[:height, :width])


@T.macro
def send(tables: Tables, sf: Buffer, tile: Tile) -> None:
    """Copy a tile's derived scales to GM."""
    top, left, height, width = scale_region(tables.window, tile)
    T.copy(tables.sf_ub[:height, :width], sf[top : top + height, left : left + width])


@T.macro
def derive(tables: Tables, tile: Tile, limits: Limits, source: Source) -> None:
    """Fill the tables from `peaks_ub`, or from `sf_ub` if the scales are given."""
    cast, window = tables.cast, tables.window
    height, width = cast.target.block
    row_slots, row_lanes = peaks.row_slots(cast), _row_lanes(cast)
    register_rows = LANES // row_lanes
    down, across = T.ceildiv(tile.height, height), 1 if cast.whole_rows else T.ceildiv(tile.width, width)
    padded_down, padded_across = _padded(window, ROWS, down), _padded(window, COLUMNS, across)

    constants = _constants()
    lanes = lane_numbers()
    lane_rows = divide(lanes, row_lanes)
    row_starts, row_offsets = S.vmuls(lane_rows, row_slots), window.offsets(ROWS, lane_rows)
    for band in T.serial(T.ceildiv(across, LANES)) if cast.by_column else (0,):
        j = S.vadds(lanes, T.uint32(band * LANES)) if cast.by_column else S.vand(lanes, S.vdup(row_lanes - 1, "uint32"))
        has_block, has_word = S.vcmps(j, T.uint32(across), op="lt"), S.vcmps(j, T.uint32(padded_across), op="lt")
        top_slots = S.vadd(row_starts, S.vmuls(j, peaks.block_slots(cast)))
        top_offsets = S.vadd(row_offsets, window.offsets(COLUMNS, j))
        for k in T.serial(T.ceildiv(padded_down, register_rows)):
            i = k * register_rows
            inside = S.vcmps(lane_rows, T.uint32(T.max(down - i, 0)), has_block, "lt")
            slots = S.vadds(top_slots, T.uint32(i * row_slots))
            if cast.has_given_scales:
                scale = _read(tables, S.vadds(top_offsets, T.uint32(window.offset(ROWS, i))), inside)
                multiplier = _from_given(cast, scale, constants)
            else:
                peak = peaks.gather(cast, tables.peaks_ub, tile, slots, inside)
                if cast.rule in E4M3_SCALINGS:
                    blocks = e4m3_scales.Blocks(source, tables.importance_ub, tile, slots, j, inside)
                    scale, multiplier = _from_peak_in_e4m3(tables, peak, limits, constants, blocks)
                else:
                    scale, multiplier = _from_peak(cast, peak, limits, constants)
                if cast.writes == "values":
                    _spread(cast, tables.factors_ub, scale, slots, inside)
                else:
                    offsets = S.vadds(top_offsets, T.uint32(window.offset(ROWS, i)))
                    if cast.target.packing == 1:
                        scatter_scales(window, tables.sf_ub, scale, offsets, inside)
                    else:  # the bytes of a word that have no block are zero
                        in_words = S.vcmps(lane_rows, T.uint32(padded_down - i), has_word, "lt")
                        scatter_scales(window, tables.sf_ub, S.vsel(scale, constants.zero, inside), offsets, in_words)
            if cast.writes != "scales":
                _spread(cast, tables.multipliers_ub, multiplier, slots, inside)
            if cast.has_digests:
                _spread(
                    cast,
                    tables.digests_ub,
                    stochastic.gather(cast, tables.terms_ub, tile, slots, inside),
                    slots,
                    inside,
                )


@T.macro
def load(cast: Cast, table_ub: Buffer, slot: Expr) -> Step:
    """Return a table's entry for each column of a step, in the cast's form."""
    if cast.form == "bf16":
        if cast.by_column:
            whole = S.vdintlv(_as_bf16(S.vld(table_ub[slot])), _as_bf16(S.vld(table_ub[slot + LANES])))[1]
        else:
            whole = _as_bf16(S.vld(table_ub[slot], "E2B_B32"))
        return (whole,)
    if not cast.by_column:
        spans = S.vld(table_ub[slot], "E2B_B32")
        if cast.form == "alternate" or cast.target.block[COLUMNS] % STEP == 0:
            return spans, spans
        first, second = S.vintlv(spans, spans)
    elif cast.form == "alternate":
        first, second = S.vld2(table_ub[slot], "DINTLV_B32")
    else:
        first, second = S.vld(table_ub[slot]), S.vld(table_ub[slot + LANES])
    return first, second


def _row_lanes(cast: Cast) -> int:
    """Return the lanes that a row of blocks takes with its padding: a divisor of a register, or all of one."""
    blocks = max(cast.tile[COLUMNS] // cast.target.block[COLUMNS], cast.target.packing)
    return min(1 << (blocks - 1).bit_length(), LANES)


def _padded(window: Window, axis: int, blocks: Expr) -> Expr:
    per_word = window.per_word(axis)
    return (blocks + per_word - 1) // per_word * per_word


def _as_float(bits: Register) -> Register:
    return T.reinterpret(bits, "float32x64")


def _as_bf16(bits: Register) -> Register:
    return T.reinterpret(bits, "bfloat16x128")


def _as_bits(values: Register) -> Register:
    return T.reinterpret(values, "int32x64")


@T.macro
def _constants() -> _Constants:
    zero, nan = S.vdup(0, "int32"), S.vdup(_NAN, "int32")
    exponent, two_to_127 = S.vdup(EXPONENT, "int32"), S.vdup(_TWO_TO_127, "int32")
    return _Constants(zero, nan, exponent, two_to_127)


@T.macro
def _from_peak(cast: Cast, peak: Register, limits: Limits, constants: _Constants) -> tuple[Register, Register]:
    """Return the scales and the multipliers. Both are NaN for a block that is not finite."""
    is_finite = S.vcmps(T.reinterpret(peak, "uint32x64"), EXPONENT, op="lt")
    amax = S.vmaxs(peak, limits.least)
    if cast.rule == "exact":
        largest = S.vdup(cast.target.format.largest, "float32")
        scale = _as_bits(S.vdiv(_as_float(amax), largest, precision="exact"))
    else:
        scale = S.vand(S.vadds(amax, limits.shift), constants.exponent, S.vcmps(amax, limits.threshold, op="ge"))
    if cast.writes == "scales":
        multiplier = None
    elif cast.rule == "exact":
        multiplier = S.vsel(_as_bits(S.vdiv(largest, _as_float(amax), precision="exact")), constants.nan, is_finite)
    else:
        multiplier = S.vsel(_invert_power(scale, constants), constants.nan, is_finite)
    return S.vsel(scale, constants.nan, is_finite), multiplier


@T.macro
def _from_peak_in_e4m3(
    tables: Tables, peak: Register, limits: Limits, constants: _Constants, blocks: e4m3_scales.Blocks
) -> tuple[Register, Register]:
    is_finite = S.vcmps(T.reinterpret(peak, "uint32x64"), EXPONENT, op="lt")
    factor = None if tables.tensor_scale_ub is None else S.vld(tables.tensor_scale_ub[0], "BRC_B32")
    nearest = e4m3_scales.nearest(_as_float(S.vmaxs(peak, limits.least)), tables.cast.target.format, factor)
    scale = e4m3_scales.search(nearest, factor, blocks, _reciprocal) if tables.cast.rule == "searched" else nearest
    multiplier = _reciprocal(scale if factor is None else S.vmul(scale, factor))
    return S.vsel(_as_bits(scale), constants.nan, is_finite), S.vsel(multiplier, constants.nan, is_finite)


def _read(tables: Tables, offsets: Register, inside: Register) -> Register:
    words = tables.window.whole(tables.sf_ub, "r")
    if tables.cast.target.is_fp32:
        return _as_bits(S.vgather2(words, offsets, inside))
    entries = S.vgather2(words, T.reinterpret(offsets, "uint16x128"), inside)
    return _as_bits(from_e4m3(entries)) if tables.cast.target.is_e4m3 else S.vshls(_as_bits(entries), 23)


@T.macro
def _from_given(cast: Cast, scale: Register, constants: _Constants) -> Register:
    """Return the multipliers."""
    if cast.rule == "given":
        return _reciprocal(_as_float(scale))
    power = S.vand(scale, constants.exponent)
    return S.vsel(_invert_power(power, constants), constants.nan, S.vcmps(power, EXPONENT, op="lt"))


@T.macro
def _reciprocal(scale: Register) -> Register:
    """Return the bits of `1 / scale`, rounded once."""
    # Division flushes subnormals, so the scale moves towards 1 for it.
    one = S.vdup(1.0, "float32")
    factor = S.vsel(S.vdup(4.0, "float32"), S.vdup(0.25, "float32"), S.vcmp(scale, one, op="lt"))
    quotient = S.vmul(S.vdiv(one, S.vmul(scale, factor), precision="exact"), factor)
    # A subnormal quotient has now been rounded twice. It moves by one step if it is off by more than half, 2^-150.
    remainder = S.alloc_local((1,), "float32")
    remainder[0] = one
    S.vmula(remainder[0], quotient, S.vneg(scale))
    half_step = S.vmuls(S.vmuls(scale, 2.0**-75), 2.0**-75)
    is_off = S.vcmp(S.vabs(remainder[0]), half_step, S.vcmps(scale, 2.0**126, op="gt"), "gt")
    return S.vadd(_as_bits(quotient), S.vor(S.vshrs(_as_bits(remainder[0]), 31), S.vdup(1, "int32"), is_off))


def _invert_power(power: Register, constants: _Constants) -> Register:
    return S.vmaxs(S.vsub(constants.two_to_127, power), _TWO_TO_MINUS_127)


@T.macro
def _spread(cast: Cast, table_ub: Buffer, bits: Register, slots: Register, inside: Register) -> None:
    """Write a number to all slots of its block. For bf16 it goes into both halves of each."""
    entry = _as_float(S.vor(bits, S.vshrs(bits, 16)) if cast.form == "bf16" and not cast.by_column else bits)
    S.vscatter(entry, T.access_ptr(table_ub[0], "w", extent=table_ub.shape[0]), slots, inside)
    if peaks.block_slots(cast) > 1:
        for k in T.serial(1, peaks.block_slots(cast)):
            later = S.vadds(slots, T.uint32(k))
            S.vscatter(entry, T.access_ptr(table_ub[0], "w", extent=table_ub.shape[0]), later, inside)
