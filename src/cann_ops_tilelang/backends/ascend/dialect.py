"""fp32 arithmetic on rows of 16- or 32-bit floats in UB, for use inside `T.SimdVF`.

A row is walked in steps of `STEP` elements. A step is a *pair* of registers, its even and its odd elements: bf16 widens
into that form from a single load, and the two halves give independent chains of instructions.
"""

from collections.abc import Callable
from typing import Any

import torch

from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.backends.ascend.limits import VECTOR_BYTES

Expr = Any
Buffer = Any
Pair = Any  # two fp32 registers, indexed by `HALVES`
PrimFunc = Any

LANES = VECTOR_BYTES // 4
STEP = 2 * LANES
HALVES = (0, 1)

READ_ONCE = "NOTALLOC_KEEP"
"""The `l2_cache_ctrl` of a load that no core repeats. It leaves L2 to the data that is read again."""


def element(dtype: torch.dtype) -> str:
    """Return TileLang's name for `dtype`."""
    return str(dtype).removeprefix("torch.")


def computed_once(value: Expr) -> Expr:
    """Hold an integer in a variable, outside `T.SimdVF`. TileLang repeats a plain one's arithmetic at every use."""
    return T.alloc_var("int32", value)


def steps(length: Expr) -> Any:
    """Loop over the start of each step of a row. The last may run past its end, into the buffer's padding."""
    return T.serial(0, length, STEP)


@T.macro
def each_step(hidden: Expr, body: Callable[..., None], *operands: Any) -> None:
    """Run `body(*operands, start, inside)` over a row that is not empty.

    `inside` is for `padded`: in the last step the masks of the elements that belong to the row, and before it `None`.
    """
    last = (hidden - 1) // STEP
    for step in T.serial(last):
        body(*operands, step * STEP, None)
    even_places = S.vmuls(S.vci(last * LANES, "int32"), 2)
    has_even, has_odd = S.vcmps(even_places, hidden, op="lt"), S.vcmps(even_places, hidden - 1, op="lt")
    body(*operands, last * STEP, (has_even, has_odd))


@T.macro
def load(first: T.Ref) -> Pair:
    """Return the step that starts at `first`."""
    if first.dtype == "float32":
        even, odd = S.vld2(first, "DINTLV_B32")
    else:
        narrow = S.vld(first)
        even, odd = S.vcvt(narrow, "float32", part=0), S.vcvt(narrow, "float32", part=1)
    return even, odd


def _after(first: Expr, count: int) -> Expr:
    *row, column = first.indices
    return first.buffer[(*row, column + count)]


@T.macro
def store(first: T.Ref, pair: Pair) -> None:
    """Write the step that starts at `first`, rounded to nearest even."""
    if first.dtype == "float32":
        low, high = S.vintlv(pair[0], pair[1])  # PTO has no interleaving store
        S.vsts(first, low)
        S.vsts(_after(first, LANES), high)
    else:
        # Each conversion zeroes the other's lanes. With no saturation, infinities and NaNs survive.
        even = T.reinterpret(S.vcvt(pair[0], first.dtype, sat=False, part=0), "uint16x128")
        odd = T.reinterpret(S.vcvt(pair[1], first.dtype, sat=False, part=1), "uint16x128")
        S.vsts(first, T.reinterpret(S.vor(even, odd), f"{first.dtype}x128"), dist="NORM_B16")


@T.macro
def clear(row: Buffer, length: Expr) -> None:
    """Zero the steps that hold the first `length` elements of an fp32 row."""
    zero = S.vdup(0.0, "float32")
    for start in steps(length):
        for half in HALVES:
            S.vsts(row[start + half * LANES], zero)


@T.macro
def padded(pair: Pair, inside: Pair | None) -> Pair:
    """Return a step with zeros past the row's end, where UB holds anything."""
    if inside is None:
        return pair
    zero = S.vdup(0.0, "float32")
    even, odd = S.vsel(pair[0], zero, inside[0]), S.vsel(pair[1], zero, inside[1])
    return even, odd


@T.macro
def mutable(pair: Pair) -> Pair:
    """Return registers that start as `pair`, and that `add` and `add_product` can change."""
    registers = S.alloc_local((2,), "float32")
    for half in HALVES:
        registers[half] = pair[half]
    return registers


@T.macro
def both(value: Expr) -> Pair:
    """Return the pair whose halves are both `value`."""
    return value, value


@T.macro
def zeros() -> Pair:
    """Return the mutable start of a sum."""
    return mutable(both(S.vdup(0.0, "float32")))


@T.macro
def add(sums: Pair, term: Pair) -> None:
    """`sums += term`."""
    for half in HALVES:
        sums[half] = S.vadd(sums[half], term[half])


@T.macro
def product(left: Pair, right: Pair) -> Pair:
    """Return `left * right`."""
    even, odd = S.vmul(left[0], right[0]), S.vmul(left[1], right[1])
    return even, odd


@T.macro
def add_product(sums: Pair, left: Pair, right: Pair) -> None:
    """`sums += left * right`, rounded once."""
    for half in HALVES:
        S.vmula(sums[half], left[half], right[half])


@T.macro
def total(pair: Pair) -> Expr:
    """Return the sum of a step's elements, in every lane."""
    return S.vdupv(S.vcadd(S.vadd(pair[0], pair[1])))


def divide(dividend: Expr, divisor: Expr) -> Expr:
    """Divide to within one ulp. TileLang's default rounds correctly, with some twenty instructions."""
    return S.vdiv(dividend, divisor, precision="ftz_true")


@T.macro
def sigmoid(z: Expr) -> tuple[Expr, Expr]:
    """Return σ(z) and σ(-z). Neither overflows, and the smaller keeps the precision that 1 - σ would lose."""
    decay = S.vexp(S.vneg(S.vabs(z)))
    larger = divide(S.vdup(1.0, "float32"), S.vadds(decay, 1.0))
    smaller = S.vmul(decay, larger)
    is_negative = S.vcmps(z, 0.0, op="lt")
    return S.vsel(smaller, larger, is_negative), S.vsel(larger, smaller, is_negative)
