"""The random numbers that `codec.stochastic` defines, a vector at a time."""

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import scales
from cann_ops_tilelang.codec.cpu.elements import cut_off
from cann_ops_tilelang.codec.cpu.tiles import Operands, Tile
from cann_ops_tilelang.codec.cpu.variants import TILE_BLOCKS, WHOLE_ROW, Encoding
from cann_ops_tilelang.codec.stochastic import FIRST_FACTOR, GOLDEN, NUMBER_BITS, SECOND_FACTOR


@T.macro
def digests(operands: Operands, tile: Tile, target: Encoding, across: V.Expr) -> V.Buffer:
    """Return the digests of a tile's blocks, which are one row high, row by row."""
    found = T.alloc_local((TILE_BLOCKS,), "int32")
    sums, lanes = T.alloc_local((1,), V.INTS), T.alloc_local((V.lanes(),), "int32")
    for i in T.serial(tile.rows):
        row = V.keep(tile.top + i)
        for start, length in [(0, tile.columns)] if target.width == WHOLE_ROW else V.spans(tile.columns, target.width):
            sums[0] = V.splat(0)
            for offset, count in V.vectors(length):
                column = tile.left + start + offset
                x = V.load(operands.values.at(row, column), count)
                sums[0] = sums[0] + terms(x, keys(row * operands.columns + column))
            V.store(lanes[0], sums[0], V.lanes())
            block = V.keep(i * across + scales.block_of(target, start))
            found[block] = 0
            for lane in T.serial(V.lanes()):
                found[block] += lanes[lane]
    return found


@T.macro
def digest_of(x: V.Buffer, first: V.Expr, length: V.Expr) -> V.Expr:
    """Return in every lane the digest of one block of a flat tensor."""
    sums, lanes = T.alloc_local((1,), V.INTS), T.alloc_local((V.lanes(),), "int32")
    sums[0] = V.splat(0)
    for offset, count in V.vectors(length):
        sums[0] = sums[0] + terms(V.load(x[first + offset], count), keys(first + offset))
    V.store(lanes[0], sums[0], V.lanes())
    return V.keep(V.splat(sum([lanes[lane] for lane in range(V.lanes())])))


def keys(position: V.Expr) -> V.Expr:
    """Return the keys of the elements from `position` on."""
    return V.keep(V.splat(position) * _word(2 * GOLDEN) + (V.lane_indices() * _word(2 * GOLDEN) + _word(GOLDEN)))


def terms(x: V.Expr, own_keys: V.Expr) -> V.Expr:
    """Return what each value adds to its block's digest."""
    return _fold(_fold(V.bits(x), 16) * own_keys, 16)


def words(digest: V.Expr, own_keys: V.Expr) -> V.Expr:
    """Return words whose top bits are each element's number."""
    return _fold(_fold(digest + own_keys, 16) * _word(FIRST_FACTOR), 13) * _word(SECOND_FACTOR)


def uniform(digest: V.Expr, own_keys: V.Expr) -> V.Expr:
    """Return each element's number, in [0, 1)."""
    number = V.shift_right_unsigned(words(digest, own_keys), 32 - NUMBER_BITS)
    return V.keep(V.to_floats(number) * V.splat(2.0**-NUMBER_BITS))


def _fold(words: V.Expr, shift: int) -> V.Expr:
    kept = cut_off(words)
    return kept ^ V.shift_right_unsigned(kept, shift)


def _word(value: int) -> V.Expr:
    """The lanes are signed, and their arithmetic wraps."""
    return V.splat((value + 2**31) % 2**32 - 2**31)
