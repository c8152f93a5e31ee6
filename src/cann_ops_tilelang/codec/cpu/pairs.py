"""Conversion between bf16 and the element formats, a pair of vectors at a time.

Part of the work is then done in int8 lanes, and rare values are left to `elements`, which together halves the cost.
"""

from collections.abc import Callable, Sequence

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import elements
from cann_ops_tilelang.codec.formats import E2M1, E4M3, Format, Rounding

Pair = Sequence[V.Expr]

# The ties of e2m1, in quarters of a binade. They count from 0.375, so that all but the first fit a table of sixteen.
_E2M1_TIES = (-2, 4, 7, 9, 11, 13, 15)


@T.macro
def sweep(
    extent: V.Expr, may_pair: V.Expr, paired: Callable[[V.Expr], V.Expr], single: Callable[[V.Expr, V.Expr], None]
) -> None:
    """Loop over `extent` elements.

    The macro `paired(offset)` takes a pair and tells whether it declined, and `single(offset, count)` takes the rest.
    """
    lanes, done = V.lanes(), 0
    if may_pair is not False:
        pairs = V.keep(T.if_then_else(may_pair, V.div(extent, 2 * lanes), 0))
        for pair in T.serial(pairs):
            has_declined = paired(pair * (2 * lanes))
            if has_declined:
                for half in T.serial(2):
                    single((2 * pair + half) * lanes, lanes)
        done = pairs * (2 * lanes)
    for offset, count in V.vectors(V.keep(extent - done)):
        single(done + offset, count)


def can_encode(element: Format) -> bool:
    """Tell whether `encode` takes a format."""
    return element.bits == 8 or element == E2M1


def alloc_encoding_table(element: Format) -> V.Buffer:
    """Return the table that `encode` takes. Only e2m1 has one."""
    codes = [sum(index >= tie for tie in _E2M1_TIES[1:]) for index in range(16)]
    return elements.alloc_table(codes, "int8") if element == E2M1 else None


def addend(element: Format, rounding: Rounding) -> int:
    """Return what `encode` needs added to each offset: half a step, less one if ties do not all go up."""
    return (64 if element == E2M1 else 64 >> element.mantissa) - (rounding != "round")


def encode(
    x: Pair, offsets: Pair, element: Format, rounding: Rounding, may_be_nan: bool, table: V.Buffer, may_tie: bool = True
) -> tuple[V.Expr, V.Expr]:
    """Return what `elements.encode_bfloats` gives, and whether any lane may be wrong.

    Without `may_tie`, the caller knows that no value lies halfway between two normal codes.
    """
    is_to_even = rounding == "rint" and may_tie
    signs = V.pack(*x)
    if element == E2M1:
        steps = _steps(x, offsets, 5, 6, is_to_even)
        index = V.minimum(steps, V.octets(15))
        magnitudes = V.lookup(table[0], index) - V.if_less(
            V.octets(_E2M1_TIES[0] - 1), index, V.octets(-1), V.octets(0)
        )
        codes, doubts = magnitudes | V.if_less(signs, V.octets(0), V.octets(8), V.octets(0)), []
    else:
        dropped, normal = 7 - element.mantissa, 1 << element.mantissa
        steps = _steps(x, offsets, dropped, dropped, is_to_even)
        largest = (V.float_bits(element.largest) >> 16 + dropped) - (127 - element.bias) * normal
        codes = V.minimum(V.maximum(steps, V.octets(0)), V.octets(largest)) | (signs & V.octets(0x80))
        # Negative where a code is subnormal: below the normal ones, but not so far that it is zero.
        doubts = [(steps - V.octets(normal)) & (V.octets(-element.mantissa * normal - 1) - steps)]
    if may_be_nan:
        doubts.append(V.maximum(steps, V.octets(0)) + V.octets(1))  # NaN is among the values that saturate
    return codes, bool(doubts) and V.has_negative(doubts[0] | doubts[-1])


def _steps(x: Pair, offsets: Pair, dropped: int, parity: int, is_to_even: bool) -> V.Expr:
    """Return the rebiased magnitudes without their last bits. For ties to even, bit `parity` is first added to them."""
    sums = [(bits & V.halves(0x7FFF)) + offset for bits, offset in zip(x, offsets, strict=True)]
    if is_to_even:
        sums = [each + ((bits >> V.halves(parity)) & V.halves(1)) for each, bits in zip(sums, x, strict=True)]
    return V.keep(V.pack(*(each >> V.halves(dropped) for each in sums)))


def alloc_decoding_tables(element: Format) -> list[V.Buffer]:
    """Return the tables that `decode` takes: for 4-bit codes, the low and the high bytes of their bf16 values."""
    if element.bits == 8:
        return []
    values = [V.float_bits(value) for value in elements.nibble_values(element)]
    return [elements.alloc_table([value >> shift & 0xFF for value in values], "int8") for shift in (16, 24)]


def decoding_offset(scale: V.Expr, element: Format) -> V.Expr:
    """Return what `decode` takes for a power of two, from its bits. It is in the low half."""
    return (scale >> 16) - ((element.bias if element.bits == 8 else 127) << 7)


def rounded_offset(scale: V.Expr, significand: float) -> V.Expr:
    """Return the offset that takes the e2m1 values with this significand to their products with a scale, in bf16."""
    product = V.keep(V.bits(V.from_bits(scale) * V.splat(significand)))
    return ((product + 0x7FFF + (product >> 16 & 1)) >> 16) - (V.float_bits(significand) >> 16)


def decode(
    at: Callable[[int], V.Expr], offsets: Pair, element: Format, tables: Sequence[V.Buffer], odd_offsets: Pair = ()
) -> tuple[Pair, V.Expr]:
    """Return the bf16 bits of codes times powers of two, and whether any lane may be wrong.

    `at(k)` is the byte with the pair's `k`th code. The powers must be from 2^-95 to 2^95. With
    `odd_offsets`, for the e2m1 values that are 1.5 times a power of two, both are from `rounded_offset`.
    """
    lanes = V.lanes()
    if element.bits == 4:
        codes = V.keep(V.load_nibble_pair(at(0), 2 * lanes))
        values, is_doubtful = V.unpack(*(V.lookup(table[0], codes) for table in tables)), False
    else:
        shift = 7 - element.mantissa
        values = [(V.load_bits(at(k), lanes) << V.halves(shift)) & V.halves(0x8000 | 0x7F << shift) for k in (0, lanes)]
        size = V.keep(V.load_unordered(at(0)) & V.octets(0x7F))
        subnormal = (V.octets(0) - size) & (size - V.octets(1 << element.mantissa))
        is_doubtful = V.has_negative(subnormal | (size + V.octets(1 if element == E4M3 else 4)))
    zero, values = V.halves(0), list(map(V.keep, values))
    if odd_offsets:
        offsets = [V.if_equal(values[k] & V.halves(0x40), zero, offsets[k], odd_offsets[k]) for k in (0, 1)]
    return [
        value + V.if_equal(value + value, zero, zero, offset) for value, offset in zip(values, offsets, strict=True)
    ], is_doubtful
