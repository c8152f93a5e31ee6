"""How an accelerator's kernel finds the experts' rows, which the host never sees.

The rows are cut into even *windows*. An expert's rows are cut into tiles from its first row on, and a window takes the
tiles that begin in it, and those of its own rows that no expert has. One weight is a stack of one, which has every row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from cann_ops_tilelang.backends.deferred import Language, builder
from cann_ops_tilelang.linear.weight import Experts
from cann_ops_tilelang.runtime import Call

Expr: TypeAlias = Any
T: Any = Language("tilelang.language")

LONGEST_SIDE = 2**30
"""Rows and columns have 32-bit numbers, to which a tile's size or the alignment is added."""


@dataclass(frozen=True)
class Layout:
    """A kernel's parameters that describe the rows."""

    ends: Any
    experts: Expr
    """Zero for one weight."""
    alignment: Expr
    rows: Expr
    window: Expr


@dataclass(frozen=True)
class RowTile:
    """Rows of one expert, or of none if they are a gap. There may be no rows at all."""

    expert: Expr
    top: Expr
    rows: Expr
    is_gap: Expr


def require_sides(call: Call, rows: int, stack_shape: Sequence[int]) -> None:
    """Refuse activations or a stack `(..., N, K)` with more rows or columns than a kernel can number."""
    *stack, width = stack_shape
    call.require_at_most("row or column count", max(rows, math.prod(stack), width), LONGEST_SIDE)


def are_few(experts: Experts | None, rows: int, most: int) -> bool:
    """Tell whether the average weight has at most so many rows."""
    return rows <= most * (len(experts.ends) if experts else 1)


def arguments(call: Call, experts: Experts | None, rows: int, tile_rows: int) -> tuple[Tensor, int, int, int, int]:
    """Return the values for a `Layout`. A window is an even share of the rows, so that it has about one tile."""
    if experts is None:
        return call.empty((1,), torch.int32), 0, 1, rows, tile_rows
    count = len(experts.ends)
    alignment, share = min(experts.alignment, max(rows, 1)), -(-rows // count)
    return experts.ends.contiguous(), count, alignment, rows, min(share, tile_rows)


def parameters() -> Layout:
    """Append a `Layout` to the kernel that is being traced."""
    ends = builder.arg("ends", T.Tensor((T.dynamic("listed"),), "int32"))
    return Layout(ends, *(builder.arg(name, T.int32()) for name in ("experts", "alignment", "rows", "window")))


def _aligned(layout: Layout, row: Expr) -> Expr:
    return T.truncdiv(row + layout.alignment - 1, layout.alignment) * layout.alignment


@T.macro
def next_tile(layout: Layout, cursor: T.Ref, limit: Expr, tile_rows: int) -> RowTile:
    """Return the tile of the expert or the gap at `cursor`, in a window that ends at `limit`, and move past it.

    The search keeps the nearest ends on both sides of the row. So whatever they hold, the spans do not overlap, and
    stay within the rows.
    """
    expert, high = T.alloc_var("int32", 0), T.alloc_var("int32", layout.experts)
    top, end = T.alloc_var("int32", 0), T.alloc_var("int32", layout.rows)
    while expert < high:
        middle = T.alloc_var("int32", (expert + high) >> 1)
        found = T.alloc_var("int32", layout.ends[middle])
        if found > cursor:
            end = T.min(end, found)
            high = middle
        else:
            top = T.max(top, found)
            expert = middle + 1
    top = T.if_then_else(expert < T.max(layout.experts, 1), T.min(_aligned(layout, top), end), end)
    gap = T.alloc_var("int32", T.Select(cursor < top, 1, 0))
    if cursor < top:
        expert = 0
        end = T.min(top, limit)
        top = cursor
    else:
        top += T.truncdiv(cursor - top + (tile_rows - 1), tile_rows) * tile_rows
    rows = T.alloc_var("int32", T.Select(top < limit, T.max(T.min(end - top, tile_rows), 0), 0))
    cursor = end
    return RowTile(expert, top, rows, gap != 0)


def span_of(layout: Layout, expert: Expr) -> tuple[Expr, Expr]:
    """Return an expert's first row and its end, both within the rows. Wrong ends may leave the end before the first."""
    before, end = (T.max(T.min(layout.ends[each], layout.rows), 0) for each in (T.max(expert - 1, 0), expert))
    return T.if_then_else(expert > 0, T.min(_aligned(layout, before), layout.rows), 0), end
