"""The sigmoid of SwiGLU's gates, for a pair of vectors.

A bf16 gate has one of 65536 values, of which a layer meets a few thousand, so its sigmoid is read from a table. With
AVX2 that takes less than half the time of the exponential. AVX-512 computes twice as many lanes, and does without it.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.backends.deferred import builder

PAIR = 0, 1
Spans = list[tuple[V.Expr, V.Expr]]
"""The first column and the count of each vector."""

# The polynomial that is closest to 2^f for |f| <= 1/2, with a relative error of 1.1e-7.
_EXP2 = 0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0
_ROUNDER = 1.5 * 2.0**23 + 127  # adding it leaves the exponent field of the nearest power of two in the low bits
_LOWEST_GATE, _HIGHEST_GATE = -89.0, 87.0  # that field is then from 1 to 255, which is infinity


@dataclass(frozen=True)
class Gate:
    """One vector. The sigmoid and the SiLU are those of the clamped values, and are computed where they are used."""

    raw: V.Expr
    clamped: V.Expr
    sigmoid: Callable[[], V.Expr]
    silu: Callable[[], V.Expr]


Gates = Callable[[int], Gate]
"""Gives the first or the second vector of a pair."""

# A recorded call holds its address, so it is allocated once. Its pages cost nothing until they are filled.
_TABLE = np.empty(1 << 16, np.float32)


@functools.cache
def _table_address() -> int:
    with np.errstate(all="ignore"):
        gates = (np.arange(len(_TABLE), dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
        sigmoids = 1 / (1 + np.exp(-gates))
        # A subnormal entry would depend on whether the first caller flushes such numbers.
        _TABLE[:] = np.where(sigmoids < np.finfo(np.float32).tiny, 0, sigmoids)
    return _TABLE.ctypes.data


def table_arguments(clamp_value: float) -> tuple[int, float]:
    """Return a launch's values for `parameters`."""
    return _table_address(), 1 / (1 + math.exp(-clamp_value))


def parameters() -> tuple[V.Expr, V.Expr]:
    """Append the table's address and the clamp's sigmoid to the kernel that is being traced."""
    return builder.arg("sigmoids", T.int64()), builder.arg("highest_sigmoid", T.float32())


def of_pair(x: V.Buffer, row: V.Expr, spans: Spans, clamp_value: V.Expr, table: tuple[V.Expr, V.Expr]) -> Gates:
    """Return the gates in two spans of a row. `table` is from `parameters`."""
    if x.dtype == V.storage(torch.bfloat16) and V.lanes() < isa.AVX512.lanes:
        return lambda k: _looked_up(x, row, *spans[k], clamp_value, *table)
    return computed([V.load(x[row, column], count) for column, count in spans], clamp_value)


@T.macro
def _looked_up(
    x: V.Buffer, row: V.Expr, column: V.Expr, count: V.Expr, clamp_value: V.Expr, table: V.Expr, highest: V.Expr
) -> Gate:
    raw, gate, sigmoid = [T.alloc_local((1,), V.FLOATS) for _ in range(3)]
    sigmoid[0] = V.minimum(highest, V.gather(table, x[row, column], count))  # the sigmoid only rises
    raw[0] = V.load(x[row, column], count)
    gate[0] = V.minimum(clamp_value, raw[0])
    return Gate(raw[0], gate[0], lambda: sigmoid[0], lambda: gate[0] * sigmoid[0])


@T.macro
def computed(raw: list[V.Expr], clamp_value: V.Expr) -> Gates:
    """The exponential is a long chain, so the vectors go through it side by side. In this order a NaN passes on."""
    gates, shifted, fractions, powers = [T.alloc_local((2,), V.FLOATS) for _ in range(4)]
    for k in PAIR:
        gates[k] = V.minimum(clamp_value, raw[k])
        fractions[k] = V.maximum(V.minimum(gates[k], _HIGHEST_GATE), _LOWEST_GATE)
    for k in PAIR:
        shifted[k] = V.fma(fractions[k], -math.log2(math.e), _ROUNDER)
    for k in PAIR:
        fractions[k] = V.fma(fractions[k], -math.log2(math.e), V.splat(_ROUNDER) - shifted[k])
        powers[k] = V.splat(_EXP2[0])
    for coefficient in _EXP2[1:]:
        for k in PAIR:
            powers[k] = V.fma(powers[k], fractions[k], coefficient)
    for k in PAIR:
        powers[k] = V.fma(powers[k], V.from_bits(V.bits(shifted[k]) << 23), 1.0)
    return lambda k: Gate(raw[k], gates[k], lambda: V.splat(1.0) / powers[k], lambda: gates[k] / powers[k])
