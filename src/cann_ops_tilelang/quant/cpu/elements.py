"""Conversion between fp32 and the element formats, a vector at a time."""

import tilelang.cpu.language as T

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.quant.formats import E4M3, Format, Rounding

EXPONENT = 0x7F800000
NAN = 0x7FC00000
_SIGN = -(2**31)


@T.macro
def encode(x: V.Expr, multiplier: V.Expr, element: Format, rounding: Rounding, position: V.Expr) -> V.Expr:
    """Return the codes of `x * multiplier`. `position` is the first element's index in the whole matrix."""
    product = x * multiplier
    if rounding == "rint":
        codes = _nearest_codes(product, element)
    elif rounding == "round":
        # A tie ends in a zero bit. Setting it tips the tie away from zero, and moves nothing else across one.
        codes = _nearest_codes(V.from_bits(V.bits(product) | 1), element)
    else:
        magnitude = _saturated_magnitude(product, element)
        nearest, step = _nearest_magnitude(magnitude, element)
        below = V.if_less(magnitude, nearest, nearest - step, nearest)
        if rounding == "floor":
            # A product that underflowed must still count as more than zero.
            positive = V.from_bits(V.maximum(V.bits(magnitude), V.minimum(V.magnitude_bits(x), 1)))
            chosen = V.if_less(V.bits(x), 0, V.if_less(below, positive, below + step, below), below)
        else:
            chosen = V.if_less(_uniform(position) * step, magnitude - below, below + step, below)
        codes = _nearest_codes(_with_sign(chosen, product), element)
    return codes


@T.macro
def round_to_format(product: V.Expr, element: Format) -> V.Expr:
    """Return the values of the codes that `encode` gives with `"rint"`, but NaN for NaN."""
    return _with_sign(_nearest_magnitude(_saturated_magnitude(product, element), element)[0], product)


@T.macro
def _nearest_codes(value: V.Expr, element: Format) -> V.Expr:
    """Round to nearest, ties to even, and saturate. NaN, which marks a non-finite block, gives code 0.

    The processor does the rounding, in an addition to a number so large that its last bit is worth one of the format's
    steps. The sum then ends in the count of steps, which is the code's mantissa and its implied leading bit. All else
    needs only the sign and the exponent, and so runs in 16-bit lanes.
    """
    lowest = V.halves((element.emin + 127) << 7)
    top = V.high_halves(V.bits(value))
    size = top & V.halves(0x7FFF)
    exponent = V.maximum(top & V.halves(EXPONENT >> 16), lowest)
    large = (exponent + V.halves((23 - element.mantissa) << 7)) | (top & V.halves(0x8000))
    # Past the format's range `large` may overflow, so the count is masked to keep the code above the largest.
    steps = V.low_halves(V.bits(value + V.from_bits(V.as_high_halves(large)))) & V.halves(0x1F)
    code = V.minimum(V.shift_right_unsigned(exponent - lowest, 7 - element.mantissa) + steps, _largest_code(element))
    sign = V.shift_right_unsigned(top, 16 - element.bits) & V.halves(1 << (element.bits - 1))
    return V.if_less(V.halves(EXPONENT >> 16), size, V.halves(0), code | sign)


def _largest_code(element: Format) -> V.Expr:
    steps = round(element.largest * 2 ** (element.mantissa - element.emax))
    return V.halves(((element.emax - element.emin) << element.mantissa) + steps)


@T.macro
def _nearest_magnitude(magnitude: V.Expr, element: Format) -> tuple[V.Expr, V.Expr]:
    """Return the nearest value of the format, found as in `_nearest_codes`, and the format's step there."""
    exponent = V.maximum(V.bits(magnitude) & EXPONENT, (element.emin + 127) << 23)
    large = V.from_bits(exponent + ((23 - element.mantissa) << 23))
    return V.keep(magnitude + large) - large, V.from_bits(exponent - (element.mantissa << 23))


def _saturated_magnitude(value: V.Expr, element: Format) -> V.Expr:
    return V.minimum(element.largest, V.from_bits(V.magnitude_bits(value)))


def _with_sign(magnitude: V.Expr, value: V.Expr) -> V.Expr:
    return V.from_bits(V.bits(magnitude) | (V.bits(value) & _SIGN))


@T.macro
def _uniform(position: V.Expr) -> V.Expr:
    """Return the number in [0, 1) that stochastic rounding uses for each element from `position` on."""
    seed = V.splat(position + 0x9E3779B9) + V.lane_indices()
    first = seed ^ (seed << 13)
    second = first ^ V.shift_right_unsigned(first, 17)
    return V.to_floats((second ^ (second << 5)) & 0x7FFFFF) * V.splat(2.0**-23)


@T.macro
def decode_bytes(codes: V.Expr, element: Format) -> V.Expr:
    """Return the values of 8-bit codes, with no arithmetic on subnormal numbers, which is slow."""
    code = codes & 0x7F
    normal = V.from_bits((code << (23 - element.mantissa)) + ((127 - element.bias) << 23))
    # Read as normal, a subnormal code comes out halfway between its value and the smallest normal one.
    finite = V.bits(V.minimum(normal, V.fma(normal, 2.0, -(2.0**element.emin))))
    magnitude = V.if_less(code, 0x7F if element == E4M3 else 0x7C, finite, finite | EXPONENT)
    return V.from_bits(magnitude | ((codes << 24) & _SIGN))


def nibble_values(element: Format) -> list[float]:
    """Return the value of each of the sixteen 4-bit codes."""
    steps = 1 << element.mantissa
    fields = [divmod(code, steps) for code in range(8)]
    magnitudes = [
        (fraction / steps + (field > 0)) * 2.0 ** (max(field, 1) - element.bias) for field, fraction in fields
    ]
    return magnitudes + [-magnitude for magnitude in magnitudes]


@T.macro
def alloc_table(entries: list[int]) -> V.Buffer:
    """Return sixteen integers in a buffer, for `V.lookup`."""
    table = T.alloc_local((16,), "int32")
    for index, entry in enumerate(entries):
        table[index] = entry
    return table
