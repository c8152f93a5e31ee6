"""The two inner loops of attention's products, on fp32 that the kernels have laid out for them.

Neither needs a transposed operand: `dots` has the depth along the lanes, and `add_outer_products` the result's columns.
Those come in *strips*, as many as the registers hold for `ROWS` rows.
"""

from dataclasses import dataclass

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T

ROWS = 6
KEYS = 4
"""Of a tile of `dots`."""


def strip_columns(lanes: int) -> int:
    """AVX-512 has 32 registers, and the others 16."""
    return 2 * lanes if lanes == 32 else lanes


def strip() -> int:
    """Return the columns of a strip in the kernel that is being traced."""
    return strip_columns(V.lanes())


def offsets() -> tuple[int, ...]:
    """Return where each vector of a strip starts."""
    return tuple(range(0, strip(), V.lanes()))


def pitch_of(size: V.Expr, lanes: int) -> V.Expr:
    """Return the distance between rows of whole strips. With a power of two, they would share a few cache sets."""
    columns = strip_columns(lanes)
    return V.ceil_div(size, columns) * columns + 16


@dataclass(frozen=True)
class View:
    """A matrix within a flat buffer."""

    buffer: V.Buffer
    first: V.Expr
    down: V.Expr
    along: V.Expr = 1

    def at(self, row: V.Expr, column: V.Expr) -> V.Expr:
        return self.buffer[self.first + row * self.down + column * self.along]

    def moved(self, rows: V.Expr, columns: V.Expr = 0) -> "View":
        return View(self.buffer, V.keep(self.first + rows * self.down + columns * self.along), self.down, self.along)

    def transposed(self) -> "View":
        return View(self.buffer, self.first, self.along, self.down)


@T.macro
def zeros() -> V.Buffer:
    """Return a tile of sums for `add_outer_products`."""
    sums = T.alloc_local((ROWS, len(offsets())), V.FLOATS)
    for i in T.unroll(ROWS):
        for v, _ in enumerate(offsets()):
            sums[i, v] = V.splat(0.0)
    return sums


@T.macro
def add_outer_products(sums: V.Buffer, depth: V.Expr, left: View, right: View) -> None:
    """Add `left[:ROWS, :depth] @ right[:depth, :strip]`."""
    for k in T.serial(depth):
        vectors = [V.keep(P.load_split(right.at(k, offset))) for offset in offsets()]
        for i in T.unroll(ROWS):
            for v, vector in enumerate(vectors):
                sums[i, v] = V.fma(left.at(i, k), vector, sums[i, v])


@T.macro
def add_to(first: T.Ref, values: V.Expr) -> None:
    """Add a vector to one that lies in split order."""
    P.store_split(first, P.load_split(first) + values)


def _dot_rows() -> tuple[int, ...]:
    return tuple(range(ROWS if V.lanes() == 32 else ROWS // 2))


@T.macro
def dots(partials: V.Buffer, strips: V.Expr, rows: View, count: V.Expr, keys: View, strip_pitch: int) -> None:
    """Leave in the even lanes of `partials[j, i]` the terms of the product of key j and row i, for `KEYS` keys.

    `count` is a multiple of `ROWS`. The strips of a key lie `strip_pitch` apart.
    """
    height, register = len(_dot_rows()), V.lanes() // 2
    for top, _ in V.pieces(count, height):
        own, sums = rows.moved(top), T.alloc_local((KEYS, height), V.FLOATS)
        for j in T.unroll(KEYS):
            for i in _dot_rows():
                sums[j, i] = V.splat(0.0)
        for s in T.serial(strips):
            for step in T.unroll(strip() // register):
                lefts = [V.keep(P.load_split(own.at(i, s * strip() + step * register))) for i in _dot_rows()]
                for j in T.unroll(KEYS):
                    key = V.keep(P.load_split(keys.at(j, s * strip_pitch + step * register)))
                    for i, left in enumerate(lefts):
                        sums[j, i] = V.fma(left, key, sums[j, i])
        for j in T.unroll(KEYS):
            for i in _dot_rows():
                partials[j, top + i] = P.even_lanes(sums[j, i])
