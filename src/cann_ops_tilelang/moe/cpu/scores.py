"""The scoring functions and their derivatives, on vectors. `scoring` is known only at run time."""

import functools

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import functions
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.moe import scalars
from cann_ops_tilelang.moe.scoring import SIGMOID, SOFTMAX, SQRTSOFTPLUS


@T.macro
def scores_of(z: V.Expr, function: V.Expr, peak: V.Expr, reciprocal: V.Expr) -> V.Expr:
    """For a softmax, `peak` is the row's largest logit, and `reciprocal` that of the sum of its exponentials."""
    u = T.alloc_local((1,), V.FLOATS)
    if function == SQRTSOFTPLUS:
        tail = functions.decay(z)
        ratio = V.keep(tail / (tail + 2.0))
        u[0] = _root(V.fma(ratio, _polynomial(V.keep(ratio * ratio), scalars.LOG_SERIES), V.maximum(z, 0.0)))
    elif function == SIGMOID:
        u[0] = functions.sigmoid(z)[0]
    elif function == SOFTMAX:
        u[0] = functions.decay(z - V.splat(peak)) * V.splat(reciprocal)
    else:
        u[0] = z
    return u[0]


@T.macro
def slopes_of(u: V.Expr, function: V.Expr) -> V.Expr:
    """Return the derivatives of the scores `u`. That of a softmax is taken with its denominator held fixed."""
    slope = T.alloc_local((1,), V.FLOATS)
    if function == SQRTSOFTPLUS:
        square = V.keep(u * u)
        direct = (V.splat(1.0) - functions.decay(square)) / (u + u)
        slope[0] = V.if_less(square, scalars.SMALL_SQUARE, u * _polynomial(square, scalars.SLOPE_SERIES), direct)
    elif function == SIGMOID:
        slope[0] = u * (V.splat(1.0) - u)
    elif function == SOFTMAX:
        slope[0] = u
    else:
        slope[0] = V.splat(1.0)
    return slope[0]


@T.macro
def keys_of(values: V.Expr) -> V.Expr:
    """Do what `scalars.key_of` does."""
    size, sign = V.magnitude_bits(values), V.bits(values) >> 31
    return V.if_less(scalars.INFINITY, size, scalars.NAN_KEY, (size ^ sign) - sign)


@T.macro
def _root(x: V.Expr) -> V.Expr:
    """Return the square root to an ulp, by Newton's method from a guess at its reciprocal."""
    half = x * V.splat(-0.5)
    guess = V.from_bits(V.splat(0x5F3759DF) - (V.bits(x) >> 1))
    better = guess * V.fma(half * guess, guess, 1.5)
    best = better * V.fma(half * better, better, 1.5)
    root = x * best
    refined = V.fma(V.fma(root * V.splat(-1.0), root, x), best * V.splat(0.5), root)
    return V.if_less(V.magnitude_bits(x), scalars.INFINITY, refined, x)


def _polynomial(x: V.Expr, coefficients: list[float]) -> V.Expr:
    return functools.reduce(lambda value, coefficient: V.fma(value, x, coefficient), coefficients)
