"""The scoring functions and their derivatives. Which one applies is known only at run time."""

import functools

from cann_ops_tilelang.moe import scalars
from cann_ops_tilelang.moe.scalars import Expr, T, keep
from cann_ops_tilelang.moe.scoring import SIGMOID, SOFTMAX, SQRTSOFTPLUS


@T.macro
def score_of(z: Expr, function: Expr, peak: Expr, reciprocal: Expr) -> Expr:
    """For a softmax, `peak` is the row's largest logit, and `reciprocal` that of the sum of its exponentials."""
    u = T.alloc_var("float32", z)
    if function == SOFTMAX:
        u = T.exp(z - peak) * reciprocal
    elif function <= SQRTSOFTPLUS:
        tail = keep(T.exp(-T.abs(z)))
        if function == SIGMOID:
            u = T.Select(z < 0, tail, 1.0) / (1.0 + tail)
        else:
            ratio = keep(tail / (2.0 + tail))
            u = T.sqrt(T.max(z, 0.0) + ratio * _polynomial(keep(ratio * ratio), scalars.LOG_SERIES))
    return u


@T.macro
def slope_of(u: Expr, function: Expr) -> Expr:
    """Return the derivative of the score `u`. That of a softmax is taken with its denominator held fixed."""
    slope = T.alloc_var("float32", T.Select(function == SIGMOID, u * (1.0 - u), T.Select(function == SOFTMAX, u, 1.0)))
    if function == SQRTSOFTPLUS:
        square = keep(u * u)
        if square < scalars.SMALL_SQUARE:
            slope = u * _polynomial(square, scalars.SLOPE_SERIES)
        else:
            slope = (1.0 - T.exp(-square)) / (u + u)
    return slope


def _polynomial(x: Expr, coefficients: list[float]) -> Expr:
    return functools.reduce(lambda value, coefficient: keep(value * x + coefficient), coefficients)
