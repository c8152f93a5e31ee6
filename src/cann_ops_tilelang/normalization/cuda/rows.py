"""How a block holds a row in its registers, and takes matrices that a call may not have."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.cuda import launching, matrices
from cann_ops_tilelang.runtime import Call

_PACK, _MOST_THREADS = 8, 512


class Shape(NamedTuple):
    """A thread has a pack in each chunk. Rows of nearly the same width share a shape, and so a kernel."""

    pack: int
    threads: int
    chunks: int

    def place(self, chunk: C.Expr) -> C.Expr:
        """Return the number of this thread's pack."""
        return C.wide(chunk * self.threads + C.thread())


def shape_of(hidden: int, values: int, pack: int = 0) -> Shape:
    """Give each thread about that many values."""
    pack = pack or math.gcd(hidden, _PACK)
    packs = hidden // pack
    threads = min(-(-packs // (values // max(pack, _PACK) * C.WARP)) * C.WARP, _MOST_THREADS)
    return Shape(pack, threads, -(-packs // threads))


def arguments(call: Call, pack: int, *given: tuple[Tensor | None, torch.dtype]) -> Iterator[Any]:
    """Yield the arguments of each matrix or vector for `matrices.parameters`. One that is `None` becomes empty."""
    for tensor, dtype in given:
        if tensor is None:
            yield from (call.empty((0,), dtype), 0)
        else:
            yield from launching.readable([launching.in_packs(torch.atleast_2d(tensor), pack)], pack)[0]


def is_given(matrix: matrices.Matrix | matrices.Source) -> C.Expr:
    return matrix.memory.shape[0] > 0


@T.macro
def fetch(source: matrices.Source, shape: Shape, t: C.Expr) -> None:
    """Load this thread's packs of a row, and zeros past its end. Nothing waits, so all loads are under way at once."""
    matrices.clear(source)
    for chunk in T.unroll(shape.chunks):
        if is_given(source) and shape.place(chunk) < source.packs.width:
            matrices.fetch(source, chunk, t, shape.place(chunk))
