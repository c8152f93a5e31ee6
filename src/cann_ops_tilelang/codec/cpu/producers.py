"""Where a cast gets the values of a tile.

A producer is a macro `produce(tile, consume)` that calls `consume(values)`, which casts them. It may read any tensor
and scalar of its kernel, and write further results for the tile's rows and columns, which no other task has.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import decoding
from cann_ops_tilelang.codec.cpu.tiles import Element, Tile, Values
from cann_ops_tilelang.codec.cpu.variants import TILE_ELEMENTS, Cast, Encoding

Consume = Callable[[Values], None]
Producer = Callable[[Tile, Consume], None]
Formula = Callable[[V.Expr, V.Expr, V.Expr], V.Expr]
"""Gives the fp32 vector of a row, a first column and a count."""


def plain(x: V.Buffer, dtype: torch.dtype) -> Producer:
    """Return the producer of a matrix that is cast as it is."""
    at = _elements_of(x)
    return lambda _, consume: consume(Values(dtype, at, [at]))


def computed(formula: Formula, inputs: Sequence[V.Buffer] = (), dtype: torch.dtype = torch.float32) -> Producer:
    """Return the producer of a formula's values, rounded to `dtype`. The matrices `inputs` are prefetched."""
    return partial(_compute, formula, list(map(_elements_of, inputs)), dtype)


def decoded(cast: Cast, encoding: Encoding, data: V.Buffer, sf: V.Buffer, block_rows: V.Expr) -> Producer:
    """Return the producer of a quantized pair's values."""
    return lambda tile, consume: _decode(
        cast, decoding.reader(encoding, data, sf, block_rows, data.shape[0]), tile, consume
    )


def alloc_tile(tile: Tile, dtype: torch.dtype) -> Element:
    """Allocate room for a tile's values."""
    buffer = T.alloc_local((TILE_ELEMENTS,), V.storage(dtype))
    return lambda row, column: buffer[(row - tile.top) * tile.columns + column - tile.left]


@T.macro
def _compute(formula: Formula, inputs: list[Element], dtype: torch.dtype, tile: Tile, consume: Consume) -> None:
    values = Values(dtype, alloc_tile(tile, dtype), inputs)
    for row in T.serial(tile.top, tile.top + tile.rows):
        for offset, count in V.vectors(tile.columns):
            V.store(values.at(row, tile.left + offset), formula(row, tile.left + offset, count), count)
    consume(values)


@T.macro
def _decode(cast: Cast, source: decoding.Reader, tile: Tile, consume: Consume) -> None:
    """Under scales that are powers of two the values fit bf16, whose encoder is the faster. Otherwise start again."""
    is_done = False
    if cast.may_stay_narrow(torch.bfloat16):
        narrow = Values(torch.bfloat16, alloc_tile(tile, torch.bfloat16), [source.at], source.encoding.format.mantissa)
        is_done = _decode_tile(source, narrow, tile)
        if is_done:
            consume(narrow)
    if not is_done:
        wide = Values(torch.float32, alloc_tile(tile, torch.float32), [source.at])
        _decode_tile(source, wide, tile)
        consume(wide)


@T.macro
def _decode_tile(source: decoding.Reader, held: Values, tile: Tile) -> V.Expr:
    """Fill `held`, and tell whether the values have no more bits than it says."""
    lost = T.alloc_local((1,), V.INTS)
    lost[0] = V.splat(0)
    corners = tile.top, tile.top + tile.rows, tile.left, tile.left + tile.columns
    decoding.decode(source, *corners, partial(_hold, held, lost), held.dtype == torch.bfloat16)
    return V.keep(T.cast(V.has_bits(lost[0], (1 << 23 - held.mantissa) - 1), "int32")) == 0


@T.macro
def _hold(held: Values, lost: V.Buffer, row: V.Expr, column: V.Expr, values: V.Expr, count: V.Expr) -> None:
    if held.dtype == torch.float32 or values.dtype == V.HALVES:
        V.store(held.at(row, column), values, count)
    else:
        lost[0] = lost[0] | V.bits(values)
        V.store(held.at(row, column), V.high_halves(V.bits(values)), count)


def _elements_of(x: V.Buffer) -> Element:
    return lambda row, column: x[row, column]
