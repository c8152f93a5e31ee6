"""The part of a matrix that one task quantizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import scales
from cann_ops_tilelang.codec.cpu.variants import Cast


@dataclass(frozen=True)
class Tile:
    """One task's part of the matrix."""

    top: V.Expr
    rows: V.Expr
    left: V.Expr
    columns: V.Expr
    block_rows: V.Expr
    """The height of a block."""
    first_block_row: V.Expr
    """The tile's first row of blocks, as the scale tensor counts them."""
    is_lowest: V.Expr
    is_rightmost: V.Expr
    next_down: V.Expr
    """From an element to its counterpart in the next tile, in rows."""
    next_right: V.Expr


Element = Callable[[V.Expr, V.Expr], V.Expr]
"""Gives the element of a buffer for a row and a column of the matrix."""


@dataclass(frozen=True)
class Values:
    """The values of a tile, in memory that the cast may read twice."""

    dtype: torch.dtype
    at: Element
    inputs: Sequence[Element] = ()
    """What they were made from, for any row and column. The cast prefetches the next tile's part of each."""
    mantissa: int = 23
    """No value has more bits after its leading one."""


@dataclass(frozen=True)
class Operands:
    """A tile's values, and where its results go."""

    values: Values
    data: V.Buffer
    sf: V.Buffer
    columns: V.Expr
    bound: V.Expr
    bypasses_cache: V.Expr
    tensor_scale: V.Buffer
    importance: V.Buffer


@T.macro
def locate(
    cast: Cast,
    task: V.Expr,
    period: V.Expr,
    columns: V.Expr,
    block_rows: V.Expr,
    tile_rows: V.Expr,
    tile_columns: V.Expr,
) -> Tile:
    """Number the tiles from left to right, then downwards, then by batch."""
    across = V.keep(V.ceil_div(columns, tile_columns))
    down = V.keep(V.ceil_div(period, tile_rows))
    band = V.keep(V.div(task, across))
    batch = V.keep(V.div(band, down))
    top = V.keep((band - batch * down) * tile_rows)
    left = V.keep((task - band * across) * tile_columns)
    rows = V.keep(T.min(tile_rows, period - top))
    is_rightmost = left + tile_columns >= columns
    return Tile(
        top=V.keep(batch * period + top),
        rows=rows,
        left=left,
        columns=V.keep(T.min(tile_columns, columns - left)),
        block_rows=block_rows,
        first_block_row=V.keep(
            batch * scales.padded(cast.target, V.ceil_div(period, block_rows)) + V.div(top, block_rows)
        ),
        is_lowest=top + tile_rows >= period,
        is_rightmost=is_rightmost,
        next_down=V.keep(T.if_then_else(is_rightmost, rows, 0)),
        next_right=V.keep(T.if_then_else(is_rightmost, -left, tile_columns)),
    )


def rows_of(tile: Tile, i: V.Expr) -> V.Expr:
    """Loop over the matrix rows of the tile's `i`th row of blocks."""
    return T.serial(tile.top + i * tile.block_rows, tile.top + T.min((i + 1) * tile.block_rows, tile.rows))


@T.macro
def prefetch(operands: Operands, tile: Tile, row: V.Expr, column: V.Expr, count: int = 0) -> None:
    """Start to fetch a vector's counterpart in the next tile."""
    for element in operands.values.inputs:
        V.prefetch(element(row + tile.next_down, column + tile.next_right), count)
