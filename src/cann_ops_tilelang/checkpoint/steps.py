"""What becomes of one tensor. A step is done in pieces, which are small enough to stay in cache and share nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.checkpoint.cpu.sums import column_bits, joined, squares
from cann_ops_tilelang.checkpoint.encodings import Encoding, Measure
from cann_ops_tilelang.checkpoint.shards import FLOATS, Entry, Stored, Writer
from cann_ops_tilelang.checkpoint.weights import Quantized, Weight, not_finite
from cann_ops_tilelang.quant.common import importance_from

PIECE_BYTES = 7 << 20
"""Large, to spread Python's cost, but under the size from which a cast writes past the caches."""


class Piece(NamedTuple):
    """A run of rows, or in a copy a run of bytes."""

    first: int
    size: int


class Done(NamedTuple):
    """A piece's bytes when it is not quantized, and if it was quantized `Σ error²` and `Σ weight²`."""

    nbytes: int
    squares: tuple[float, float] | None = None


Measures = dict[str, Measure]
"""That of each weight that a step's `peers` name."""


@dataclass(frozen=True)
class Copy:
    tensor: Stored

    peers = ()

    @property
    def outputs(self) -> tuple[Entry, ...]:
        return (self.tensor,)

    def pieces(self) -> Iterator[Piece]:
        total = self.tensor.nbytes
        return (Piece(first, min(PIECE_BYTES, total - first)) for first in range(0, total, PIECE_BYTES))

    def run(self, piece: Piece, writer: Writer, measures: Measures) -> Done:
        writer.write(self.tensor, piece.first, self.tensor.read(piece.first, piece.size))
        return Done(piece.size)


@dataclass(frozen=True)
class Encode:
    tensor: Weight
    encoding: Encoding
    peers: tuple[Weight, ...] = ()
    """The weights that share a scale for the tensor, if the encoding has one. This weight is among them."""

    @property
    def outputs(self) -> tuple[Entry, ...]:
        return self.encoding.entries(self.tensor)

    def pieces(self) -> Iterator[Piece]:
        return runs_of_rows(self.tensor, self.encoding.block[0])

    def run(self, piece: Piece, writer: Writer, measures: Measures) -> Done:
        weight = self.tensor.rows(piece.first, piece.size)
        maximum = max((measures[peer.name].maximum for peer in self.peers), default=0.0)
        measure = measures.get(self.tensor.name, Measure())._replace(maximum=maximum)
        stored = self.encoding.encode(weight, measure)
        sums = _squares(weight, self.encoding.decode(stored, weight.dtype))
        if not math.isfinite(sums[0]):
            _require_finite(weight, piece, self.tensor)
            # A value near the end of its dtype's range was rounded up, out of it. This limit is a code in its block.
            limit = math.ldexp(self.encoding.last_step, math.frexp(torch.finfo(weight.dtype).max)[1])
            stored = self.encoding.encode(weight.clamp(-limit, limit), measure)
            sums = _squares(weight, self.encoding.decode(stored, weight.dtype))
        firsts = piece.first, piece.first // self.encoding.block[0], 0
        for entry, first, rows in zip(self.outputs, firsts, stored, strict=False):
            writer.write_rows(entry, first, rows)
        return Done(weight.nbytes, sums)


@dataclass(frozen=True)
class Decode:
    tensor: Quantized

    peers = ()

    @property
    def outputs(self) -> tuple[Entry, ...]:
        return (self.tensor,)

    def pieces(self) -> Iterator[Piece]:
        weight, height = self.tensor, self.tensor.block[0]
        if weight.is_transposed:
            return runs_of_rows(weight, weight.shape[-2])
        return runs_of_rows(weight, height if height < weight.shape[-2] else 1)

    def run(self, piece: Piece, writer: Writer, measures: Measures) -> Done:
        weight = self.tensor.rows(piece.first, piece.size)
        writer.write_rows(self.tensor, piece.first, weight)
        return Done(weight.nbytes)


@dataclass(frozen=True)
class Cast:
    """Gives a tensor of floats another of their dtypes."""

    tensor: Stored
    dtype: str

    peers = ()

    @property
    def outputs(self) -> tuple[Entry, ...]:
        return (Entry.of(self.tensor.name, self.dtype, self.tensor.shape),)

    def pieces(self) -> Iterator[Piece]:
        return Copy(self.tensor).pieces()

    def run(self, piece: Piece, writer: Writer, measures: Measures) -> Done:
        old, new = FLOATS[self.tensor.dtype], FLOATS[self.dtype]
        values = self.tensor.read(piece.first, piece.size).view(old)
        writer.write(self.outputs[0], piece.first // old.itemsize * new.itemsize, values.to(new))
        return Done(piece.size)


Step = Copy | Encode | Decode | Cast


def unquantized(weight: Stored | Quantized) -> Step:
    return Copy(weight) if isinstance(weight, Stored) else Decode(weight)


def runs_of_rows(weight: Entry, height: int = 1) -> Iterator[Piece]:
    """Cut each matrix of a stack into pieces of whole blocks."""
    if not weight.nbytes:
        return
    *stack, rows, _ = weight.shape
    step = max(PIECE_BYTES // (weight.row_bytes * height), 1) * height
    for matrix in range(math.prod(stack)):
        for row in range(0, rows, step):
            yield Piece(matrix * rows + row, min(step, rows - row))


def survey(weight: Weight, piece: Piece) -> Tensor:
    """Return the `column_bits` of a piece, which must be finite."""
    rows = weight.rows(piece.first, piece.size)
    bits = column_bits(rows)
    if not math.isfinite(_maximum(bits)):
        _require_finite(rows, piece, weight)
    return bits


def measure_of(surveys: list[Tensor]) -> Measure:
    """Return that of a weight, from those of its pieces."""
    bits = joined(torch.stack(surveys))
    return Measure(_maximum(bits), importance_from(bits[0] >> 16, bits[1], bits[2]))


def _maximum(bits: Tensor) -> float:
    return float(bits[0].max().int().view(torch.float32))


def _require_finite(rows: Tensor, piece: Piece, weight: Weight) -> None:
    if found := not_finite(rows, piece.first, weight):
        raise ValueError(f"{weight} is not finite: it has {found}")


def _squares(weight: Tensor, restored: Tensor) -> tuple[float, float]:
    sums = squares(weight, restored)
    if math.isfinite(sum(sums)):
        return sums
    exact = weight.double()  # the squares of finite values can be too large for fp32
    return float((exact - restored).square().sum()), float(exact.square().sum())
