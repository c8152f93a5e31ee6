"""Explicit vectors for TileLang's CPU target: what a kernel imports, as `V`, beside the language `T`.

A vector has `lanes()` elements of fp32, int32 or int16, and takes Python's arithmetic and bitwise operators.
TileLang sees a nominal two lanes; the headers in `include/` give it its real length. Memory is named by its first
element, as in `load(x[row, column], count)`. Int8 lanes come twice as many at a time, for a pair of vectors.
"""

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch

from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.backends.deferred import Deferred

Expr: TypeAlias = Any
Buffer: TypeAlias = Any
PrimFunc: TypeAlias = Any

FLOATS, INTS, HALVES, OCTETS = "float32x2", "int32x2", "int16x2", "int8x2"
RUN = 128
"""See `copy_run`."""

# The C generator knows neither bf16 nor 8-bit floats, so they travel as unsigned integers.
_STORAGE = {torch.bfloat16: "uint16", torch.float16: "float16", torch.float32: "float32"}
_STORAGE |= {torch.int16: "int16", torch.int32: "int32", torch.float8_e4m3fn: "uint8"}

_Builder, _tirx = Deferred("tilelang.language.eager.builder:Builder"), Deferred("tvm.script.ir_builder.tirx")

_tracing = threading.local()


@contextmanager
def tracing(vector_lanes: int) -> Iterator[None]:
    """Fix the vector length for the kernels that this thread defines."""
    _tracing.lanes = vector_lanes
    try:
        yield
    finally:
        del _tracing.lanes


def lanes() -> int:
    """Return the number of elements in a vector."""
    return _tracing.lanes


def storage(dtype: torch.dtype) -> str:
    """Return the TileLang type with which a kernel declares a tensor of `dtype`."""
    return _STORAGE[dtype]


def sizes(*names: str) -> list[Expr]:
    """Declare sizes or strides that each launch reads from its tensors."""
    return [T.dynamic(name, "int64") for name in names]


def div(dividend: Expr, divisor: Expr) -> Expr:
    """Divide indices that are not negative. `//` would add a correction for those that are."""
    return dividend >> (divisor.bit_length() - 1) if _is_power_of_two(divisor) else T.truncdiv(dividend, divisor)


def mod(dividend: Expr, divisor: Expr) -> Expr:
    """Return the remainder of `div`."""
    return dividend & (divisor - 1) if _is_power_of_two(divisor) else T.truncmod(dividend, divisor)


def ceil_div(dividend: Expr, divisor: Expr) -> Expr:
    """Divide indices, rounding up."""
    return div(dividend + (divisor - 1), divisor)


def keep(value: Expr) -> Expr:
    """Compute a value here, once, and hide it from TileLang's simplifier.

    That copies an index's whole expression to every place that uses it, and turns `(a + b) - b` into `a` for floats.
    """
    if isinstance(value, int):
        return value
    return _Builder.current().bind_immutable("kept", extern(value.dtype, "keep", value))


def pinned(value: Expr) -> Expr:
    """Compute an fp32 vector here. The C++ compiler would move it to its one use, and so finish one sum at a time."""
    return extern(FLOATS, "pinned", value)


def loop(extent: Expr) -> Iterator[Expr]:
    """Loop from zero to `extent`, in a function that is no macro."""
    with _Builder.current().with_frame(T.serial(T.cast(extent, "int64"))) as index:
        yield index


def spans(extent: Expr, step: int) -> Iterator[tuple[Expr, Expr]]:
    """Loop over `extent` elements as `(offset, count)`. The body is emitted twice: for whole steps and the rest."""
    builder = _Builder.current()
    is_static = isinstance(extent, int)
    whole = extent // step if is_static else keep(div(extent, step))
    if not is_static or whole:
        for index in loop(whole):
            yield index * step, step
    if not is_static:
        rest = keep(mod(extent, step))
        with builder.with_frame(_tirx.If(rest > 0)), builder.with_frame(_tirx.Then()):
            yield whole * step, rest
    elif extent % step:
        yield whole * step, extent % step


