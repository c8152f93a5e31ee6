"""Elementary functions on the dialect's vectors."""

import math

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T

_LN2_HIGH = 355 / 512  # nine bits, so that its product with an exponent is exact
_ROUNDER = 1.5 * 2.0**23  # adding it leaves the nearest integer in the low bits
_TAYLOR = [1 / math.factorial(power) for power in range(7, -1, -1)]
_UNDERFLOW = -87.0


@T.macro
def decay(x: V.Expr) -> V.Expr:
    """Return `exp(-|x|)` to about an ulp, and zero where that is near or below the smallest normal number."""
    exponent = V.from_bits(V.bits(x) | V.splat(-(2**31)))
    shifted = V.fma(exponent, 1 / math.log(2), _ROUNDER)
    whole = shifted - V.splat(_ROUNDER)
    rest = V.fma(whole, _LN2_HIGH - math.log(2), V.fma(whole, -_LN2_HIGH, exponent))
    power = V.from_bits((V.bits(shifted) + 127) << 23)
    return V.if_less(exponent, _UNDERFLOW, 0.0, _polynomial(rest, _TAYLOR) * power)


@T.macro
def sigmoid(x: V.Expr) -> tuple[V.Expr, V.Expr]:
    """Return the sigmoid and its derivative, which stays accurate where `1 - sigmoid` would cancel."""
    tail = decay(x)
    larger = V.splat(1.0) / (tail + 1.0)
    smaller = tail * larger
    return V.if_less(x, 0.0, smaller, larger), smaller * larger


def _polynomial(x: V.Expr, coefficients: list[float]) -> V.Expr:
    value = V.splat(coefficients[0])
    for coefficient in coefficients[1:]:
        value = V.fma(value, x, coefficient)
    return value
