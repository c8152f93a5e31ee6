"""The scalar arithmetic that the kernels of all back ends share."""

import math
from typing import Any, TypeAlias

from cann_ops_tilelang.backends.deferred import Language

Expr: TypeAlias = Any

T: Any = Language("tilelang.language.common")

MASKED, RANDOM, FIXED, RANKED = range(4)
"""The ways in which a token is routed."""

STRUCK = -(2**31)
"""The key of an expert that cannot be chosen."""
NAN_KEY = 2**31 - 1
INFINITY = 0x7F800000

LOG_SERIES = [2 / power for power in range(15, 0, -2)]
"""From the highest power down. Times `s = x / (2 + x)`, their polynomial in `s²` is `log(1 + x)`, for x up to 1."""
SLOPE_SERIES = [(-1) ** power / (2 * math.factorial(power + 1)) for power in range(7, -1, -1)]
"""Likewise: times `u`, their polynomial in `u²` is `(1 - exp(-u²)) / 2u`, which cancels below `SMALL_SQUARE`."""
SMALL_SQUARE = 0.5

WEIGHT_STREAM = 64
"""A random weight has the hash of its slot plus this."""
RANK_FACTOR, MIXING = 0x9E3779B1, ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
"""The shifts and factors are MurmurHash3's."""


def keep(value: Expr) -> Expr:
    """Compute a value here and once. TileLang would copy a plain variable into each use."""
    return T.alloc_var(value.dtype, value)[0]


def key_of(value: Expr) -> Expr:
    """Return an int32 that orders as `torch.sort` does: both zeros alike, and NaN above infinity."""
    bits = keep(T.reinterpret(keep(value), "int32"))
    size = bits & NAN_KEY
    return keep(T.Select(size > INFINITY, NAN_KEY, T.Select(bits < 0, -size, size)))


def value_of(key: Expr) -> Expr:
    """Undo `key_of`."""
    return T.reinterpret(keep(T.Select(key < 0, -key | STRUCK, key)), "float32")


def _hash(ep_rank: Expr, token: Expr, slot: Expr) -> Expr:
    state = T.cast(ep_rank, "uint32") * T.uint32(RANK_FACTOR)
    for term in (token, slot + 1):
        state = keep(state + T.cast(term, "uint32"))
        for shift, factor in MIXING:
            state = keep((state ^ (state >> shift)) * T.uint32(factor))
    return state


def _draw(ep_rank: Expr, token: Expr, slot: Expr, choices: Expr) -> Expr:
    return keep(T.cast(T.truncmod(_hash(ep_rank, token, slot), T.cast(choices - slot, "uint32")), "int32"))


@T.macro
def random_expert(rank: Expr, row: Expr, own_slot: Expr, choices: Expr) -> Expr:
    """Each slot draws among the experts that the earlier ones have left, and then steps over theirs."""
    drawn = T.alloc_var("int32", _draw(rank, row, own_slot, choices))
    for back in T.serial(own_slot):
        drawn += T.Select(drawn >= _draw(rank, row, own_slot - 1 - back, choices), 1, 0)
    return drawn


def random_weight(ep_rank: Expr, token: Expr, slot: Expr) -> Expr:
    """Return a number above 0 and up to 1."""
    return T.cast(T.cast(_hash(ep_rank, token, slot + WEIGHT_STREAM) >> 8, "int32") + 1, "float32") / 2.0**24