def pieces(extent: Expr, step: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Like `spans`, but the body is emitted once, with a count that is known only at run time."""
    for index in loop(keep(ceil_div(extent, step))):
        yield keep(index * step), keep(T.min(step, extent - index * step))


def vectors(extent: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Loop over `extent` elements a vector at a time."""
    return spans(extent, lanes())


def load(first: Expr, count: Expr) -> Expr:
    """Load `count` elements and zeros after them: floats as fp32, integers in the low bits of int32 lanes."""
    is_float = first.dtype in ("uint16", "float16", "float32")
    return extern(FLOATS if is_float else INTS, "load", T.address_of(first), count)


def load_bits(first: Expr, count: Expr) -> Expr:
    """Load the bits of `count` bf16 elements into int16 lanes, or of bytes, whose top bit fills the rest."""
    return extern(HALVES, "load_bits", T.address_of(first), count)


def load_nibbles(first: Expr, count: Expr) -> Expr:
    """Load `count` 4-bit codes, low nibble first, into the low bits of int32 lanes."""
    return extern(INTS, "load_nibbles", T.address_of(first), count)


def load_nibble_pair(first: Expr, count: Expr) -> Expr:
    """Load `count` 4-bit codes, low nibble first, into int8 lanes."""
    return extern(OCTETS, "load_nibble_pair", T.address_of(first), count)


def load_unordered(first: Expr) -> Expr:
    """Fill the int8 lanes with bytes, in an order that only suits a test of them all."""
    return extern(OCTETS, "load_unordered", T.address_of(first))


def store(first: Expr, value: Expr, count: Expr, stream: Expr = 0) -> Expr:
    """Store `count` lanes, rounding floats to nearest. From int16 lanes, bytes are the low bits and bf16 all.

    `stream` bypasses the caches, and needs an address that is aligned to the vector's size in memory.
    """
    return extern("int32", "store", T.address_of(first), value, count, stream)


def load_any_order(first: Expr, count: Expr) -> Expr:
    """Like `load` for fp32, and faster, but in an order of lanes that only `store_any_order` shares."""
    return extern(FLOATS, "load_any_order", T.address_of(first), count)


def store_any_order(first: Expr, value: Expr, count: Expr, stream: Expr = 0) -> Expr:
    """Undo `load_any_order`."""
    return extern("int32", "store_any_order", T.address_of(first), value, count, stream)


def store_mostly_exact(first: Expr, value: Expr, count: Expr, stream: Expr = 0) -> Expr:
    """Like `store`, but faster for bf16 if the values seldom need rounding."""
    function = "store_mostly_exact" if first.dtype == storage(torch.bfloat16) else "store"
    return extern("int32", function, T.address_of(first), value, count, stream)


def store_nibbles(first: Expr, value: Expr, count: Expr, stream: Expr = 0) -> Expr:
    """Store an even `count` of 4-bit codes from int16 or int8 lanes that hold nothing else, low nibble first."""
    return extern("int32", "store_nibbles", T.address_of(first), value, count, stream)


def copy(target: Expr, source: Expr, count: Expr, stream: Expr = 0) -> Expr:
    """Copy the bits of `count` elements."""
    return extern("int32", "copy", T.address_of(target), T.address_of(source), count, stream)


def copy_run(target: Expr, source: Expr, count: Expr, stream: Expr) -> Expr:
    """Copy any number of elements. A kernel that writes several rows by turns stages `RUN` of each for this.

    A vector may be half a cache line, and streaming into many unfinished lines at once can be several times slower.
    """
    return extern("int32", "copy_run", T.address_of(target), T.address_of(source), count, stream)


def load_byte(word: Expr, index: Expr) -> Expr:
    """Return byte `index` of a word as a scalar."""
    return extern("int32", "load_byte", T.address_of(word), index)


def load_bytes(word: Expr, index: Expr, count: Expr) -> Expr:
    """Like `load_bits`, starting at byte `index` of a word."""
    return extern(HALVES, "load_bytes", T.address_of(word), index, count)


def store_byte(word: Expr, index: Expr, value: Expr) -> Expr:
    """Write byte `index` of a word."""
    return extern("int32", "store_byte", T.address_of(word), index, value)


def store_bytes(word: Expr, index: Expr, value: Expr, count: Expr) -> Expr:
    """Write `count` bytes from the low bits of int16 lanes, starting at byte `index` of a word."""
    return extern("int32", "store_bytes", T.address_of(word), index, value, count)


def prefetch(first: Expr, count: int = 0) -> Expr:
    """Start to fetch `count` elements, or else one vector's. The index may lie outside the tensor."""
    return extern("int32", "prefetch", T.address_of(first), count or lanes())


def lookup(table: Expr, index: Expr) -> Expr:
    """Return in each lane entry `index & 15` of sixteen int32 values, or entry `index & 7` of eight int16 ones.

    With sixteen int8 values it is entry `index & 15` too, but zero for a negative index.
    """
    return extern(index.dtype, "lookup", T.address_of(table), index)


def gather(table: Expr, first: Expr, count: Expr) -> Expr:
    """Return what the bits of `count` bf16 elements, and zeros after them, select of the 65536 floats at an address."""
    return extern(FLOATS, "gather", table, T.address_of(first), count)


def alloc_slots(count: int, dtype: str) -> Buffer:
    """Allocate slots in which `count` groups of `INTS` or `HALVES`, a multiple of `lanes()`, gather their maxima."""
    return T.alloc_local((count, lanes() // 2), "int32") if dtype == INTS else T.alloc_local((count, lanes()), "int16")


def clear_slot(slots: Buffer, index: Expr) -> Expr:
    """Make a group empty, so that its maximum is zero."""
    return extern("int32", "clear_slot", T.address_of(slots[index, 0]))


def raise_slot(slots: Buffer, index: Expr, value: Expr, is_first: Expr) -> Expr:
    """Add the lanes of `value` to a group, or start the group with them."""
    return extern("int32", "raise_slot", T.address_of(slots[index, 0]), value, is_first)


def slot_maxima(slots: Buffer, first: Expr) -> Expr:
    """Return the maximum of each of `lanes()` groups."""
    return extern(INTS if slots.dtype == "int32" else HALVES, "slot_maxima", T.address_of(slots[first, 0]))


def splat(value: Expr) -> Expr:
    """Repeat a scalar in every lane; a vector stays as it is. A Python float is exact to fp32, unlike a literal."""
    if isinstance(value, float):
        return from_bits(splat(float_bits(value)))
    if isinstance(value, int):
        value = T.int32(value)
    if value.dtype in (FLOATS, INTS, HALVES, OCTETS):
        return value
    return extern(FLOATS, "Floats", value) if value.dtype == "float32" else extern(INTS, "Ints", T.cast(value, "int32"))


def halves(value: Expr) -> Expr:
    """Repeat the low 16 bits of a scalar in every lane of an int16 vector."""
    return extern(HALVES, "Halves", value)


def octets(value: Expr) -> Expr:
    """Repeat the low 8 bits of a scalar in every int8 lane."""
    return extern(OCTETS, "Octets", value)


def pack(first: Expr, second: Expr) -> Expr:
    """Return a pair of int16 vectors in int8 lanes, saturating."""
    return extern(OCTETS, "pack", first, second)


def unpack(low: Expr, high: Expr) -> list[Expr]:
    """Return the pair of int16 vectors that have these low and high bytes."""
    return [extern(HALVES, "unpack", low, high, is_second) for is_second in (0, 1)]


def low_halves(value: Expr) -> Expr:
    """Return the low 16 bits of each int32 lane."""
    return extern(HALVES, "low_halves", value)


def high_halves(value: Expr) -> Expr:
    """Return the high 16 bits of each int32 lane."""
    return extern(HALVES, "high_halves", value)


def round_to_bfloat(value: Expr) -> Expr:
    """Return the bits of the nearest bf16 values."""
    return extern(HALVES, "round_to_bfloat", value)


def cut_to_bfloat(value: Expr) -> Expr:
    """Return bf16 bits that compare as `value` does with every number of fewer bits, and so round alike."""
    return extern(HALVES, "cut_to_bfloat", value)


def as_high_halves(value: Expr) -> Expr:
    """Return int32 lanes with these high 16 bits, and zeros below."""
    return extern(INTS, "as_high_halves", value)


def float_bits(value: float) -> int:
    """Return the bits of a Python float rounded to fp32, as a signed integer."""
    return struct.unpack("i", struct.pack("f", value))[0]


def lane_indices() -> Expr:
    """Return 0, 1, 2, ... as a vector."""
    return extern(INTS, "lane_indices")


def side_by_side(a: Expr, b: Expr, parity: Expr) -> Expr:
    """Return the even or the odd lanes of two fp32 vectors: those of `a` in the even lanes, and of `b` in the odd.

    It costs nothing, and lets two sums share a vector.
    """
    return extern(FLOATS, "side_by_side", a, b, parity)


def bits(value: Expr) -> Expr:
    """Reinterpret fp32 as int32, for a vector or a scalar."""
    return extern(INTS if value.dtype == FLOATS else "int32", "bits", value)


def from_bits(value: Expr) -> Expr:
    """Reinterpret int32 as fp32, for a vector or a scalar."""
    return extern(FLOATS if value.dtype == INTS else "float32", "from_bits", value)


def to_floats(value: Expr) -> Expr:
    """Convert int32 lanes to fp32."""
    return extern(FLOATS, "to_floats", value)


def shift_right_unsigned(value: Expr, count: int) -> Expr:
    """Shift zeros in, where `>>` repeats the sign."""
    return extern(value.dtype, "shift_right_unsigned", value, count)


def shift_left_or_clear(value: Expr, counts: Expr) -> Expr:
    """Shift each int16 lane by its own count, which is at most 7. A negative count gives zero."""
    return extern(HALVES, "shift_left_or_clear", value, counts)


def magnitude_bits(value: Expr) -> Expr:
    """Return the bits of `|value|`. As integers they order like the magnitudes, with NaN above infinity."""
    return bits(value) & 0x7FFFFFFF


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """Return `a * b + c`, fused where the processor can. No other product is ever fused."""
    return _lanewise("fma", a, b, c)


def minimum(a: Expr, b: Expr) -> Expr:
    """Return the smaller lanes; `b` where either is NaN."""
    return _lanewise("minimum", a, b)


def maximum(a: Expr, b: Expr) -> Expr:
    """Return the larger lanes; `b` where either is NaN."""
    return _lanewise("maximum", a, b)


def if_less(a: Expr, b: Expr, yes: Expr, no: Expr) -> Expr:
    """Choose `yes` in the lanes where `a < b`, else `no`."""
    return _lanewise("if_less", a, b, yes, no)


def if_equal(a: Expr, b: Expr, yes: Expr, no: Expr) -> Expr:
    """Choose `yes` in the lanes where `a == b`, else `no`."""
    return _lanewise("if_equal", a, b, yes, no)


def total(value: Expr) -> Expr:
    """Return the sum of the lanes."""
    return extern("float32", "total", value)


def has_bits(value: Expr, mask: int = -1) -> Expr:
    """Tell whether any int32 lane has one of these bits set."""
    return extern("int32", "has_bits", value, mask) != 0


def has_negative(value: Expr) -> Expr:
    """Tell whether any int8 lane is negative, which should be rare."""
    return extern("int32", "has_negative", value) != 0


def libm(function: str, *arguments: Expr) -> Expr:
    """Call a scalar function of the C library, such as `sqrtf`."""
    return T.call_extern("float32", function, *arguments)


def _lanewise(function: str, *operands: Expr) -> Expr:
    arguments = [splat(operand) for operand in operands]
    return extern(arguments[-1].dtype, function, *arguments)


def extern(dtype: str, function: str, *arguments: Expr) -> Expr:
    """Call a function of the headers."""
    # Not `call_pure_extern`: TileLang would move a pure value to where it is used, inside loops too.
    return T.call_extern(dtype, f"tl::{function}", *arguments)


def _is_power_of_two(value: Expr) -> bool:
    return isinstance(value, int) and value.bit_count() == 1
