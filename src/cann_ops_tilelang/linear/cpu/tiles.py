"""The inner loops of the products with many rows, which arithmetic bounds.

A task computes `sums[i, j] = Σ_d left[i, d] * right[d, j]` in fp32, a slice of the depth d at a time. The slice of
`right` is packed into a *block* that stays in the second-level cache, with j along the lanes. A few rows of `left` at a
time go into a *panel* in the first-level cache, and are broadcast from there. Every sum runs through d in one chain, so
it does not depend on how the work is cut.
"""

from collections.abc import Callable
from dataclasses import dataclass

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T

MOST_LEFT, MOST_RIGHT = 384, 256
"""A task's extents in i and j."""

_BLOCK_FLOATS = 1 << 16
_SHALLOWEST, _DEEPEST = 256, 768
_PANEL_PITCH = _DEEPEST + 16


def tile_rows(lanes: int) -> int:
    """Return how many vectors of sums leave room for the operands: AVX-512 has 32 registers, and the others 16."""
    return 12 if lanes == 32 else 6


@dataclass(frozen=True)
class Slice:
    """`length` of the depth from `start`, and where its operands go."""

    start: V.Expr
    length: V.Expr
    block: V.Buffer
    pitch: V.Expr
    """Vector `v` of `right[start + d]` is `block[v * pitch + d]`."""
    panel: V.Buffer


@dataclass(frozen=True)
class Rows:
    """`count` rows from `first` of a flat matrix that is `width` wide."""

    matrix: V.Buffer
    width: V.Expr
    first: V.Expr
    count: V.Expr

    def start_of(self, row: V.Expr) -> V.Expr:
        """Return where a row begins. Past the last one, that is repeated."""
        return V.keep((self.first + T.min(row, self.count - 1)) * self.width)


@T.macro
def multiply(
    left: V.Expr,
    right: V.Expr,
    depth: V.Expr,
    fill_block: Callable[[Slice], None],
    fill_panel: Callable[[Slice, V.Expr], None],
    is_split: bool,
) -> V.Buffer:
    """Return the vectors `sums[i, v]` for extents of `left` and `right`. `fill_panel` gets its first i.

    If `is_split`, both operands have d in split order, padded with zeros, and j counts in split order too.
    """
    lanes, height = V.lanes(), tile_rows(V.lanes())
    sums = T.alloc_local((MOST_LEFT, MOST_RIGHT // lanes), V.FLOATS)
    block, panel = T.alloc_local((_BLOCK_FLOATS // lanes,), V.FLOATS), T.alloc_local((height, _PANEL_PITCH), "float32")
    vectors = V.keep(V.ceil_div(right, lanes))
    pitch = V.keep(T.min(V.div(_BLOCK_FLOATS // lanes // _SHALLOWEST, vectors) * _SHALLOWEST, _DEEPEST))
    for index in T.serial(V.keep(T.max(V.ceil_div(depth, pitch), 1))):
        part = Slice(V.keep(index * pitch), V.keep(T.min(pitch, depth - index * pitch)), block, pitch, panel)
        steps = V.keep(V.ceil_div(part.length, lanes) * lanes if is_split else part.length)
        fill_block(part)
        for top, _ in V.pieces(left, height):
            fill_panel(part, top)
            for v in T.serial(vectors):
                if is_split and right - v * lanes <= lanes // 2:
                    _tile(part, steps, sums, top, v, True)
                else:
                    _tile(part, steps, sums, top, v, False)
    return sums


@T.macro
def _tile(part: Slice, steps: V.Expr, sums: V.Buffer, top: V.Expr, v: V.Expr, is_narrow: bool) -> None:
    height = tile_rows(V.lanes())
    own = T.alloc_local((height,), V.FLOATS)
    if part.start == 0:
        for i in T.unroll(height):
            own[i] = V.splat(0.0)
    else:
        for i in T.unroll(height):
            own[i] = sums[top + i, v]
    first = V.keep(v * part.pitch)
    for d, count in V.spans(steps, 4):
        for k in T.unroll(count) if isinstance(count, int) else T.serial(count):
            right = V.keep(part.block[first + d + k])
            for i in T.unroll(height):
                own[i] = V.fma(part.panel[i, d + k], right, own[i])
    for i in T.unroll(height):
        sums[top + i, v] = P.even_lanes(own[i]) if is_narrow else own[i]
