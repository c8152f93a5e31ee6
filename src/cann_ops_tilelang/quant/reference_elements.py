"""The references' conversions between values and codes, in plain PyTorch."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cann_ops_tilelang.codec import stochastic
from cann_ops_tilelang.codec.formats import E4M3, E5M2, Format, Rounding


def encode(values: Tensor, element: Format, rounding: Rounding = "rint", uniform: Tensor | float = 0) -> Tensor:
    """Return the code of each value as a uint8. Magnitudes saturate, and NaN gives 0.

    `uniform` has the random numbers for stochastic rounding.
    """
    table = magnitudes(element)
    table = table[table <= element.largest]
    values = torch.where(values.isnan(), 0, values.double()).contiguous()
    is_negative, magnitude = values.signbit(), values.abs().clamp_max(element.largest)
    below = torch.searchsorted(table, magnitude, right=True) - 1
    fraction = (magnitude - table[below]) / F.pad(table.diff(), (0, 1), value=1)[below]
    if rounding == "rint":
        goes_up = (fraction > 0.5) | ((fraction == 0.5) & (below % 2 == 1))
    elif rounding == "round":
        goes_up = fraction >= 0.5
    elif rounding == "floor":
        goes_up = is_negative & (fraction > 0)
    else:
        goes_up = uniform < fraction
    return (below + goes_up + is_negative * len(magnitudes(element))).to(torch.uint8)


def decode(data: Tensor, element: Format) -> Tensor:
    """Return the float64 values of stored codes."""
    codes = data.view(torch.uint8)
    if element.bits == 4:
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(-2)
    return torch.cat([magnitudes(element), -magnitudes(element)])[codes.int()]


@functools.cache
def magnitudes(element: Format) -> Tensor:
    """Return the value of each code without a sign."""
    fractions = 2**element.mantissa
    values = []
    for code in range(2 ** (element.bits - 1)):
        field, fraction = divmod(code, fractions)
        significand = fraction / fractions + (1 if field else 0)
        values.append(significand * 2.0 ** (field - element.bias if field else element.emin))
    if element == E4M3:
        values[0x7F] = math.nan
    if element == E5M2:
        values[0x7C:] = math.inf, math.nan, math.nan, math.nan
    return torch.tensor(values, dtype=torch.float64)


def uniform_numbers(x: Tensor, width: int) -> Tensor:
    """Return the numbers that `codec.stochastic` defines, over 2^23. An int64 product wraps, and keeps its low bits."""

    def fold(words: Tensor, shift: int) -> Tensor:
        return (words % 2**32) ^ (words % 2**32 >> shift)

    keys = (2 * torch.arange(x.numel()).view(x.shape) + 1) * stochastic.GOLDEN
    terms = fold(fold(x.float().view(torch.int32).long(), 16) * keys, 16)
    blocks = torch.arange(x.shape[1]) // width
    digests = torch.zeros_like(terms).index_add_(1, blocks, terms)[:, blocks]
    mixed = fold(fold(digests + keys, 16) * stochastic.FIRST_FACTOR, 13) * stochastic.SECOND_FACTOR
    return (mixed % 2**32 >> 32 - stochastic.NUMBER_BITS).double() / 2**stochastic.NUMBER_BITS
