"""Block scales: their rules, their places in a scale tensor, and their way into a vector's lanes.

A scale travels as the bits of its fp32 value, of which a packed byte is the exponent field.
"""

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.cpu.elements import EXPONENT, NAN, round_to_format
from cann_ops_tilelang.codec.cpu.variants import WHOLE_ROW, Encoding
from cann_ops_tilelang.codec.formats import E4M3, E4M3_IN_FP32, SMALLEST_E4M3, Format, Scaling

_TWO_TO_MINUS_127 = 0x00400000
_SMALLEST_NORMAL = 0x00800000


def declare(name: str, encoding: Encoding | None) -> V.Buffer:
    """Declare a scale tensor with any strides. Without an encoding it is a placeholder."""
    rows, columns, *strides = V.sizes(*(f"{name}_{size}" for size in ("rows", "columns", "pitch", "step")))
    return T.StridedTensor((rows, columns), strides, V.storage(encoding.scale_dtype) if encoding else "float32")


def tensor_scale_parameter(encoding: Encoding) -> V.Buffer:
    """Append the tensor's scale to the kernel that is being traced, if the encoding has one. Else return `None`."""
    return builder.arg("tensor_scale", T.Tensor((1,), "float32")) if encoding.has_tensor_scale else None


@T.macro
def nearest_e4m3(peak: V.Expr, element: Format, bound: V.Expr, tensor_scale: V.Buffer) -> V.Expr:
    """Return the fp32 values of the scales that the rule `e4m3` gives to finite blocks."""
    exact = V.maximum(V.from_bits(peak), bound) / V.splat(element.largest)
    relative = exact if tensor_scale is None else exact / V.splat(tensor_scale[0])
    return V.keep(V.maximum(round_to_format(V.keep(relative), E4M3), SMALLEST_E4M3))


@T.macro
def with_multipliers(scale: V.Expr, peak: V.Expr, tensor_scale: V.Buffer) -> tuple[V.Expr, V.Expr]:
    """Return what `from_maxima` does, for such scales."""
    multiplier = V.splat(1.0) / (scale if tensor_scale is None else scale * V.splat(tensor_scale[0]))
    return V.if_less(peak, EXPONENT, V.bits(scale), NAN), V.if_less(peak, EXPONENT, V.bits(multiplier), NAN)


@T.macro
def from_maxima(peak: V.Expr, element: Format, scaling: Scaling, bound: V.Expr) -> tuple[V.Expr, V.Expr]:
    """Return the scales and multipliers of blocks, from the bits of their largest magnitudes."""
    if scaling == "exact":
        amax = V.maximum(V.from_bits(peak), bound)
        scale, multiplier = V.bits(amax / V.splat(element.largest)), V.bits(V.splat(element.largest) / amax)
    else:
        if scaling == "ceil":
            scale = _round_up(V.bits(V.maximum(V.from_bits(peak), bound) * V.splat(1 / element.largest)))
        elif scaling == "mx_floor":
            scale = V.maximum((peak & EXPONENT) - (element.emax << 23), 0)
        else:
            quotient = V.bits(V.from_bits(peak) / V.splat(bound))
            smallest = _TWO_TO_MINUS_127 + 1 if scaling == "mx_ceil" else _SMALLEST_NORMAL
            scale = V.if_less(quotient, smallest, 0, _round_up(quotient))
        # Any multiplier will do for a block of zeros, and 1 keeps its tile on the faster encoder.
        multiplier = V.if_equal(peak, 0, V.float_bits(1.0), _invert_power(scale))
    return V.if_less(peak, EXPONENT, scale, NAN), V.if_less(peak, EXPONENT, multiplier, NAN)


@T.macro
def multipliers_of(scale: V.Expr, scaling: Scaling) -> V.Expr:
    """Return the multipliers for scales that the caller gave."""
    if scaling == "given":
        multiplier = V.bits(V.splat(1.0) / V.from_bits(scale))
    else:
        power = scale & EXPONENT
        multiplier = V.if_less(power, EXPONENT, _invert_power(power), NAN)
    return multiplier


def oddness(multiplier: V.Expr) -> V.Expr:
    """Return a value that is zero in the lanes that hold a power of two from 2^-95 to 2^95, and positive elsewhere."""
    moderate = V.minimum(V.maximum(multiplier & EXPONENT, (127 - 95) << 23), (127 + 95) << 23)
    return V.if_equal(multiplier, moderate, 0, 1)


