"""A block's product of two matrices on the Cube, for one tile of sums, and that tile's way out.

The operands reach L1 a *step* along the sums at a time, in the orientation that they have in GM, and L0 a *slice* at a
time. A product covers only the columns that exist, and other rows spoil only their own sums. So nothing is padded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T

_STAGES = 2
_FRACTAL = 16
_SLICE_BYTES = 32 * 1024  # two fill L0A or L0B


class Tiling(NamedTuple):
    """The rows and columns of a tile of sums, and the length of a step. It has at most `A.STEP` columns."""

    dtype: torch.dtype
    rows: int
    columns: int
    depth: int

    @property
    def slice(self) -> int:
        return min(self.depth, _SLICE_BYTES // self.dtype.itemsize // max(self.rows, self.columns))

    def shape(self, side: int, is_transposed: bool) -> tuple[int, int]:
        """Return that of an operand in L1."""
        return (self.depth, side) if is_transposed else (side, self.depth)


@dataclass(frozen=True)
class Operand:
    """A matrix, of which a tile takes the rows from `first` on. If it `is_transposed`, those are columns."""

    fill: Callable[[A.Buffer, A.Expr, A.Expr], Any]
    """Takes a buffer in L1, and the row and the column at which it begins."""
    first: A.Expr
    is_transposed: bool

    def corner(self, start: A.Expr) -> tuple[A.Expr, A.Expr]:
        return (start, self.first) if self.is_transposed else (self.first, start)


@dataclass(frozen=True)
class Buffers:
    """Those of the Cube, and those of a vector core, which finishes half of the rows."""

    tiling: Tiling
    left_l1: A.Buffer
    right_l1: A.Buffer
    left_l0: A.Buffer
    right_l0: A.Buffer
    sums: A.Buffer
    sums_ub: A.Buffer
    results_ub: A.Buffer


@T.macro
def allocate(tiling: Tiling, transposes_left: bool, transposes_right: bool, out_dtype: torch.dtype) -> Buffers:
    element = A.element(tiling.dtype)
    if tiling.dtype == torch.float32:
        T.set_hf32_mode(None)
    left_l1 = T.alloc_l1(tiling.shape(tiling.rows, transposes_left), element)
    right_l1 = T.alloc_l1(tiling.shape(tiling.columns, transposes_right), element)
    left_l0 = T.alloc_l0a((tiling.rows, tiling.slice), element)
    right_l0 = T.alloc_l0b((tiling.columns, tiling.slice), element)
    sums = T.alloc_l0c((tiling.rows, tiling.columns), "float32")
    sums_ub = T.alloc_shared((tiling.rows // 2, tiling.columns), "float32")
    is_in_place = out_dtype == torch.float32 and tiling.columns == A.STEP
    results_ub = sums_ub if is_in_place else T.alloc_shared((tiling.rows // 2, A.STEP), A.element(out_dtype))
    T.annotate_buffer_versions(
        {left_l1: _STAGES, right_l1: _STAGES, left_l0: _STAGES, right_l0: _STAGES, sums: 1, sums_ub: 1, results_ub: 1}
    )
    return Buffers(tiling, left_l1, right_l1, left_l0, right_l0, sums, sums_ub, results_ub)


@T.macro
def copy_in(matrix: A.Buffer, first: A.Expr, height: A.Expr, tile_l1: A.Buffer, top: A.Expr, left: A.Expr) -> None:
    """Be the `fill` of an operand that is `height` rows of a matrix, from the row `first` on."""
    rows, columns = T.min(tile_l1.shape[0], height - top), T.min(tile_l1.shape[1], matrix.shape[1] - left)
    start = first + top
    T.assume(start + rows <= matrix.shape[0])  # else TileLang would clamp the copy, and pad it
    T.copy(matrix[start : start + rows, left : left + columns], tile_l1[:rows, :columns])


def _whole_fractals(count: A.Expr, most: int) -> A.Expr:
    return T.min(T.ceildiv(T.max(count, 1), _FRACTAL), most // _FRACTAL) * _FRACTAL


@T.macro
def _load_slice(l1: A.Buffer, l0: A.Buffer, is_transposed: bool, side: A.Expr, start: A.Expr, k: A.Expr) -> None:
    depth = _whole_fractals(k, int(l0.shape[1]))
    if is_transposed:
        T.copy(l1[start : start + depth, :side], l0[:side, :depth], transpose=True)
    else:
        T.copy(l1[:side, start : start + depth], l0[:side, :depth])


@T.macro
def multiply(buffers: Buffers, left: Operand, right: Operand, rows: A.Expr, length: A.Expr) -> None:
    """Leave sums of `length` products for `store`, in at least `rows` rows. With no length they hold anything."""
    tiling = buffers.tiling
    m, n = _whole_fractals(rows, tiling.rows), tiling.columns
    for step in T.serial(T.ceildiv(length, tiling.depth)):
        with T.Stage(0):  # a loop that keeps its order spares the scheduler a long search
            left.fill(buffers.left_l1, *left.corner(step * tiling.depth))
            right.fill(buffers.right_l1, *right.corner(step * tiling.depth))
        rest = T.min(length - step * tiling.depth, tiling.depth)
        for part in T.serial(T.ceildiv(rest, tiling.slice)):
            start = part * tiling.slice
            k = T.max(T.min(rest - start, tiling.slice), 1)
            with T.Stage(0), T.Task():
                _load_slice(buffers.left_l1, buffers.left_l0, left.is_transposed, m, start, k)
                _load_slice(buffers.right_l1, buffers.right_l0, right.is_transposed, n, start, k)
            is_first = step == 0 and part == 0
            T.gemm(
                buffers.left_l0[:m, :k],
                buffers.right_l0[:, :k],
                buffers.sums[:m, :],
                transpose_B=True,
                clear_accum=is_first,
            )
    with T.Stage(0):
        T.dual_copy(buffers.sums[:m, :], buffers.sums_ub[: m // 2, :])


@dataclass(frozen=True)
class Place:
    """Where a tile of sums goes in a result."""

    result: A.Buffer
    top: A.Expr
    rows: A.Expr
    left: A.Expr

    def columns(self, tiling: Tiling) -> A.Expr:
        return T.min(tiling.columns, self.result.shape[1] - self.left)


@T.macro
def store(
    buffers: Buffers, vector_core: A.Expr, place: Place, length: A.Expr, addend: Callable[[], A.Pair] | None = None
) -> None:
    """Round and write one core's half of what `multiply` has left, plus `addend()`. With no `length`, write zeros."""
    share, columns = _whole_fractals(place.rows, buffers.tiling.rows) // 2, place.columns(buffers.tiling)
    with T.SimdVF():
        has_sums = A.both(S.vcmps(S.vdup(length, "int32"), 0, op="gt"))
        if addend is not None:
            terms = addend()
        for row in T.serial(share):
            values = A.mutable(A.load(buffers.sums_ub[row, 0]))
            if addend is not None:
                A.add(values, terms)
            A.store(buffers.results_ub[row, 0], A.padded(values, has_sums))
    top, rows = place.top + vector_core * share, T.max(T.min(share, place.rows - vector_core * share), 0)
    T.copy(buffers.results_ub[:rows, :columns], place.result[top : top + rows, place.left : place.left + columns])
