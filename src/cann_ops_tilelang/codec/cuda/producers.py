"""Where a cast gets its values, a pack at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.cuda import matrices
from cann_ops_tilelang.codec.cuda.matrices import Matrix, Packs, Source


@dataclass(frozen=True)
class Producer:
    """Three macros over a thread's registers, which have *slots* for the inputs of some packs.

    They may use any tensor and scalar of their kernel. A pack of a large block is fetched twice.
    """

    clear: Callable[[], None]
    """Makes the slots that are not fetched after it give zeros."""
    fetch: Callable[[C.Expr, C.Expr, C.Expr], None]
    """Takes a slot, a row and the number of a pack that starts inside that row. It should only start loads."""
    values: Callable[[C.Expr], C.Buffer]
    """Returns a slot's fp32 values in new registers. Those past the end of the row must be zero."""
    narrow: C.Buffer | None = None
    """The slots themselves, if they hold the values in a 16-bit float type."""


Open = Callable[[Packs, int], Producer]
"""Allocates that many slots."""


def reading(source: Source) -> Producer:
    """Return the producer of a source's own values."""
    return Producer(
        partial(matrices.clear, source),
        partial(matrices.fetch, source),
        lambda slot: matrices.values(source, slot, slot),
        source.entries if source.entries.dtype.bits == 16 else None,
    )


def plain(matrix: Matrix) -> Open:
    """Open the producer of a matrix, or of a quantized pair, that is cast as it is."""
    return lambda packs, slots: reading(matrices.open_source(matrix, packs, slots))


def computed(formula: Callable[..., C.Expr], inputs: Sequence[Matrix]) -> Open:
    """Open the producer of `formula(*elements)`, with one fp32 element of each input. Zeros must give zero."""

    def open_inputs(packs: Packs, slots: int) -> Producer:
        parts = [plain(matrix)(packs, slots) for matrix in inputs]
        return Producer(partial(_clear, parts), partial(_fetch, parts), partial(_compute, formula, parts))

    return open_inputs


def _clear(parts: list[Producer]) -> None:
    for part in parts:
        part.clear()


def _fetch(parts: list[Producer], slot: C.Expr, row: C.Expr, pack: C.Expr) -> None:
    for part in parts:
        part.fetch(slot, row, pack)


@T.macro
def _compute(formula: Callable[..., C.Expr], parts: list[Producer], slot: C.Expr) -> C.Buffer:
    operands = [part.values(slot) for part in parts]
    result = C.floats(operands[0].shape[0])
    for i in T.unroll(result.shape[0]):
        result[i] = formula(*[operand[i] for operand in operands])
    return result