@T.macro
def are_moderate(values: V.Buffer, count: V.Expr, any_significand: bool = False) -> V.Expr:
    """Tell whether `oddness` is zero for the first `count` values. The buffer holds whole vectors."""
    odd = T.alloc_local((1,), V.INTS)
    odd[0] = V.splat(0)
    for vector in T.serial(V.keep(V.ceil_div(count, V.lanes()))):
        bits = V.load(values[vector * V.lanes()], V.lanes())
        own = oddness(bits & -(1 << 23) if any_significand else bits)
        odd[0] = odd[0] | V.if_less(V.lane_indices(), count - vector * V.lanes(), own, 0)
    return V.keep(T.cast(V.has_bits(odd[0]), "int32")) == 0


def _round_up(bits: V.Expr) -> V.Expr:
    return (bits + 0x7FFFFF) & EXPONENT


def _invert_power(bits: V.Expr) -> V.Expr:
    return V.maximum(V.splat(254 << 23) - bits, _TWO_TO_MINUS_127)


def block_of(encoding: Encoding, column: V.Expr) -> V.Expr:
    """Return the number, in its row, of a column's block."""
    return 0 if encoding.width == WHOLE_ROW else V.div(column, encoding.width)


def block_count(encoding: Encoding, columns: V.Expr) -> V.Expr:
    """Return the number of blocks in a row."""
    return 1 if encoding.width == WHOLE_ROW else V.ceil_div(columns, encoding.width)


def padded(encoding: Encoding, blocks: V.Expr) -> V.Expr:
    """Round a count of blocks up to whole words."""
    return V.ceil_div(blocks, encoding.packing) * encoding.packing


def _place(sf: V.Buffer, encoding: Encoding, i: V.Expr, j: V.Expr) -> tuple[V.Expr, V.Expr]:
    """Return the word and the byte that hold the packed scale of block `(i, j)`."""
    if encoding.width == 1:
        return sf[V.div(i, encoding.packing), j], V.mod(i, encoding.packing)
    return sf[i, V.div(j, encoding.packing)], V.mod(j, encoding.packing)


@T.macro
def read(sf: V.Buffer, encoding: Encoding, i: V.Expr, j: V.Expr) -> V.Expr:
    """Return the scale of block `(i, j)`."""
    if encoding.has_e4m3_scales:
        code = T.cast(sf[i, j], "int32")
        finite = V.bits(V.from_bits((code & 0x7F) << 20) * V.from_bits(T.int32(V.float_bits(1 / E4M3_IN_FP32))))
        scale = T.if_then_else((code & 0x7F) == 0x7F, NAN, finite | (code >> 7 << 31))
    elif encoding.packing == 1:
        scale = V.bits(sf[i, j])
    else:
        byte = V.load_byte(*_place(sf, encoding, i, j))
        # The first mantissa bit turns infinity into NaN, and zero into 2^-127.
        is_special = ((byte + 1) & 0xFE) == 0 if encoding.mx else byte == 0xFF
        scale = (byte << 23) | (T.cast(is_special, "int32") << 22)
    return V.keep(scale)


@T.macro
def write(sf: V.Buffer, encoding: Encoding, i: V.Expr, j: V.Expr, scale: V.Expr) -> None:
    """Store the scale of block `(i, j)`."""
    if encoding.has_e4m3_scales:
        shifted = V.bits(V.from_bits(scale) * V.from_bits(T.int32(V.float_bits(E4M3_IN_FP32))))
        sf[i, j] = T.cast(T.min(shifted >> 20, 0x7F), "uint8")
    elif encoding.packing == 1:
        sf[i, j] = V.from_bits(scale)
    else:
        V.store_byte(*_place(sf, encoding, i, j), scale >> 23)


@T.macro
def write_run(
    sf: V.Buffer,
    encoding: Encoding,
    i: V.Expr,
    first: V.Expr,
    count: V.Expr,
    values: V.Buffer,
    start: V.Expr,
    ends_packing: V.Expr,
) -> None:
    """Store `values[start + k]` for blocks `(i, first + k)`, and the padding if they end the packed axis."""
    whole = 0
    if encoding.packing == 1 or encoding.width != 1:  # then neighbours are adjacent in row-major storage
        whole = V.keep(T.if_then_else(sf.strides[1] == 1, V.div(count, V.lanes()), 0))
        for vector in T.serial(whole):
            scale, j = V.load(values[start + vector * V.lanes()], V.lanes()), first + vector * V.lanes()
            if encoding.has_e4m3_scales:
                codes = V.minimum(V.bits(V.from_bits(scale) * V.splat(E4M3_IN_FP32)) >> 20, 0x7F)
                V.store(sf[i, j], V.low_halves(codes), V.lanes())
            elif encoding.packing == 1:
                V.store(sf[i, j], V.from_bits(scale), V.lanes())
            else:
                V.store_bytes(*_place(sf, encoding, i, j), V.high_halves(scale) >> V.halves(7), V.lanes())
    for k in T.serial(whole * V.lanes(), count):
        write(sf, encoding, i, first + k, values[start + k])
    if encoding.packing > 1 and encoding.width == 1:
        for spare, k in T.grid(T.if_then_else(ends_packing, padded(encoding, i + 1) - i - 1, 0), count):
            write(sf, encoding, i + 1 + spare, first + k, T.int32(0))
    elif encoding.packing > 1:
        for spare in T.serial(T.if_then_else(ends_packing, padded(encoding, first + count) - first - count, 0)):
            write(sf, encoding, i, first + count + spare, T.int32(0))


