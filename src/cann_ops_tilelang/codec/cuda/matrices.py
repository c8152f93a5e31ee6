"""Moving packs between a matrix and registers. Values beyond its last column read as zero, and are not written."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.cuda import elements, scales
from cann_ops_tilelang.codec.cuda.variants import Codes


class Packs(NamedTuple):
    """How the rows of a launch's matrices are cut."""

    size: int
    aligned: bool
    width: C.Expr
    """Of a row. This and every pitch count packs if the rows are aligned, else values."""

    @property
    def columns(self) -> C.Expr:
        return self.width * self.size if self.aligned else self.width

    @property
    def per_row(self) -> C.Expr:
        return self.width if self.aligned else (self.width + self.size - 1) // self.size

    def start(self, row: C.Expr, pitch: C.Expr, pack: C.Expr, per_entry: int) -> C.Expr:
        """Return where a pack starts in memory whose entries hold that many values."""
        if self.aligned:
            return C.keep(row * pitch + pack) * (self.size // per_entry)
        return C.keep((row * pitch + pack * self.size) // per_entry)


@dataclass(frozen=True)
class SourceScales:
    """The scales of a quantized matrix, and registers for those of some packs as they are stored."""

    kind: Codes
    stored: scales.Stored
    entries: C.Buffer
    run: int
    """How many neighbours in a pack are sure to share a scale."""

    def scale(self, slot: C.Expr, k: C.Expr = 0) -> C.Expr:
        """Return one of a fetched pack's scales."""
        scale, factor = scales.expand(self.entries[slot, k], self.kind.scales), self.stored.tensor_scale
        return scale if factor is None else C.bits(C.from_bits(scale) * factor[0])


@dataclass(frozen=True)
class Source:
    """A plain or quantized matrix, and registers for some packs of it as they are stored."""

    packs: Packs
    memory: C.Buffer
    pitch: C.Expr
    entries: C.Buffer
    per_entry: int
    scaling: SourceScales | None


def declare(name: str, kind: torch.dtype | Codes) -> C.Buffer:
    """Declare the memory of a matrix."""
    return T.Tensor(C.sizes(f"{name}_size"), "uint8" if isinstance(kind, Codes) else C.element(kind))


@dataclass(frozen=True)
class Matrix:
    """A plain or quantized matrix among a kernel's parameters."""

    kind: torch.dtype | Codes
    memory: C.Buffer
    pitch: C.Expr
    sf: Any
    """The `scales.Stored` of a quantized one."""


def parameters(name: str, kind: torch.dtype | Codes) -> Matrix:
    """Append a matrix to the kernel that is being traced. `launching.readable` gives the arguments."""
    memory, pitch = builder.arg(name, declare(name, kind)), builder.arg(f"{name}_pitch", T.int64())
    return Matrix(
        kind, memory, pitch, scales.parameters(f"{name}_sf", kind.scales) if isinstance(kind, Codes) else None
    )


@T.macro
def open_source(matrix: Matrix, packs: Packs, slots: int) -> Source:
    """Allocate registers for that many packs."""
    per_entry, scaling, kind = 1, None, matrix.kind
    if isinstance(kind, Codes):
        per_entry, run = kind.element.per_byte, math.gcd(kind.block[1], packs.size)
        scale_entries = T.alloc_local((slots, packs.size // run), "uint32")
        scaling = SourceScales(kind, matrix.sf, scale_entries, run)
    entries = T.alloc_local((slots * packs.size // per_entry,), matrix.memory.dtype)
    return Source(packs, matrix.memory, matrix.pitch, entries, per_entry, scaling)


@T.macro
def clear(source: Source) -> None:
    """Make the packs that are not fetched after this read as zero."""
    T.clear(source.entries)
    if source.scaling is not None:
        T.clear(source.scaling.entries)


@T.macro
def fetch_entries(source: Source, slot: C.Expr, row: C.Expr, pack: C.Expr) -> None:
    """Load a pack that starts inside the matrix. Nothing here waits for it, so many can be under way."""
    packs, per_entry = source.packs, source.per_entry
    count = packs.size // per_entry
    if packs.aligned:
        C.move(source.entries[slot * count], source.memory[packs.start(row, source.pitch, pack, per_entry)], count)
    else:
        start = packs.start(row, source.pitch, pack, per_entry)
        for i in T.unroll(count):
            if pack * packs.size + i * per_entry < packs.columns:
                source.entries[slot * count + i] = source.memory[start + i]


@T.macro
def fetch_scales(scaling: SourceScales, packs: Packs, slot: C.Expr, i: C.Expr, pack: C.Expr) -> None:
    """Load the scales of such a pack, which is in row `i` of the blocks."""
    for k in T.unroll(packs.size // scaling.run):
        column = pack * packs.size + k * scaling.run
        if True if packs.aligned else column < packs.columns:
            scaling.entries[slot, k] = scaling.stored.fetch(i, column // T.int64(scaling.kind.block[1]))


@T.macro
def fetch(source: Source, slot: C.Expr, row: C.Expr, pack: C.Expr) -> None:
    """Load a pack with its scales."""
    fetch_entries(source, slot, row, pack)
    if source.scaling is not None:
        fetch_scales(source.scaling, source.packs, slot, row // T.int64(source.scaling.kind.block[0]), pack)


@T.macro
def unscaled(source: Source, slot: C.Expr) -> C.Buffer:
    """Return a fetched pack in fp32, without its scales."""
    size = source.packs.size
    result = C.floats(size)
    if source.scaling is None:
        C.move(result[0], source.entries[slot * size], size)
    else:
        elements.decode(result, source.entries, slot * (size // source.per_entry), source.scaling.kind.element)
    return result


@T.macro
def values(source: Source, slot: C.Expr, scale_slot: C.Expr) -> C.Buffer:
    """Return the values of a fetched pack."""
    result = unscaled(source, slot)
    if source.scaling is not None:
        run = source.scaling.run
        for k in T.unroll(source.packs.size // run):
            scale = C.from_bits(source.scaling.scale(scale_slot, k))
            for i in T.unroll(run):
                result[k * run + i] *= scale
    return result


def write(matrix: Matrix, packs: Packs, row: C.Expr, pack: C.Expr, entries: C.Buffer) -> None:
    """Do `store` into one of several matrices. Passed to a macro as they are, all pitches would get one name."""
    store(matrix.memory, C.keep(matrix.pitch), packs, row, pack, entries)


@T.macro
def store(memory: C.Buffer, pitch: C.Expr, packs: Packs, row: C.Expr, pack: C.Expr, entries: C.Buffer) -> None:
    """Write a pack that starts inside the matrix, from values or from the bytes of its codes."""
    count = int(entries.shape[0])
    per_entry = packs.size // count
    if packs.aligned:
        C.move(memory[packs.start(row, pitch, pack, per_entry)], entries[0], count)
    else:
        start = packs.start(row, pitch, pack, per_entry)
        for i in T.unroll(count):
            if pack * packs.size + i * per_entry < packs.columns:
                memory[start + i] = entries[i]
