"""Conversion between fp32 and the element formats, a vector at a time."""

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.formats import E4M3, Format, Rounding

EXPONENT = 0x7F800000
NAN = 0x7FC00000
_SIGN = -(2**31)


@T.macro
def cut_off(vector: V.Expr) -> V.Expr:
    """Return a vector through a variable, so that TileLang's analysis does not expand it again at each of its uses."""
    held = T.alloc_local((1,), vector.dtype)
    held[0] = vector
    return held[0]


@T.macro
def cut_product(x: V.Expr, multiplier: V.Expr, element: Format, rounding: Rounding, uniform: V.Expr) -> V.Expr:
    """Return bf16 bits whose nearest codes are those of `x * multiplier`.

    `uniform` has the numbers in [0, 1) for stochastic rounding.
    """
    value = x * multiplier
    if rounding not in ("rint", "round"):
        magnitude = cut_off(_saturated_magnitude(value, element))
        nearest, step = _nearest_magnitude(magnitude, element)
        below = cut_off(V.if_less(magnitude, nearest, nearest - step, nearest))
        if rounding == "floor":
            # A product that underflowed must still count as more than zero.
            positive = V.from_bits(V.maximum(V.bits(magnitude), V.minimum(V.magnitude_bits(x), 1)))
            chosen = V.if_less(V.bits(x), 0, V.if_less(below, positive, below + step, below), below)
        else:
            chosen = V.if_less(uniform * step, magnitude - below, below + step, below)
        value = cut_off(_with_sign(chosen, value))
    return V.cut_to_bfloat(value)


@T.macro
def round_to_format(product: V.Expr, element: Format) -> V.Expr:
    """Return the values of the codes that `"rint"` gives, but NaN for NaN."""
    return _with_sign(_nearest_magnitude(_saturated_magnitude(product, element), element)[0], product)


def smallest_normal(multiplier: V.Expr, element: Format) -> V.Expr:
    """Return what `round_bfloats` takes for a power of two, from its bits. It is in the low half."""
    return V.splat((254 + element.emin) << 7) - (multiplier >> 16)


@T.macro
def round_bfloats(x: V.Expr, smallest: V.Expr, element: Format) -> V.Expr:
    """Return the bf16 bits that `x` has after a cast and its inverse, under a power of two at which nothing saturates.

    `smallest` is the format's smallest normal value under that scale. The rounding is that of `_nearest_magnitude`,
    with the large number in the middle of its binade, so that a negative value can be added too.
    """
    binade = V.maximum(x & V.halves(EXPONENT >> 16), smallest)
    large = V.keep(V.from_bits(V.as_high_halves(binade + V.halves((23 - element.mantissa) << 7 | 0x40))))
    rounded = V.keep(V.from_bits(V.as_high_halves(x)) + large) - large
    return V.high_halves(V.bits(rounded)) | (x & V.halves(0x8000))


def bfloat_offset(multiplier: V.Expr, element: Format) -> V.Expr:
    """Return what `encode_bfloats` takes for a power of two, from its bits. It is in the low half."""
    return (multiplier >> 16) - ((254 - element.bias) << 7)


@T.macro
def encode_bfloats(x: V.Expr, offset: V.Expr, element: Format, rounding: Rounding, may_be_nan: bool) -> V.Expr:
    """Return the nearest codes of bf16 bits times a power of two, saturating. Only `"rint"` takes ties to even.

    The power must be from 2^-95 to 2^95, so that subnormal values give zero and infinite ones saturate. NaN, which
    marks a non-finite block, gives code 0.
    """
    size = x & V.halves(0x7FFF)
    # The product as a bf16 with the format's bias, so that its exponent field is 0 or less where the code is subnormal.
    largest = (V.float_bits(element.largest) >> 16) - ((127 - element.bias) << 7)
    rebiased = V.minimum(size + offset, V.halves(largest))
    # The code with eight bits of fraction. A subnormal one is the significand, shifted less far than a normal one.
    significand = (rebiased & V.halves(0x7F)) | V.halves(0x80)
    shift = V.minimum(rebiased >> V.halves(7), V.halves(1)) + V.halves(element.mantissa)
    exact = V.shift_left_or_clear(V.maximum(rebiased, significand), shift)
    sign = V.shift_right_unsigned(x & V.halves(0x8000), 8 - element.bits)
    if rounding == "rint":
        # Ties go down, but an odd code's last bit is repeated at the end of its fraction, which tips a tie up.
        rounded = (exact | (V.shift_right_unsigned(exact, 8) & V.halves(1))) + (sign | V.halves(0x7F))
    else:
        rounded = exact + (sign | V.halves(0x80))
    code = V.shift_right_unsigned(rounded, 8)
    return V.if_less(V.halves(EXPONENT >> 16), size, V.halves(0), code) if may_be_nan else code


@T.macro
def _nearest_magnitude(magnitude: V.Expr, element: Format) -> tuple[V.Expr, V.Expr]:
    """Return the nearest value of the format, and the format's step there.

    The processor does the rounding, in an addition to a number so large that its last bit is worth one step.
    """
    exponent = V.maximum(V.bits(magnitude) & EXPONENT, (element.emin + 127) << 23)
    large = V.from_bits(exponent + ((23 - element.mantissa) << 23))
    return V.keep(magnitude + large) - large, V.from_bits(exponent - (element.mantissa << 23))


def _saturated_magnitude(value: V.Expr, element: Format) -> V.Expr:
    return V.minimum(element.largest, V.from_bits(V.magnitude_bits(value)))


def _with_sign(magnitude: V.Expr, value: V.Expr) -> V.Expr:
    return V.from_bits(V.bits(magnitude) | (V.bits(value) & _SIGN))


@T.macro
def decode_bytes(codes: V.Expr, element: Format, table: V.Buffer) -> V.Expr:
    """Return the values of 8-bit codes in int16 lanes. `table` is from `alloc_byte_table`."""
    code = codes & V.halves(0x7F)
    normal = (code << V.halves(7 - element.mantissa)) + V.halves((127 - element.bias) << 7)
    finite = V.if_less(code, V.halves(8), V.lookup(table[0], codes), normal)
    magnitude = V.if_less(code, V.halves(0x7F if element == E4M3 else 0x7C), finite, normal | V.halves(EXPONENT >> 16))
    return V.from_bits(V.as_high_halves(magnitude | (codes & V.halves(0x8000))))


def lowest_values(element: Format) -> list[float]:
    """Return the values of the codes 0 to 7, among which are all subnormal ones."""
    steps = 1 << element.mantissa
    fields = [divmod(code, steps) for code in range(8)]
    return [(fraction / steps + (field > 0)) * 2.0 ** (max(field, 1) - element.bias) for field, fraction in fields]


def nibble_values(element: Format) -> list[float]:
    """Return the value of each of the sixteen 4-bit codes."""
    return [sign * magnitude for sign in (1, -1) for magnitude in lowest_values(element)]


def alloc_byte_table(element: Format) -> V.Buffer:
    """Return the table that `decode_bytes` takes."""
    return alloc_table([V.float_bits(value) >> 16 for value in lowest_values(element)], "int16")


@T.macro
def alloc_table(entries: list[int], dtype: str) -> V.Buffer:
    """Return a buffer for `V.lookup`."""
    table = T.alloc_local((len(entries),), dtype)
    for index, entry in enumerate(entries):
        table[index] = (entry ^ 0x80) - 0x80 if dtype == "int8" else entry
    return table
