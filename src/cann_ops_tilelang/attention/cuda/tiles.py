"""A warp's tiles of 16 × 16 for the tensor cores. Each lane holds four *pairs* of neighbours of a tile."""

from dataclasses import dataclass

import torch

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.cuda.tensor_cores import PIECES, load_quarters, piece_pairs

SIDE = 16
PAIRS = 4
GAP = 8
"""The elements between rows in shared memory, which put neighbouring rows in different banks."""

_HELD = 2 * PAIRS


@dataclass(frozen=True)
class Operands:
    """Some tiles in registers, for one side of the products."""

    registers: C.Buffer
    pieces: int
    is_right: bool
    """The rows of a tile on the right are the product's columns."""

    def at(self, tile: C.Expr, piece: C.Expr, pair: C.Expr = 0, i: int = 0) -> C.Expr:
        return self.registers[(tile * self.pieces + piece) * _HELD + 2 * pair + i]


def operands(dtype: torch.dtype, count: int, is_right: bool = False) -> Operands:
    pieces = PIECES if dtype == torch.float32 else 1
    return Operands(T.alloc_local((count * pieces * _HELD,), "bfloat16"), pieces, is_right)


@T.macro
def zeros(count: int) -> C.Buffer:
    """Allocate the sums of some tiles."""
    sums = C.floats(count * _HELD)
    for i in T.unroll(count * _HELD):
        sums[i] = 0.0
    return sums


def element(tile: C.Expr, pair: C.Expr) -> C.Expr:
    """Return where a pair starts among the sums."""
    return tile * _HELD + 2 * pair


def lane() -> C.Expr:
    return C.thread() % C.WARP


def warp() -> C.Expr:
    return C.thread() // C.WARP


def row(pair: C.Expr) -> C.Expr:
    """Return the row of one of this lane's pairs, in a tile of sums or on the left."""
    return lane() // 4 + pair % 2 * 8


def column(pair: C.Expr) -> C.Expr:
    """Likewise, its first column."""
    return lane() % 4 * 2 + pair // 2 * 8


@T.macro
def set_pair(held: Operands, tile: C.Expr, pair: C.Expr, values: C.Buffer) -> None:
    """Round or cut two fp32 values, which this uses up, into a pair."""
    # Within one scope, TileLang reads the source of a vector's conversion once, even if it has changed since.
    for piece in T.unroll(held.pieces):
        C.move(held.at(tile, piece, pair), values[0], 2)
        if held.pieces > 1:
            for i in (0, 1):
                values[i] -= T.cast(held.at(tile, piece, pair, i), "float32")


def _corner(held: Operands, pair: C.Expr, is_transposed: bool) -> tuple[C.Expr, C.Expr]:
    """Return the top and the left, in memory, of the quarter of a tile that a pair belongs to."""
    return (pair % 2 * 8, pair // 2 * 8) if held.is_right == is_transposed else (pair // 2 * 8, pair % 2 * 8)


@T.macro
def load(held: Operands, tile: C.Expr, staged: C.Buffer, top: C.Expr, left: C.Expr, is_transposed: bool) -> None:
    """Fill a tile from shared memory. All lanes must come here."""
    if held.pieces == 1:
        down, right = _corner(held, lane() // 8, is_transposed)
        load_quarters(held.at(tile, 0), staged[top + down + lane() % 8, left + right], is_transposed)
    else:
        values = C.floats(2)
        for pair in T.unroll(PAIRS):
            down, right = _corner(held, pair, is_transposed)
            if is_transposed:
                for i in (0, 1):
                    values[i] = staged[top + down + column(0) + i, left + right + row(0)]
            else:
                C.move(values[0], staged[top + down + row(0), left + right + column(0)], 2)
            set_pair(held, tile, pair, values)


@T.macro
def multiply(sums: C.Buffer, tile: C.Expr, left: Operands, of_left: C.Expr, right: Operands) -> None:
    """Add a tile on the left times the transposed first tile on the right to one of the sums."""
    for i, j in piece_pairs(left.pieces):
        for half in (0, 2):
            C.multiply_tiles(sums[element(tile, half)], left.at(of_left, i), right.at(0, j, half))


@T.macro
def await_copies(groups_left: int) -> None:
    """Wait until the block's copies have arrived, but for those of the latest groups."""
    T.ptx_wait_group(groups_left)
    T.sync_threads()