@T.macro
def read_run(
    sf: V.Buffer, encoding: Encoding, i: V.Expr, first: V.Expr, count: V.Expr, values: V.Buffer, start: V.Expr = 0
) -> None:
    """Fill `values[start + k]` with the scales of blocks `(i, first + k)`."""
    whole = V.keep(T.if_then_else(sf.strides[1] == 1, V.div(count, V.lanes()), 0))
    # The last vector overlaps the one before it, which is faster than a partial one.
    for vector in T.serial(T.if_then_else(whole > 0, V.ceil_div(count, V.lanes()), 0)):
        k = V.keep(T.min(vector * V.lanes(), count - V.lanes()))
        V.store(values[start + k], read_adjacent(sf, encoding, i, first + k, V.lanes()), V.lanes())
    for k in T.serial(T.if_then_else(whole > 0, 0, count)):
        values[start + k] = read(sf, encoding, i, first + k)


@T.macro
def read_adjacent(sf: V.Buffer, encoding: Encoding, i: V.Expr, j: V.Expr, count: V.Expr) -> V.Expr:
    """Return the scales of `count` blocks from `(i, j)` on. The columns of `sf` must be adjacent."""
    if encoding.has_e4m3_scales:
        # The sign fills the bits above a code.
        fields = V.keep((V.as_high_halves(V.load_bits(sf[i, j], count)) << 4) & (-(2**31) | 0x7F << 20))
        finite = V.bits(V.from_bits(fields) * V.splat(1 / E4M3_IN_FP32))
        scale = V.if_equal(fields & (0x7F << 20), 0x7F << 20, NAN, finite)
    elif encoding.packing == 1:
        scale = V.bits(V.load(sf[i, j], count))
    else:
        if encoding.width == 1:
            words = V.load(sf[V.div(i, encoding.packing), j], count)
            power = (words >> V.splat(8 * V.mod(i, encoding.packing)) << 23) & EXPONENT
        else:
            power = V.as_high_halves(V.load_bytes(*_place(sf, encoding, i, j), count) << V.halves(7)) & EXPONENT
        finite = V.maximum(power, _TWO_TO_MINUS_127) if encoding.mx else power
        scale = V.if_less(power, EXPONENT, finite, NAN)
    return scale


def spread_pair(values: V.Buffer, start: V.Expr, width: int, column: V.Expr, blocks: V.Expr) -> list[V.Expr]:
    """Return `spread_halves` for the pair of vectors at `column`."""
    if width % (2 * V.lanes()) == 0:
        return [V.keep(spread_halves(values, start, width, column, blocks))] * 2
    return [spread_halves(values, start, width, column + k, blocks) for k in (0, V.lanes())]


def spread_halves(values: V.Buffer, start: V.Expr, width: int, column: V.Expr, blocks: V.Expr) -> V.Expr:
    """Return the low halves of what `spread` gives."""
    if width % V.lanes() == 0:
        return V.halves(values[start + (0 if width == WHOLE_ROW else V.div(column, width))])
    return V.low_halves(spread(values, start, width, column, blocks))


@T.macro
def spread(values: V.Buffer, start: V.Expr, width: int, column: V.Expr, blocks: V.Expr) -> V.Expr:
    """Return, in each lane of the vector at `column`, `values[start + j]` for the block `j` that the lane is in.

    There are `blocks` blocks, and `column` is a multiple of the vector's length.
    """
    lanes = V.lanes()
    if width % lanes == 0:
        result = V.splat(values[start + (0 if width == WHOLE_ROW else V.div(column, width))])
    elif width >= lanes or 2 * width == lanes:
        j = V.keep(V.div(column, width))
        inside = T.min((j + 1) * width - column, lanes)
        result = V.if_less(
            V.lane_indices(), inside, values[start + j], values[start + V.keep(T.min(j + 1, blocks - 1))]
        )
    else:
        gathered = T.alloc_local((lanes,), "int32")
        for lane in T.serial(lanes):
            gathered[lane] = values[start + V.keep(T.min(V.div(column + lane, width), blocks - 1))]
        result = V.load(gathered[0], lanes)
    return result
