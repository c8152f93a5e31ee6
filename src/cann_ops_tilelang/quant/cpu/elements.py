"""Conversion between fp32 and the element formats, a vector at a time."""

import tilelang.cpu.language as T

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.quant.formats import E4M3, Format, Rounding

EXPONENT = 0x7F800000
NAN = 0x7FC00000
_SIGN = -(2**31)


@T.macro
def _round_magnitude(magnitude: V.Expr, element: Format) -> tuple[V.Expr, V.Expr, V.Expr]:
    """Round to nearest, ties to even. Return the code, with other bits above it, its value, and the format's step.

    The processor does the rounding, in an addition to a number so large that its last bit is worth one step. The sum
    then ends in the count of steps, which is the code's mantissa and its implied leading bit. The rest of the code is
    the exponent, whose bias is put into the large number beforehand; being even, it moves no tie.
    """
    shift = 23 - element.mantissa
    lowest = element.emin + 127
    exponent = V.maximum(V.bits(magnitude) & EXPONENT, lowest << 23)
    large = V.from_bits(exponent + ((shift << 23) + (-(lowest << element.mantissa)) % 256))
    total = V.keep(magnitude + large)
    return V.bits(total) + (exponent >> shift), total - large, V.from_bits(exponent - (element.mantissa << 23))


@T.macro
def _scale(x: V.Expr, multiplier: V.Expr, element: Format) -> tuple[V.Expr, V.Expr]:
    """Return the bits of the product and its saturated magnitude. NaN, which marks a non-finite block, becomes +0."""
    product = x * multiplier
    scaled = V.if_equal(product, product, product, 0.0)
    return V.bits(scaled), V.minimum(V.from_bits(V.magnitude_bits(scaled)), element.largest)


@T.macro
def _uniform(position: V.Expr) -> V.Expr:
    """Return the number in [0, 1) that stochastic rounding uses for each element from `position` on."""
    seed = V.splat(position + 0x9E3779B9) + V.lane_indices()
    first = seed ^ (seed << 13)
    second = first ^ V.shift_right_unsigned(first, 17)
    return V.to_floats((second ^ (second << 5)) & 0x7FFFFF) * V.splat(2.0**-23)


@T.macro
def encode(x: V.Expr, multiplier: V.Expr, element: Format, rounding: Rounding, position: V.Expr) -> V.Expr:
    """Return the codes of `x * multiplier`. `position` is the first element's index in the whole matrix."""
    scaled, exact = _scale(x, multiplier, element)
    if rounding == "round":
        # A tie ends in a zero bit. Setting it tips the tie away from zero, and moves nothing else across one.
        magnitude = V.from_bits(V.bits(exact) | 1)
    elif rounding == "floor":
        # A product that underflowed must still count as more than zero.
        magnitude = V.from_bits(V.maximum(V.bits(exact), V.minimum(V.magnitude_bits(x), 1)))
    else:
        magnitude = exact
    nearest, value, step = _round_magnitude(magnitude, element)

    if rounding == "floor":
        up, down = V.if_less(value, magnitude, 1, 0), V.if_less(magnitude, value, -1, 0)
        code = nearest + V.if_less(scaled, 0, up, down)
    elif rounding == "stochastic":
        below = V.if_less(magnitude, value, value - step, value)
        code = (
            nearest + V.if_less(magnitude, value, -1, 0) + V.if_less(_uniform(position) * step, magnitude - below, 1, 0)
        )
    else:
        code = nearest
    sign = 1 << (element.bits - 1)
    return (code & (sign - 1)) | ((scaled >> (32 - element.bits)) & sign)


@T.macro
def round_to_format(x: V.Expr, multiplier: V.Expr, element: Format) -> V.Expr:
    """Return the values of the codes that `encode` gives with `"rint"`."""
    scaled, magnitude = _scale(x, multiplier, element)
    return V.from_bits(V.bits(_round_magnitude(magnitude, element)[1]) | (scaled & _SIGN))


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
