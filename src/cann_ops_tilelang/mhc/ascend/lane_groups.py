"""How a token's short rows lie in registers, for use inside `T.SimdVF`.

With M streams, a token's logits are M + 2 rows of M: the pre mix, the post mix, and the rows of the matrix. A register
holds one such row for each token of a *group*, padded to a power of two of lanes. A sum down the columns then adds
registers, and a sum along a row exchanges lanes. No lane meets another token's, so a token's bits are its own, and the
lanes past the last token may hold anything.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.mhc.ascend.mix_tiling import span


@dataclass(frozen=True)
class Lanes:
    """What each lane of a group stands for."""

    streams: int
    index: A.Expr
    token: A.Expr
    column: A.Expr
    is_column: A.Expr  # false in the padding


def each(count: int) -> tuple[int, ...]:
    """Loop while the kernel is traced, so that the index is a Python integer."""
    return tuple(range(count))


@T.macro
def lanes_of(streams: int) -> Lanes:
    index = S.vci(0, "int32")
    token = S.vshrs(index, span(streams).bit_length() - 1)
    column = S.vand(index, S.vdup(span(streams) - 1, "int32"))
    is_column = S.vcmps(column, streams, op="lt")
    return Lanes(streams, index, token, column, is_column)


@T.macro
def places(lanes: Lanes, stride: int) -> A.Expr:
    """Return where the first group's first row lies in a tile whose tokens are `stride` elements apart."""
    offsets = S.vadd(S.vmuls(lanes.token, stride), lanes.column)
    return offsets


def moved(offsets: A.Expr, by: A.Expr = None) -> A.Expr:
    """Return the indices of a gather or scatter. Those keep their base, which has to be on a block of UB."""
    return T.reinterpret(offsets if by is None else S.vadds(offsets, by), "uint32x64")


@T.macro
def _partner(index: A.Expr, distance: int) -> A.Expr:
    partner = S.vxor(index, S.vdup(distance, "int32"))
    return partner


def partners(lanes: Lanes, first: int, last: int) -> list[A.Expr]:
    """Return the exchanges that join the lanes whose distance is a multiple of `first`, in runs of `last`."""
    return [_partner(lanes.index, 1 << bit) for bit in range(first.bit_length() - 1, last.bit_length() - 1)]


@T.macro
def fold(combine: Callable[..., A.Expr], value: A.Expr, exchanges: Sequence[A.Expr]) -> A.Expr:
    """Reduce over the lanes that `exchanges` join. Each of them gets the result, with the same bits."""
    if len(exchanges) == 0:
        return value
    joined = combine(value, S.vselr(value, exchanges[0]))
    return fold(combine, joined, exchanges[1:])


@T.macro
def load_matrix(tile: A.Buffer, offsets: A.Expr, first: A.Expr, lanes: Lanes) -> A.Buffer:
    """Return the matrices of the group from token `first` on, as mutable registers with zeros in the padding."""
    matrix = S.alloc_local((lanes.streams,), "float32")
    for i in each(lanes.streams):
        matrix[i] = S.vgather2(tile[0, 0], moved(offsets, (first * lanes.streams + i) * lanes.streams), lanes.is_column)
    return matrix


@T.macro
def store_matrix(tile: A.Buffer, offsets: A.Expr, first: A.Expr, lanes: Lanes, matrix: A.Buffer) -> None:
    for i in each(lanes.streams):
        S.vscatter(matrix[i], tile[0, 0], moved(offsets, (first * lanes.streams + i) * lanes.streams), lanes.is_column)
