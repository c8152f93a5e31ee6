"""From a step of scaled values to its codes, and back to the values of those.

A block that is not finite has a multiplier of NaN, and must get code 0. Only the conversion to e2m1 does that by
itself, and only it saturates. Throughout, `zero` is a register of bf16 zeros.
"""

from cann_ops_tilelang.backends.ascend.dialect import HALVES, LANES, Pair
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend.decoders import EXPONENT
from cann_ops_tilelang.codec.ascend.sources import Step, widen
from cann_ops_tilelang.codec.ascend.tiling import Cast
from cann_ops_tilelang.codec.ascend.windows import Buffer, Expr, Register
from cann_ops_tilelang.codec.formats import E1M2, E2M1, E4M3, E5M2, Format, Rounding

_DTYPES = {E4M3: "float8_e4m3fn", E5M2: "float8_e5m2", E2M1: "float4_e2m1fn"}
# After `round_stochastically` the values are exact.
_MODES = {"rint": "ROUND_R", "round": "ROUND_A", "floor": "ROUND_F", "stochastic": "ROUND_R"}


@T.macro
def finite_lanes(cast: Cast, multipliers: Step) -> tuple[Register, Register]:
    """Return the masks of `scale`: the lanes of finite blocks, or `None` where NaN is dealt with later."""
    takes_nan = cast.writes == "values" or (cast.target.format == E2M1 and cast.rounding != "stochastic")
    if takes_nan or cast.has_given_scales:
        return None, None
    first = S.vcmp(multipliers[0], multipliers[0], op="eq")
    second = first if multipliers[-1] is multipliers[0] else S.vcmp(multipliers[1], multipliers[1], op="eq")
    return first, second


@T.macro
def scale(cast: Cast, values: Step, multipliers: Step, finite: tuple[Register, Register]) -> Step:
    """Multiply a step, and make it fit for conversion."""
    first = _multiply(values[0], multipliers[0], finite[0], cast.rounding)
    if cast.form == "bf16":
        whole = _clamp(cast, first) if cast.must_clamp else first
        return (whole,)
    second = _multiply(values[1], multipliers[1], finite[1], cast.rounding)
    if not cast.must_clamp:
        return first, second
    # The upper 16 bits of both registers are clamped at once. The lower are too little to reach another code.
    lower, upper = _split((first, second))
    clamped = T.reinterpret(_clamp(cast, T.reinterpret(upper, "bfloat16x128")), "uint16x128")
    joined = S.vintlv(lower, clamped)
    return _floats(joined[0]), _floats(joined[1])


