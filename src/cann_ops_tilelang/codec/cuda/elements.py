"""From a pack of fp32 values to the bytes of its codes, and back."""

import functools

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.formats import Format, Rounding

MAGNITUDE, EXPONENT = 0x7FFFFFFF, 0x7F800000
_TWO_TO_23 = 0x4B000000


@T.macro
def encode(
    values: C.Buffer,
    multipliers: C.Buffer,
    element: Format,
    rounding: Rounding,
    uniforms: C.Buffer = None,
    may_be_nan: C.Expr = True,
) -> C.Buffer:
    """Return the codes of the products, which saturate; NaN gives 0. `values` are overwritten.

    There is one multiplier, or one for each value. `uniforms` are the numbers for stochastic rounding. Looking
    for NaN costs as much as an 8-bit conversion, and is skipped where the caller rules it out.
    """
    pack = int(values.shape[0])
    codes = T.alloc_local((-(-pack // element.per_byte),), "uint8")
    for i in T.unroll(pack):
        product = values[i] * multipliers[i % multipliers.shape[0]]
        if rounding == "floor":  # a product that has underflowed still lies below zero
            values[i] = T.Select(product == 0 and values[i] < 0, -(2.0**-126), product)
        else:
            values[i] = product
    if may_be_nan:
        for i in T.unroll(pack):
            values[i] = T.Select(T.isnan(values[i]), 0.0, values[i])
    if element.bits == 8 and rounding == "rint":
        C.move(_as_floats(codes, element)[0], values[0], pack)
    elif rounding == "rint" and pack % 8 == 0:
        _nearest_in_words(C.words(codes), values, element)
    else:
        for byte in T.unroll(codes.shape[0]):
            first = byte * element.per_byte
            low = _code(values[first], element, rounding, None if uniforms is None else uniforms[first])
            if element.bits == 8 or pack == 1:
                codes[byte] = T.cast(low, "uint8")
            else:
                high = _code(values[first + 1], element, rounding, None if uniforms is None else uniforms[first + 1])
                codes[byte] = T.cast(low | (high << 4), "uint8")
    return codes


@T.macro
def _nearest_in_words(words: C.Buffer, values: C.Buffer, element: Format) -> None:
    """Shift in a sign and then a rounded sum, from the last value to the first.

    That saves masking each sum: the bits of 2^23 that come with them add up to a constant.
    """
    surplus = sum(_TWO_TO_23 << 4 * i for i in range(8)) % 2**32
    for word in T.unroll(words.shape[0]):
        words[word] = T.uint32(0)
        for i in T.unroll(8):
            value = values[word * 8 + 7 - i]
            words[word] = (words[word] << 1 | C.bits(value) >> 31) * 8 + _nearest(value, element)
        words[word] = words[word] - T.uint32(surplus)


def _as_floats(codes: C.Buffer, element: Format) -> C.Buffer:
    """View bytes as an 8-bit type, which the hardware converts: to the nearest even value, and saturating."""
    assert element.float_dtype is not None
    return T.view(codes, dtype=C.element(element.float_dtype))


def _code(value: C.Expr, element: Format, rounding: Rounding, uniform: C.Expr) -> C.Expr:
    unsigned = _nearest(value, element) & 7 if rounding == "rint" else _directed(value, element, rounding, uniform)
    return unsigned | (C.bits(value) >> 31 << (element.bits - 1))


def _nearest(value: C.Expr, element: Format) -> C.Expr:
    """Return the bits of 2^23 plus the code of a magnitude. That fp32 sum is rounded to an integer, ties to even.

    In each binade the code is a linear function of the magnitude, and that of its own binade gives the least.
    """
    steps, largest = 2**element.mantissa, 2 ** (element.bits - 1) - 1
    lines = (
        C.fma(T.abs(value), steps / 2.0**exponent, 2.0**23 + (exponent - element.emin) * steps)
        for exponent in range(element.emin, element.emax + 1)
    )
    return C.bits(functools.reduce(T.min, lines, T.float32(2.0**23 + largest)))


@T.macro
def _directed(value: C.Expr, element: Format, rounding: Rounding, uniform: C.Expr) -> C.Expr:
    """Count the steps up to the magnitude in its binade. A count that reaches the next carries into the exponent."""
    lowest = (127 + element.emin) << 23
    magnitude = C.keep(T.min(T.abs(value), element.largest))
    binade = C.keep(T.max(C.bits(magnitude) & EXPONENT, T.uint32(lowest)))
    steps = magnitude * C.from_bits(T.uint32((254 + element.mantissa) << 23) - binade)
    rest = steps - T.floor(steps)
    if rounding == "round":
        goes_up = rest >= 0.5
    elif rounding == "floor":
        goes_up = value < 0 and rest > 0
    else:
        goes_up = uniform < rest
    return ((binade - lowest) >> (23 - element.mantissa)) + T.cast(steps, "uint32") + T.cast(goes_up, "uint32")


@T.macro
def round_stochastically(value: C.Expr, element: Format, uniform: C.Expr) -> C.Expr:
    """Return the value of the code that stochastic rounding gives."""
    code = _directed(value, element, "stochastic", uniform)
    tiny = (code << (23 - element.mantissa)) | (C.bits(value) >> 31 << 31)
    return C.from_bits(tiny) * 2.0 ** (127 - element.bias)


@T.macro
def decode(values: C.Buffer, codes: C.Buffer, first: C.Expr, element: Format) -> None:
    """Fill `values` with the unscaled values of the bytes from `first` on."""
    if element.bits == 8:
        C.move(values[0], _as_floats(codes, element)[first], values.shape[0])
    else:
        for i in T.unroll(values.shape[0]):
            code = T.cast(codes[first + i // 2], "uint32") >> T.cast(i % 2 * 4, "uint32")
            # With its fields in those of fp32, a code is off by a constant factor, subnormal or not.
            tiny = ((code & 7) << (23 - element.mantissa)) | ((code & 8) << 28)
            values[i] = C.from_bits(tiny) * 2.0 ** (127 - element.bias)


@T.macro
def widen(codes: C.Buffer, first: C.Expr, count: int, multiplier: C.Expr, source: Format, target: Format) -> C.Buffer:
    """Return `count` 4-bit codes, from the byte `first` on, as 8-bit codes of their values times a positive number.

    There are only eight magnitudes. So those are converted, and each code picks its own.
    """
    products = C.floats(8)
    for code in T.unroll(8):
        tiny = C.from_bits(T.cast(code, "uint32") << (23 - source.mantissa))
        products[code] = tiny * 2.0 ** (127 - source.bias) * multiplier
    converted = T.alloc_local((8,), "uint8")
    C.move(_as_floats(converted, target)[0], products[0], 8)
    table = C.words(converted)
    widened = T.alloc_local((-(-count // 4),), "uint32")
    for word in T.unroll(widened.shape[0]):
        byte = first + 2 * word
        picks = T.cast(codes[byte], "uint32") | (T.cast(codes[byte + 1], "uint32") << 8 if count > 2 else 0)
        signs = C.pick_bytes(T.uint32(0x8000), T.uint32(0), picks >> 3 & 0x1111)
        widened[word] = C.pick_bytes(table[0], table[1], picks) | signs
    result = T.alloc_local((count,), "uint8")
    C.move(result[0], T.view(widened, (4 * widened.shape[0],), "uint8")[0], count)
    return result
