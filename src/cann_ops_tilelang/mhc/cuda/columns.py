"""Sums over tokens of a narrow matrix. A block's threads lie on it as whole rows, so that each keeps one column."""

from typing import NamedTuple

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T


class Columns(NamedTuple):
    """How a block lies on a matrix of this width."""

    width: int

    @property
    def rows(self) -> int:
        return max(C.THREADS // self.width, 1)

    @property
    def threads(self) -> int:
        return self.rows * self.width

    def own(self) -> C.Expr:
        """Return this thread's column."""
        return C.thread() % self.width

    def turns(self, block: C.Expr, blocks: C.Expr, tokens: C.Expr) -> C.Expr:
        """Return how many tokens this thread has."""
        return T.truncdiv(tokens - self.token(block, blocks, 0) + blocks * self.rows - 1, blocks * self.rows)

    def token(self, block: C.Expr, blocks: C.Expr, turn: C.Expr) -> C.Expr:
        return (C.wide(block) + turn * blocks) * self.rows + C.thread() // self.width


@T.macro
def add_up(columns: Columns, own: C.Buffer) -> C.Buffer:
    """Return shared memory whose element `[k, column]` is the sum of `own[k]` over that column's threads."""
    count = own.shape[0]
    sums = T.alloc_shared((count, columns.threads), "float32")
    for k in T.unroll(count):
        sums[k, C.thread()] = own[k]
    T.sync_threads()
    if C.thread() < columns.width:
        for k in T.unroll(count):
            for row in T.serial(1, columns.rows):
                own[k] += sums[k, row * columns.width + C.thread()]
            sums[k, C.thread()] = own[k]
    T.sync_threads()
    return sums


@T.macro
def total(sums: C.Buffer, k: C.Expr, start: C.Expr, stop: C.Expr) -> C.Expr:
    """Return the sum of some columns of what `add_up` gave."""
    result = C.floats(1)
    result[0] = 0
    for column in T.serial(start, stop):
        result[0] += sums[k, column]
    return result[0]
