"""A token cast at the end of a kernel that has its own loop over tiles. That fills a `Held`, and calls `quantize`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.codec.ascend import casting, launching
from cann_ops_tilelang.codec.ascend.decoders import Tile
from cann_ops_tilelang.codec.ascend.producers import Producer
from cann_ops_tilelang.codec.ascend.sources import Source
from cann_ops_tilelang.codec.ascend.tiling import Cast
from cann_ops_tilelang.codec.fusion import Fusion
from cann_ops_tilelang.runtime import Call

TABLE_BYTES = 4
"""The most UB that a `Held` takes for each of its values, besides their own."""


@dataclass(frozen=True)
class Held:
    """A tile of values in UB, and all else that their cast needs."""

    target: casting.Parameters
    operands: casting.Operands

    @property
    def values_ub(self) -> A.Buffer:
        return self.operands.producer.source.values_ub


def launch(
    call: Call,
    kernel_for: Callable[[Cast | None], Callable[..., None]],
    inputs: Sequence[Any],
    fusion: Fusion | None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Run a kernel that has parameters for `inputs`, and then `parameters`. It casts values of `dtype`."""
    if fusion is None:
        kernel_for(None)(*inputs)
    else:
        launching.cast(call, kernel_for, inputs, *fusion, dtype, dtype.itemsize)


def parameters(cast: Cast | None, tile: tuple[int, int]) -> Any:
    """Append those of a cast, if there is one. A row of a tile has whole words of scales, and at most 64 groups."""
    return None if cast is None else casting.parameters(cast._replace(tile=tile, chunk=tile))


def hold(target: casting.Parameters | None) -> Any:
    """Allocate a `Held`, or return `None` without a cast."""
    return None if target is None else _hold(target)


@T.macro
def _hold(target: casting.Parameters) -> Held:
    values_ub = T.alloc_shared(target.cast.tile, A.element(target.cast.dtype))
    producer = Producer(None, Source(target.cast, values_ub), {values_ub: 1}, lambda _: None, lambda _: None)
    return Held(target, casting.allocate(target, producer))


def versions(*held: Held | None) -> dict[A.Buffer, int]:
    """Return the entries for `T.annotate_buffer_versions`."""
    return {buffer: count for each in held if each is not None for buffer, count in each.operands.versions().items()}


@T.macro
def quantize(held: Held, tile: Tile) -> None:
    """Cast the values, which belong at this place of the result. It may start in any row, but with a word."""
    casting.assume_no_conflict(held.target)
    casting.cast_tile(held.target, held.operands, tile)
