"""The element formats, and the rules by which a block gets its scale."""

from typing import Any, Literal, NamedTuple

import torch


class Format(NamedTuple):
    """A float of `bits` bits: a sign, an exponent field and `mantissa` bits, with subnormals."""

    name: str
    bits: int
    mantissa: int
    bias: int
    largest: float
    emax: int
    """The exponent of `largest`."""
    float_dtype: torch.dtype | None
    """PyTorch's dtype, for the 8-bit formats. The others are packed two to a byte, even element in the low nibble."""

    @property
    def per_byte(self) -> int:
        """How many elements share a byte."""
        return 8 // self.bits

    @property
    def emin(self) -> int:
        """The exponent of the smallest normal value."""
        return 1 - self.bias


E4M3 = Format("e4m3", 8, 3, 7, 448.0, 8, torch.float8_e4m3fn)
E5M2 = Format("e5m2", 8, 2, 15, 57344.0, 15, torch.float8_e5m2)
E2M1 = Format("e2m1", 4, 1, 1, 6.0, 2, None)
E1M2 = Format("e1m2", 4, 2, 1, 1.75, 0, None)

Rounding = Literal["rint", "round", "floor", "stochastic"]

Scaling = Literal[
    "exact", "ceil", "e4m3", "searched", "given", "given_exponent", "mx_floor", "mx_ceil", "mx_ceil_normal"
]
"""How a block's scale and the multiplier of its elements come about. `a` is its largest magnitude, and Q the format's.

- `exact`: with `a = max(a, bound)`, the scale is `a / Q` and the multiplier `Q / a`.
- `ceil`: that scale, rounded up to a power of two.
- `e4m3`: the exact scale over the tensor's scale, rounded to an e4m3 number above zero. The multiplier is the
  reciprocal of its product with the tensor's scale.
- `searched`: likewise, but whichever of that number's `NEIGHBOURS` gives the least squared error, with each column's
  weighted by its importance. It is for NVFP4.
- `given`: the scale is an input, and the multiplier its reciprocal.
- `given_exponent`: likewise, but only the scale's exponent field counts.
- `mx_floor`: `2^(floor(log2(a)) - emax)`, and at least 2^-127.
- `mx_ceil`: the fp32 quotient `a / bound`, rounded up to a power of two, and at least 2^-127.
- `mx_ceil_normal`: likewise, but 2^-127 for every subnormal quotient.
"""

E4M3_SCALINGS = "e4m3", "searched"

NVFP4_GROUP = 16
NEIGHBOURS = -1, 0, 1, 4, 5, 6
"""In codes. They take a block's largest magnitude to about 6 or about 4. Others would save under 1% of the error."""

SMALLEST_E4M3, LARGEST_E4M3_CODE = 2.0**-9, 0x7E
E4M3_IN_FP32 = 2.0**-120
"""An e4m3 number times this has its code in the fp32 bits from 20 up, whether it is subnormal or not."""


def neighbour(trial: Any) -> Any:
    """Return `NEIGHBOURS[trial]`, also for the variable of a kernel's loop."""
    return trial - 1 + trial // 3 * 2


class Recipe(NamedTuple):
    """How values become codes and scales."""

    scaling: Scaling
    bound: float = 0.0
    rounding: Rounding = "rint"
    """`"stochastic"` is for blocks of one row, whose scales are not given."""

    @property
    def has_given_scales(self) -> bool:
        return self.scaling in ("given", "given_exponent")
