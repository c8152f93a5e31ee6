"""Safetensors files, read and written a piece at a time, so that no shard or tensor is ever whole in memory.

Large pieces stay out of the page cache too. Filling that with data that is used once costs more than the casts do.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cann_ops_tilelang.backends import cpu

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
DTYPES = FLOATS | {"F8_E4M3": torch.float8_e4m3fn} | dict.fromkeys(("F8_E8M0", "U8", "I8", "F4"), torch.uint8)
"""The types that are computed with, by their names in a header. Tensors of any other are only copied."""

_PAGE, _LARGE = 4096, 256 << 10
_LENGTH_BYTES, _LONGEST_HEADER = 8, 100_000_000  # as the format has them
_METADATA = "__metadata__"
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Entry:
    """A tensor as a header describes it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int

    @staticmethod
    def of(name: str, dtype: str, shape: Sequence[int]) -> "Entry":
        return Entry(name, dtype, tuple(shape), math.prod(shape) * DTYPES[dtype].itemsize)

    @property
    def is_quantized(self) -> bool:
        """Whether its type shows that it holds codes or their scales."""
        is_integer_weight = self.name.endswith((".weight", ".weight_packed", ".qweight")) and self.dtype[0] in "IU"
        return is_integer_weight or self.dtype.partition("_")[0] in ("F8", "F6", "F4")

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Stored(Entry):
    """A tensor in a file."""

    path: Path
    offset: int

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    @property
    def inputs(self) -> tuple["Stored", ...]:
        return (self,)

    def read(self, first: int, count: int) -> Tensor:
        """Return `count` of its bytes."""
        start, data = self.offset + first, None
        with naming(self.path):
            if count >= _LARGE and start % 4 == 0:  # the data is then aligned in memory as it is in the file
                with suppress(OSError):  # not every file system allows it
                    data = _read_directly(self.path, start, count)
            if data is None or len(data) < count:
                data = torch.from_numpy(numpy.fromfile(self.path, numpy.uint8, count, offset=start))
        if len(data) < count:
            raise ValueError(f"{self.path} has been truncated: it ends inside {self.name}")
        return data

    def rows(self, first: int, count: int) -> Tensor:
        """Return a run of rows as a matrix. Those of a stack of matrices count on."""
        return self.read(first * self.row_bytes, count * self.row_bytes).view(DTYPES[self.dtype]).view(count, -1)


def _read_directly(path: Path, start: int, count: int) -> Tensor:
    """Read past the page cache, which takes whole pages in the file and in memory."""
    lead = start % _PAGE
    length = -(-(lead + count) // _PAGE) * _PAGE
    spare = cpu.empty((length + _PAGE,), torch.uint8)
    pages = spare[-spare.data_ptr() % _PAGE :][:length]
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        filled = os.preadv(file.fileno(), [pages.numpy().data], start - lead)
    return pages[lead : min(lead + count, filled)]


def read_header(path: Path) -> tuple[dict[str, str], list[Stored]]:
    """Check a file, and return its metadata and its tensors in the order of their data."""
    with path.open("rb") as file:
        try:
            with safe_open(path, "numpy"):  # for PyTorch it reserves memory of the file's size
                pass
        except SafetensorError as error:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ValueError(f"{path} is only a pointer to the weights; run `git lfs pull`") from None
            cause = _where_it_ends(path) or error
            raise ValueError(f"{path} is truncated, damaged or no safetensors file: {cause}") from error
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        data_start = file.tell()
    metadata, tensors = header.pop(_METADATA, None) or {}, []
    for name, fields in header.items():
        start, end = fields["data_offsets"]
        tensors.append(Stored(name, fields["dtype"], tuple(fields["shape"]), end - start, path, data_start + start))
    return metadata, sorted(tensors, key=lambda tensor: tensor.offset)


def _where_it_ends(path: Path) -> str:
    """Name the first tensor that a file is too short for, if its header is whole."""
    with path.open("rb") as file, suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length if length <= _LONGEST_HEADER else 0))
        ends = {name: fields["data_offsets"][1] for name, fields in header.items() if name != _METADATA}
        size = path.stat().st_size - file.tell()
        return f"it ends inside {min((end, name) for name, end in ends.items() if end > size)[1]}"
    return ""


class Layout:
    """Where the tensors of a new file go."""

    def __init__(self, metadata: Mapping[str, str], entries: Iterable[Entry]) -> None:
        fields: dict[str, object] = {_METADATA: {"format": "pt"} | dict(sorted(metadata.items()))}
        starts, end = {}, 0
        # The widest elements come first, which aligns every tensor: the format allows no gaps.
        for entry in sorted(entries, key=lambda entry: -(entry.nbytes // max(math.prod(entry.shape), 1))):
            starts[entry.name], end = end, end + entry.nbytes
            fields[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (starts[entry.name], end)}
        text = json.dumps(fields, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        self.offsets = {name: len(self.header) + start for name, start in starts.items()}
        self.size = len(self.header) + end


class Writer:
    """Fills an open file. Threads may write their pieces in any order."""

    def __init__(self, descriptor: int, layout: Layout) -> None:
        self._descriptor, self._offsets = descriptor, layout.offsets
        self._write(0, memoryview(layout.header))

    def write(self, entry: Entry, first_byte: int, data: Tensor) -> None:
        """Write a part of a tensor."""
        self._write(self._offsets[entry.name] + first_byte, data.contiguous().view(-1).view(torch.uint8).numpy().data)

    def write_rows(self, entry: Entry, first_row: int, rows: Tensor) -> None:
        """Write a run of a tensor's rows."""
        self.write(entry, first_row * entry.row_bytes, rows)

    def _write(self, offset: int, data: memoryview) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], offset + written)
        if written >= _LARGE:
            # This starts the disk on the file's dirty pages, and frees those that it has finished.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Give a file's name to the errors of reading and writing it, which have none."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
