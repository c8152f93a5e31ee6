"""Values to quantize."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.evaluation.case import DTYPES, NamedMatrix

Fill = str | NamedMatrix


def values(shape: Sequence[int], dtype: str, fill: Fill) -> Tensor:
    """Return real values, or random ones of one of these kinds.

    - `normal`: standard normal deviates.
    - `wide`: rows of any size that the dtype holds, subnormals included, whose elements span 2^20, so that they reach
      every code. A third have few significant bits, which makes rounding ties.
    - `graded`: `normal` times a power of two from 2^-20 to 2^12 for each 16 columns, which spans e4m3's scales.
    - `special`: `normal` with zero regions, negative zeros, the largest values, and a few NaNs and infinities.
    """
    if isinstance(fill, NamedMatrix):
        return fill.tensor.to(DTYPES[dtype], copy=True)
    if fill == "normal" or not math.prod(shape):
        return torch.randn(tuple(shape), dtype=DTYPES[dtype])
    limits = torch.finfo(DTYPES[dtype])
    x = torch.randn(tuple(shape), dtype=torch.float64)
    if fill == "graded":
        exponents = torch.randint(-20, 13, (*shape[:-1], -(-shape[-1] // 16))).repeat_interleave(16, -1)
        return (x * torch.exp2(exponents[..., : shape[-1]])).to(DTYPES[dtype])
    if fill == "wide":
        x = torch.where(torch.rand(x.shape) < 1 / 3, (8 * x).round() / 8, x)
        lowest, highest = math.frexp(limits.smallest_normal)[1], math.frexp(limits.max)[1]
        exponents = torch.randint(lowest - 4, highest, (*shape[:-1], 1)) - torch.randint(0, 20, x.shape)
        return (x * torch.exp2(exponents.double())).clamp(limits.min, limits.max).to(DTYPES[dtype])
    rows = x.view(-1, shape[-1])
    rows[: max(len(rows) // 2, 1), : shape[-1] // 2] *= 0  # zeros of both signs
    for special in (math.nan, -math.nan, math.inf, -math.inf, limits.max, limits.min):
        rows[torch.randint(len(rows) // 2, len(rows), ()), torch.randint(shape[-1], ())] = special
    return x.to(DTYPES[dtype])
