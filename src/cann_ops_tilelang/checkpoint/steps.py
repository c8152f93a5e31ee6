"""What becomes of one tensor. A step is done in pieces, which are small enough to stay in cache and share nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang.checkpoint.cpu.sums import squares
from cann_ops_tilelang.checkpoint.schemes import Scheme, scale_shape
from cann_ops_tilelang.checkpoint.shards import DTYPES, Entry, Stored, Writer

PIECE_BYTES = 7 << 20
"""Large, to spread Python's cost, but under the size from which a cast writes past the caches."""


class Piece(NamedTuple):
    """A run of rows with the rows of their scales, or in a copy a run of bytes."""

    first: int
    size: int
    first_scale: int = 0


class Done(NamedTuple):
    """What a piece read of its main tensor, and if it was quantized `Σ error²` and `Σ weight²`."""

    nbytes: int
    squares: tuple[float, float] | None = None


@dataclass(frozen=True)
class Copy:
    tensor: Stored

    @property
    def inputs(self) -> tuple[Stored, ...]:
        return (self.tensor,)

    @property
    def outputs(self) -> tuple[Entry, ...]:
        return (self.tensor,)

    def pieces(self) -> Iterator[Piece]:
        total = self.tensor.nbytes
        return (Piece(first, min(PIECE_BYTES, total - first)) for first in range(0, total, PIECE_BYTES))

    def run(self, piece: Piece, writer: Writer) -> Done:
        writer.write(self.tensor, piece.first, self.tensor.read(piece.first, piece.size))
        return Done(piece.size)


@dataclass(frozen=True)
class Encode:
    tensor: Stored
    scheme: Scheme

    @property
    def inputs(self) -> tuple[Stored, ...]:
        return (self.tensor,)

    @property
    def outputs(self) -> tuple[Entry, ...]:
        name, (rows, columns), scheme = self.tensor.name, self.tensor.shape, self.scheme
        return (
            Entry.of(name + scheme.code_suffix, scheme.code_dtype, (rows, columns // scheme.per_byte)),
            Entry.of(name + scheme.scale_suffix, scheme.scale_dtype, scale_shape(scheme, self.tensor.shape)),
        )

    def pieces(self) -> Iterator[Piece]:
        return _runs_of_blocks(self.tensor, self.scheme)

    def run(self, piece: Piece, writer: Writer) -> Done:
        weight = self.tensor.rows(piece.first, piece.size)
        codes, scales = self.scheme.encode(weight)
        sums = squares(weight, self.scheme.decode(codes, scales, weight.dtype))
        if not math.isfinite(sums[0]) and (found := _not_finite(weight, piece, self.tensor)):
            raise ValueError(f"{self.tensor} is not finite: it has {found}")
        code_entry, scale_entry = self.outputs
        writer.write_rows(code_entry, piece.first, codes)
        writer.write_rows(scale_entry, piece.first_scale, scales)
        return Done(weight.nbytes, sums)


@dataclass(frozen=True)
class Decode:
    tensor: Stored
    scales: Stored
    scheme: Scheme
    result: Entry

    @property
    def inputs(self) -> tuple[Stored, ...]:
        return self.tensor, self.scales

    @property
    def outputs(self) -> tuple[Entry, ...]:
        return (self.result,)

    def pieces(self) -> Iterator[Piece]:
        return _runs_of_blocks(self.result, self.scheme)

    def run(self, piece: Piece, writer: Writer) -> Done:
        codes = self.tensor.rows(piece.first, piece.size)
        scales = self.scales.rows(piece.first_scale, -(-piece.size // self.scheme.block[0]))
        weight = self.scheme.decode(codes, scales, DTYPES[self.result.dtype])
        if not math.isfinite(squares(weight, weight)[0]):
            raise ValueError(
                f"{self.tensor} dequantizes to {_not_finite(weight, piece, self.result)}: its code or its scale in "
                f"{self.scales.name} is not finite, or their product is too large for {weight.dtype}"
            )
        writer.write_rows(self.result, piece.first, weight)
        return Done(codes.nbytes)


Step = Copy | Encode | Decode


def _runs_of_blocks(weight: Entry, scheme: Scheme) -> Iterator[Piece]:
    """Cut each matrix of a stack into pieces of whole blocks."""
    if not weight.nbytes:
        return
    (*stack, rows, _), height = weight.shape, scheme.block[0]
    step = max(PIECE_BYTES // (weight.row_bytes * height), 1) * height
    for matrix in range(math.prod(stack)):
        for row in range(0, rows, step):
            yield Piece(matrix * rows + row, min(step, rows - row), matrix * -(-rows // height) + row // height)


def _not_finite(rows: Tensor, piece: Piece, weight: Entry) -> str:
    """Describe the first such element of a piece, if it has one."""
    is_finite = rows.isfinite()
    if is_finite.all():
        return ""
    row, column = divmod(int(is_finite.byte().argmin()), rows.shape[1])
    matrix, row_in_matrix = divmod(piece.first + row, weight.shape[-2])
    place = f"{float(rows[row, column])} at [{row_in_matrix}, {column}]"
    return f"{place} of matrix {matrix}" if len(weight.shape) > 2 else place
