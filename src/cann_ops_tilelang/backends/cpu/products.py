"""The part of the dialect that matrix products add, imported as `P`.

A vector's odd lanes are a register of their own, and the compiler drops all work on them that nothing reads. So a sum
that is kept in the even lanes costs one register, and twice as many sums fit.

The *split order* of a vector's elements is that of its registers: the even ones, then the odd.
"""

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T


def load_split(first: V.Expr) -> V.Expr:
    """Load a whole vector of fp32 that lies in split order, which takes no shuffle."""
    return _call(V.FLOATS, "load_split", T.address_of(first))


def store_split(first: V.Expr, value: V.Expr) -> V.Expr:
    """Store a whole vector of fp32 in split order."""
    return _call("int32", "store_split", T.address_of(first), value)


def split_place(lane: V.Expr) -> V.Expr:
    """Return where a lane stands in split order."""
    return (lane >> 1) + (lane & 1) * (V.lanes() // 2)


def dot(a: V.Expr, b: V.Expr, sums: V.Expr) -> V.Expr:
    """Add to each even lane of `sums` the products in that lane and the next. Those of int16 lanes go into int32."""
    return _call(sums.dtype, "dot", a, b, sums)


def even_lanes(value: V.Expr) -> V.Expr:
    """Return a vector of fp32 with its odd lanes cleared."""
    return V.side_by_side(value, V.splat(0.0), 0)


def even_totals(first: V.Expr) -> V.Expr:
    """Return in lane i the sum of the even lanes of vector i, of `lanes()` vectors."""
    return _call(V.FLOATS, "even_totals", T.address_of(first))


def transpose(target: V.Expr, source: V.Expr) -> V.Expr:
    """Transpose `lanes()` vectors of fp32, whose lanes count in split order."""
    return _call("int32", "transpose", T.address_of(target), T.address_of(source))


def load_octets(first: V.Expr, count: V.Expr) -> V.Expr:
    """Load `count` bytes and zeros after them into int8 lanes, in the order of memory."""
    return _call(V.OCTETS, "load_octets", T.address_of(first), count)


def store_halves(first: V.Expr, value: V.Expr) -> V.Expr:
    """Store a whole vector of int16 in memory of any type."""
    return _call("int32", "store_halves", T.address_of(first), value)


def load_words(first: V.Expr, is_second: int) -> V.Expr:
    """Load the first or the second four bytes of each of `lanes() // 2` runs of eight. See `word_runs`."""
    return _call(V.OCTETS, "load_words", T.address_of(first), is_second)


def word_runs() -> list[int]:
    """Return the run from which `load_words` takes each of its words."""
    words = V.lanes() // 2
    return [word // 4 * 2 + word % 2 + word // 2 % 2 * (words // 2) for word in range(words)]


def pick_bytes(first: V.Expr, count: int, order: V.Expr) -> V.Expr:
    """Return in each int8 lane the byte that `order` names of 2, 4, 8 or 16, or zero where that is negative."""
    return _call(V.OCTETS, "pick_bytes", T.address_of(first), count, order)


def as_halves(value: V.Expr) -> V.Expr:
    """Reinterpret int8 lanes as int16 lanes."""
    return _call(V.HALVES, "as_halves", value)


def as_octets(value: V.Expr) -> V.Expr:
    """Reinterpret int16 lanes as int8 lanes."""
    return _call(V.OCTETS, "as_octets", value)


def as_words(value: V.Expr) -> V.Expr:
    """Reinterpret int8 lanes as the even lanes of an int32 vector."""
    return _call(V.INTS, "as_words", value)


def opaque(index: V.Expr) -> V.Expr:
    """Hide an index from the compiler, so that it loads from there again and keeps no earlier load in a register."""
    return V.keep(_call("int64", "opaque", index))


def from_fp16(evens: V.Expr, odds: V.Expr) -> list[V.Expr]:
    """Return the pair of fp32 vectors whose even and odd elements have these fp16 bits."""
    return [_call(V.FLOATS, "from_fp16", evens, odds, is_second) for is_second in (0, 1)]


def _call(dtype: str, function: str, *arguments: V.Expr) -> V.Expr:
    return T.call_extern(dtype, f"tl::{function}", *arguments)
