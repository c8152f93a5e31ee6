"""Where a cast gets its values, a chunk at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend import decoders
from cann_ops_tilelang.codec.ascend.decoders import Tile
from cann_ops_tilelang.codec.ascend.sources import Source
from cann_ops_tilelang.codec.ascend.storage import Storage
from cann_ops_tilelang.codec.ascend.tiling import STAGES, STEP, Cast
from cann_ops_tilelang.codec.ascend.windows import Buffer, Expr


@dataclass(frozen=True)
class Producer:
    """Buffers in UB, and two macros that fill them for a chunk.

    They may use any tensor and scalar of their kernel. A chunk of a tile that is too large for UB comes twice.
    """

    columns: Expr
    """Those of the matrix of values."""
    source: Source
    versions: dict[Buffer, int]
    """Its entries for `T.annotate_buffer_versions`: `STAGES` for a buffer that is copied, else 1."""
    fetch: Callable[[Tile], None]
    """Copies the chunk's inputs into UB."""
    prepare: Callable[[Tile], None]
    """Makes the `source` ready to be loaded from, a barrier included. It runs in the cast's own `T.SimdVF`."""


@T.macro
def plain(cast: Cast, x: Buffer) -> Producer:
    """Return the producer of a matrix that is cast as it is."""
    values_ub = T.alloc_shared(cast.chunk, x.dtype)
    return Producer(
        x.shape[1], Source(cast, values_ub), {values_ub: STAGES}, partial(copy_in, x, values_ub), lambda _: None
    )


@T.macro
def decoded(cast: Cast, storage: Storage, data: Buffer, sf: Buffer) -> Producer:
    """Return the producer of a quantized pair's values. The cast's dtype is the storage's."""
    reader = decoders.allocate(storage, cast.chunk, A.element(cast.dtype))
    macros = partial(decoders.fetch, reader, data, sf), partial(decoders.spread_scales, reader)
    return Producer(
        data.shape[1] * storage.format.per_byte, Source(cast, None, reader), reader.versions(STAGES), *macros
    )


def computed(cast: Cast, formula: Callable[..., A.Pair], inputs: Sequence[Buffer]) -> Producer:
    """Return the producer of `formula(*steps)`, with a step of each input as `A.load` gives it.

    The values are rounded to the cast's dtype. `value_bytes` is the inputs' sizes plus half of that dtype's.
    """
    inputs_ub = [T.alloc_shared(cast.chunk, matrix.dtype) for matrix in inputs]
    values_ub = T.alloc_shared(cast.chunk, A.element(cast.dtype))

    def fetch(chunk: Tile) -> None:
        for matrix, buffer in zip(inputs, inputs_ub, strict=True):
            copy_in(matrix, buffer, chunk)

    versions = dict.fromkeys(inputs_ub, STAGES) | {values_ub: 1}
    prepare = partial(_compute, formula, inputs_ub, values_ub)
    return Producer(inputs[0].shape[1], Source(cast, values_ub), versions, fetch, prepare)


@T.macro
def copy_in(matrix: Buffer, buffer: Buffer, chunk: Tile) -> None:
    """Copy a chunk of a matrix into UB."""
    row, left, height, columns = chunk.rows_before + chunk.top, chunk.left, chunk.height, chunk.width
    T.copy(matrix[row : row + height, left : left + columns], buffer[:height, :columns])


@T.macro
def _compute(formula: Callable[..., A.Pair], inputs_ub: list[Buffer], values_ub: Buffer, chunk: Tile) -> None:
    for row, step in T.grid(chunk.height, T.ceildiv(chunk.width, STEP)):
        A.store(values_ub[row, step * STEP], formula(*[A.load(buffer[row, step * STEP]) for buffer in inputs_ub]))
    S.mem_bar("VST_VLD")