@T.macro
def store_codes(cast: Cast, codes_ub: Buffer, row: Expr, column: Expr, step: Step, zero: Register) -> None:
    """Write the codes of a scaled step."""
    element, rounding = cast.target.format, cast.rounding
    if element == E2M1:
        whole = step[0] if cast.form == "bf16" else _to_odd_bf16(step)
        _store(codes_ub, row, column // 2, _convert(whole, element, rounding))
    elif element == E1M2:
        even, odd = S.vdintlv(step[0], step[1])
        _store(codes_ub, row, column // 2, S.vor(_e1m2(even, rounding), S.vshls(_e1m2(odd, rounding), 4)))
    elif cast.form == "alternate":
        even = T.reinterpret(_convert(step[0], element, rounding, part=0), "uint8x256")
        odd = T.reinterpret(_convert(step[1], element, rounding, part=2), "uint8x256")
        S.vsts(codes_ub[row, column], S.vor(even, odd), dist="PK_B16")
    else:
        halves = widen(step[0], zero) if cast.form == "bf16" else step
        for half in HALVES:
            _store(codes_ub, row, column + half * LANES, _convert(halves[half], element, rounding))


@T.macro
def store_values(
    cast: Cast, values_ub: Buffer, row: Expr, column: Expr, step: Step, scales: Step, zero: Register
) -> None:
    """Write what the codes of a scaled step dequantize to."""
    element = cast.target.format
    if cast.form == "bf16":
        S.vsts(values_ub[row, column], S.vmul(_nearest_bf16(step[0], element, zero), scales[0]), dist="NORM_B16")
    else:
        rounded = _nearest(step, element, zero)
        for half in HALVES:
            values, start = S.vmul(rounded[half], scales[half]), column + half * LANES
            if cast.is_16_bit:  # saturation would lose NaN and infinity
                S.vsts(values_ub[row, start], S.vcvt(values, str(values_ub.dtype), sat=False), dist="PK_B32")
            else:
                S.vsts(values_ub[row, start], values)


@T.macro
def round_stochastically(values: Register, element: Format, numbers: Register) -> Register:
    """Move fp32 values to one of their two neighbours in the format. `numbers` are random, below 2^23, as fp32."""
    absolute = S.vabs(values)
    magnitude = S.vmins(absolute, element.largest)
    power = S.vmaxs(S.vand(_bits(magnitude), S.vdup(EXPONENT, "uint32")), (element.emin + 127) << 23)
    step = S.vmuls(_floats(power), 2.0**-element.mantissa)
    steps = S.vmul(magnitude, _floats(S.vsub(S.vdup(254 << 23, "uint32"), _bits(step))))
    below = S.vcvt(S.vcvt(steps, "int32", round="ROUND_Z"), "float32")
    goes_up = S.vcmp(numbers, S.vmuls(S.vsub(steps, below), 2.0**23), op="lt")
    chosen = S.vmul(S.vsel(S.vadds(below, 1.0), below, goes_up), step)
    return _floats(S.vor(_bits(chosen), S.vxor(_bits(values), _bits(absolute))))


@T.macro
def _multiply(values: Register, multipliers: Register, finite: Register, rounding: Rounding) -> Register:
    product = S.vmul(values, multipliers, finite)
    # A negative product that underflowed must not floor to -0. Its value is itself too small for any other code.
    return S.vsel(values, product, S.vcmps(product, 0.0, finite, "eq")) if rounding == "floor" else product


@T.macro
def _clamp(cast: Cast, values: Register) -> Register:
    """Saturate bf16 values. Under given scales any of them may be NaN, which becomes zero."""
    largest = cast.target.format.largest
    is_number = S.vcmp(values, values, op="eq") if cast.has_given_scales else None
    return S.vmaxs(S.vmins(values, largest), -largest, is_number)


@T.macro
def _nearest(halves: Pair, element: Format, zero: Register) -> Pair:
    if element == E2M1:
        first, second = widen(_nearest_bf16(_to_odd_bf16(halves), element, zero), zero)
    else:
        first = S.vcvt(_convert(halves[0], element, "rint"), "float32")
        second = S.vcvt(_convert(halves[1], element, "rint"), "float32")
    return first, second


@T.macro
def _nearest_bf16(values: Register, element: Format, zero: Register) -> Register:
    if element == E2M1:
        return S.vcvt(_convert(values, element, "rint"), "bfloat16")
    return T.reinterpret(_split(_nearest(widen(values, zero), element, zero))[1], "bfloat16x128")


def _bits(values: Register) -> Register:
    return T.reinterpret(values, "uint32x64")


def _floats(bits: Register) -> Register:
    return T.reinterpret(bits, "float32x64")


def _convert(values: Register, element: Format, rounding: Rounding, part: int = 0) -> Register:
    return S.vcvt(values, _DTYPES[element], round=_MODES[rounding], part=part)


def _split(halves: Pair) -> Pair:
    """Return the lower and the upper 16 bits of a step of fp32."""
    return S.vdintlv(T.reinterpret(halves[0], "uint16x128"), T.reinterpret(halves[1], "uint16x128"))


def _to_odd_bf16(halves: Pair) -> Register:
    """e2m1 converts only from bf16. A last bit that records an inexact value keeps the two roundings as good as one."""
    lower, upper = _split(halves)
    return T.reinterpret(S.vor(upper, S.vmins(lower, 1)), "bfloat16x128")


@T.macro
def _e1m2(values: Register, rounding: Rounding) -> Register:
    """The hardware has no such conversion, but the format's values are evenly spaced, so a code is an integer."""
    steps = S.vcvt(S.vmuls(values, 2.0**E1M2.mantissa), "int32", round=_MODES[rounding])
    sign = S.vshls(S.vshrs(_bits(values), 31), 3)
    return S.vor(_bits(S.vmins(S.vabs(steps), 7)), sign)


@T.macro
def _store(codes_ub: Buffer, row: Expr, start: Expr, codes: Register) -> None:
    """Write the first byte of each 32-bit lane."""
    S.vsts(codes_ub[row, start], T.reinterpret(codes, "uint8x256"), dist="PK4_B32")
