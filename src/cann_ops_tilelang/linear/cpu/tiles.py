"""The inner loops of the products with many rows, which arithmetic bounds.

A task computes `sums[i, j] = Σ_d left[i, d] * right[d, j]` in fp32, a slice of the depth d at a time. The slice of
`right` is packed into a *block* that stays in the second-level cache, with j along the lanes. A few rows of `left` at a
time go into a *panel* in the first-level cache, and are broadcast from there. Every sum runs through d in one chain, so
it does not depend on how the work is cut.

Both hold 32-bit *words*: an fp32 value each, or for a unit that multiplies bf16, the values at two neighbouring d.
"""

from collections.abc import Callable
from dataclasses import dataclass

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.isa import Unit
from cann_ops_tilelang.backends.cpu.language import T

MOST_LEFT, MOST_RIGHT = 384, 256
"""A task's extents in i and j."""

_BLOCK_WORDS = 1 << 16
_SHALLOWEST = 256
_DEEPEST = {"fp32": 768, "pairs": 512, "matrix": 256}
# Rows that are a multiple of 4 KiB apart would compete for the same few lines of the cache.
_PADDING = 16


def panel_rows(unit: Unit) -> int:
    """Return how many vectors of sums a unit holds beside its operands. AVX-512 has 32 registers, the others 16."""
    return 32 if unit == "matrix" else 12 if V.lanes() == 32 else 6


@dataclass(frozen=True)
class Slice:
    """`length` of the depth from `start`, and where its operands go."""

    unit: Unit
    start: V.Expr
    length: V.Expr
    words: V.Expr
    """As many as the unit reads. Those past the length must be zero in both operands."""
    block: V.Buffer
    pitch: V.Expr
    panel: V.Buffer
    is_by_word: bool
    """Whether the panel is `[word, i]`, and not `[i, word]`."""

    @property
    def per_word(self) -> int:
        return 1 if self.unit == "fp32" else 2

    def place(self, vector: V.Expr, word: V.Expr) -> V.Expr:
        """Return where the block holds one of the vectors of a row of words."""
        return vector * (self.pitch + 1) + word


@T.macro
def multiply(
    unit: Unit,
    left: V.Expr,
    right: V.Expr,
    depth: V.Expr,
    fill_block: Callable[[Slice], None],
    fill_panel: Callable[[Slice, V.Expr], None],
    is_split: bool,
    is_by_word: bool = False,
) -> V.Buffer:
    """Return the vectors `sums[i, v]` for extents of `left` and `right`. `fill_panel` gets its first i.

    If `is_split`, j counts in split order, and the words come in whole vectors.
    """
    lanes, height, per_word = V.lanes(), panel_rows(unit), 1 if unit == "fp32" else 2
    multiple = lanes if is_split else 16 if unit == "matrix" else 1
    sums = T.alloc_local((MOST_LEFT, MOST_RIGHT // lanes + 1), V.FLOATS)
    block = T.alloc_local(((_BLOCK_WORDS + MOST_RIGHT) // lanes,), V.FLOATS)
    words = _DEEPEST[unit] + _PADDING
    panel = T.alloc_local((words, height) if is_by_word else (height, words), "float32")
    vectors = V.keep(V.ceil_div(right, lanes))
    pitch = V.keep(T.min(V.div(_BLOCK_WORDS // lanes // _SHALLOWEST, vectors) * _SHALLOWEST, _DEEPEST[unit]))
    if unit == "matrix":
        P.claim_matrix_unit()
    for index in T.serial(V.keep(T.max(V.ceil_div(depth, pitch * per_word), 1))):
        start = V.keep(index * pitch * per_word)
        length = V.keep(T.min(pitch * per_word, depth - start))
        part = Slice(
            unit,
            start,
            length,
            V.keep(V.ceil_div(length, per_word * multiple) * multiple),
            block,
            pitch,
            panel,
            is_by_word,
        )
        fill_block(part)
        for top, _ in V.pieces(left, height):
            fill_panel(part, top)
            for v in T.serial(vectors):
                if unit == "matrix":
                    P.matrix_fma(panel, block[part.place(v, 0)], part.words, sums, top, v, start == 0)
                elif is_split and right - v * lanes <= lanes // 2:
                    _tile(part, sums, top, v, True)
                else:
                    _tile(part, sums, top, v, False)
    if unit == "matrix":
        P.release_matrix_unit()
    return sums


@T.macro
def _tile(part: Slice, sums: V.Buffer, top: V.Expr, v: V.Expr, is_narrow: bool) -> None:
    height, fma = panel_rows(part.unit), V.fma if part.unit == "fp32" else P.pair_fma
    own = T.alloc_local((height,), V.FLOATS)
    if part.start == 0:
        for i in T.unroll(height):
            own[i] = V.splat(0.0)
    else:
        for i in T.unroll(height):
            own[i] = sums[top + i, v]
    first = V.keep(part.place(v, 0))
    for word in T.serial(part.words):
        right = V.keep(part.block[first + word])
        for i in T.unroll(height):
            own[i] = fma(part.panel[word, i] if part.is_by_word else part.panel[i, word], right, own[i])
    for i in T.unroll(height):
        sums[top + i, v] = P.even_lanes(own[i]) if is_narrow else own[i]
