"""The part of the dialect that matrix products add, imported as `P`.

A vector's odd lanes are a register of their own, and the compiler drops all work on them that nothing reads. So a sum
that is kept in the even lanes costs one register, and twice as many sums fit.

The *split order* of a vector's elements is that of its registers: the even ones, then the odd.
"""

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T


def flat(name: str, storage: str) -> V.Buffer:
    """Declare a contiguous tensor of any shape."""
    return T.Tensor(V.sizes(f"{name}_size"), storage)


def load_split(first: V.Expr, size: V.Expr = None) -> V.Expr:
    """Load a vector of fp32 that lies in split order, which takes no shuffle. Zeros follow its first `size` bytes."""
    return V.extern(V.FLOATS, "load_split", T.address_of(first), 4 * V.lanes() if size is None else size)


def store_split(first: V.Expr, value: V.Expr) -> V.Expr:
    """Store a whole vector of fp32 in split order."""
    return V.extern("int32", "store_split", T.address_of(first), value)


def split_place(lane: V.Expr) -> V.Expr:
    """Return where a lane stands in split order."""
    return (lane >> 1) + (lane & 1) * (V.lanes() // 2)


def dot(a: V.Expr, b: V.Expr, sums: V.Expr) -> V.Expr:
    """Add to each even lane of `sums` the products in that lane and the next. Those of int16 lanes go into int32."""
    return V.extern(sums.dtype, "dot", a, b, sums)


def pair_fma(a: V.Expr, b: V.Expr, sums: V.Expr) -> V.Expr:
    """For the unit `"pairs"`: add to each lane the two products of its bf16 pair in `b` with the pair stored at `a`."""
    return V.extern(V.FLOATS, "pair_fma", T.address_of(a), b, sums)


def claim_matrix_unit() -> V.Expr:
    """Prepare this thread for `matrix_fma`."""
    return V.extern("int32", "claim_matrix_unit")


def release_matrix_unit() -> V.Expr:
    """Undo `claim_matrix_unit`."""
    return V.extern("int32", "release_matrix_unit")


def matrix_fma(
    left: V.Buffer, right: V.Expr, depth: V.Expr, sums: V.Buffer, top: V.Expr, column: V.Expr, is_first: V.Expr
) -> V.Expr:
    """For the unit `"matrix"`: add `pair_fma` of `left[i, d]` and `right[d]` to `sums[top + i, column]` for 32 rows i.

    `depth` is a multiple of 16. If `is_first`, the sums start from zero.
    """
    operands = T.address_of(left[0, 0]), left.shape[1], T.address_of(right), depth
    return V.extern("int32", "matrix_fma", *operands, T.address_of(sums[top, column]), sums.shape[1], is_first)


def even_lanes(value: V.Expr) -> V.Expr:
    """Return a vector of fp32 with its odd lanes cleared."""
    return V.side_by_side(value, V.splat(0.0), 0)


def even_totals(first: V.Expr) -> V.Expr:
    """Return in lane i the sum of the even lanes of vector i, of `lanes()` vectors."""
    return V.extern(V.FLOATS, "even_totals", T.address_of(first))


def transpose(target: V.Expr, source: V.Expr) -> V.Expr:
    """Transpose `lanes()` vectors of fp32, whose lanes count in split order."""
    return V.extern("int32", "transpose", T.address_of(target), T.address_of(source))


def load_octets(first: V.Expr, count: V.Expr) -> V.Expr:
    """Load `count` bytes and zeros after them into int8 lanes, in the order of memory."""
    return V.extern(V.OCTETS, "load_octets", T.address_of(first), count)


def store_halves(first: V.Expr, value: V.Expr) -> V.Expr:
    """Store a whole vector of int16 in memory of any type."""
    return V.extern("int32", "store_halves", T.address_of(first), value)


def load_words(first: V.Expr, is_second: int) -> V.Expr:
    """Load the first or the second four bytes of each of `lanes() // 2` runs of eight. See `word_runs`."""
    return V.extern(V.OCTETS, "load_words", T.address_of(first), is_second)


def word_runs() -> list[int]:
    """Return the run from which `load_words` takes each of its words."""
    words = V.lanes() // 2
    return [word // 4 * 2 + word % 2 + word // 2 % 2 * (words // 2) for word in range(words)]


def pick_bytes(first: V.Expr, count: int, order: V.Expr) -> V.Expr:
    """Return in each int8 lane the byte that `order` names of 2, 4, 8 or 16, or zero where that is negative."""
    return V.extern(V.OCTETS, "pick_bytes", T.address_of(first), count, order)


def shifted_even_octets(value: V.Expr, count: int) -> V.Expr:
    """Return the even int8 lanes in int16 lanes, shifted left by at most 7."""
    return V.extern(V.HALVES, "shifted_even_octets", value, count)


def as_halves(value: V.Expr) -> V.Expr:
    """Reinterpret int8 lanes as int16 lanes."""
    return V.extern(V.HALVES, "as_halves", value)


def as_octets(value: V.Expr) -> V.Expr:
    """Reinterpret int16 lanes as int8 lanes."""
    return V.extern(V.OCTETS, "as_octets", value)


def as_words(value: V.Expr) -> V.Expr:
    """Reinterpret int8 lanes as the even lanes of an int32 vector."""
    return V.extern(V.INTS, "as_words", value)


def opaque(count: V.Expr) -> V.Expr:
    """Hide a count from the compiler, which would otherwise copy a long loop body for each turn."""
    return V.keep(V.extern("int64", "opaque", T.cast(count, "int64")))


def from_fp16(evens: V.Expr, odds: V.Expr) -> list[V.Expr]:
    """Return the pair of fp32 vectors whose even and odd elements have these fp16 bits."""
    return [V.extern(V.FLOATS, "from_fp16", evens, odds, is_second) for is_second in (0, 1)]
