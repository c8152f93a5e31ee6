"""A token cast at the end of a kernel whose tasks are rows. The kernel makes a row in pieces, and casts each."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.backends.cpu.replay import CACHE_LINE
from cann_ops_tilelang.codec.cpu import casting, launching, matrix
from cann_ops_tilelang.codec.cpu.tiles import Element, Tile, Values
from cann_ops_tilelang.codec.cpu.variants import TILE_BLOCKS, TILE_ELEMENTS, WHOLE_ROW, Cast
from cann_ops_tilelang.codec.fusion import Fusion
from cann_ops_tilelang.runtime import Call

_PIECE = 2048  # its fp32 values stay in the L1 cache


def launch(
    call: Call,
    kernel_for: Callable[[Cast | None], Callable[..., None]],
    rows: int,
    traffic: int,
    inputs: Sequence[Any],
    fusion: Fusion | None,
) -> None:
    """Run a kernel that has parameters for its row and for `inputs`, and then `parameters`."""

    def by_rows(cast: Cast, _tiles: int, _traffic: int, *arguments: Any) -> None:
        kernel_for(cast)(rows, traffic, *arguments)

    if fusion is None:
        kernel_for(None)(rows, traffic, *inputs)
    else:
        launching.cast(call, lambda cast: partial(by_rows, cast), inputs, *fusion)


def parameters(cast: Cast | None) -> Any:
    """Append the cast's parameters, if there is one, to the kernel that is being traced."""
    return None if cast is None else casting.parameters(cast)


def piece(cast: Cast | None) -> int:
    """Return the most columns that `quantize` takes. They are whole groups, and whole runs."""
    if cast is None or cast.target.width == WHOLE_ROW:
        return TILE_ELEMENTS
    unit = math.lcm(cast.target.width, V.RUN)
    return max(min(_PIECE, TILE_BLOCKS * cast.target.width) // unit, 1) * unit


@dataclasses.dataclass(frozen=True)
class Pieces:
    """Room for the values of some pieces."""

    buffer: V.Buffer
    dtype: torch.dtype
    are_cut: bool = False
    """Whether they stand for fp32 values, as `V.cut_to_bfloat` gives them."""

    def at(self, which: V.Expr, column: V.Expr) -> V.Expr:
        return self.buffer[which, V.div(column, V.lanes()) if self.buffer.dtype == V.FLOATS else column]

    def get(self, which: V.Expr, column: V.Expr, count: V.Expr) -> V.Expr:
        return matrix.load(self.at(which, column), count)

    def put(self, which: V.Expr, column: V.Expr, values: V.Expr) -> None:
        """Hold a whole vector. It has zeros past the row's end, unless that is also a group's."""
        _put(self.at(which, column), V.cut_to_bfloat(values) if self.are_cut else values)


@T.macro
def _put(first: T.Ref, values: V.Expr) -> None:
    if first.dtype == V.FLOATS:
        first = values
    else:
        V.store(first, values, V.lanes())


def alloc_pieces(cast: Cast | None, dtype: torch.dtype, count: int = 1) -> Any:
    """Allocate `Pieces` for a cast of values that are rounded to `dtype`, if there is a cast."""
    if cast is None:
        return None
    # Scales that are powers of two, and the codes under them, depend only on comparisons with numbers of few bits.
    if dtype == torch.float32 and cast.scaling == "ceil" and cast.may_stay_narrow(torch.bfloat16):
        return dataclasses.replace(alloc_exact(cast, torch.bfloat16, count), are_cut=True)
    return alloc_exact(cast, dtype, count)


def alloc_exact(cast: Cast, dtype: torch.dtype, count: int) -> Pieces:
    """Allocate `Pieces` that give back what is put. In the order of a vector's lanes, fp32 is spared three shuffles."""
    if dtype == torch.float32 and cast.target.width % V.lanes() == 0:
        return Pieces(T.alloc_local((count, piece(cast) // V.lanes()), V.FLOATS), dtype)
    return Pieces(T.alloc_local((count, piece(cast)), V.storage(dtype)), dtype)


def quantize(
    target: casting.Parameters,
    row: V.Expr,
    left: V.Expr,
    columns: V.Expr,
    held: Pieces,
    which: V.Expr = 0,
    upcoming: Sequence[Element] = (),
) -> None:
    """Cast a piece, which starts with a group. `upcoming` are prefetched a row below it."""
    one, zero, is_rightmost = T.int64(1), T.int64(0), left + columns == target.columns
    tile = Tile(row, one, left, columns, one, row, row + 1 == target.period, is_rightmost, one, zero)
    is_aligned = V.mod(left, V.RUN) + V.mod(target.data.strides[0], CACHE_LINE) == 0
    bypasses_cache = V.keep(T.if_then_else(is_aligned, target.bypasses_cache, zero))
    values = Values(held.dtype, lambda _, column: held.at(which, column - left), upcoming)
    casting.quantize(dataclasses.replace(target, bypasses_cache=bypasses_cache), tile, values)
