"""What a kernel for threads needs of its back end."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.moe.scalars import Expr
from cann_ops_tilelang.runtime import Call

Buffer: TypeAlias = Any
PrimFunc: TypeAlias = Any

WARP = 32
MOST_ELEMENTS = 2**31 - 2**16
"""In a tensor, so that places have 32 bits."""


@dataclass(frozen=True)
class Run:
    """The elements of a flat buffer from `first` on."""

    buffer: Buffer
    first: Expr = 0

    def __getitem__(self, index: Expr) -> Expr:
        return self.buffer[self.first + index]

    def __setitem__(self, index: Expr, value: Expr) -> None:
        builder.buffer_store(self.buffer, value, [self.first + index])

    def after(self, count: Expr) -> "Run":
        return Run(self.buffer, self.first + count)


class Threads(ABC):
    """A back end's threads. A *block* of them is one of CUDA's, or those of one of Ascend's vector cores."""

    count: int
    """The threads of a block."""
    pool: int
    """The most elements that a task fetches at once."""

    @abstractmethod
    def plan(self, items: int, most: int, per_turn: int, cores: int) -> tuple[int, int, int]:
        """Return the items of a task, up to `most`, and the numbers of tasks and blocks.

        The threads of a block work on `per_turn` items at a time.
        """

    @abstractmethod
    def blocks(self, count: Expr) -> Any:
        """Open the kernel, and give the block's number."""

    @abstractmethod
    def tasks(self, count: Expr, blocks: Expr, block: Expr) -> Any:
        """Loop over this block's tasks."""

    @abstractmethod
    def running(self) -> Any:
        """Open the part that the threads run."""

    @abstractmethod
    def number(self) -> Expr:
        """Return this thread's number in its block."""

    @abstractmethod
    def largest(self, value: Expr) -> Expr:
        """Return the largest int32 of the warp. All lanes must come here."""

    @abstractmethod
    def total(self, value: Expr) -> Expr:
        """Return the sum over the warp. All lanes must come here."""

    @abstractmethod
    def staging(self, size: int, versions: int = 1) -> Buffer:
        """Allocate what `fetch` needs for so many fp32 elements."""

    @abstractmethod
    def fetch(self, staging: Buffer, source: Run, count: Expr) -> Run:
        """Return `count` elements of a tensor in a place from which they are cheap to read, outside `running`."""


def flat(call: Call, tensor: Tensor | None, dtype: Any) -> Tensor:
    """Return a tensor's elements in one row. An absent one has none, which is how a kernel tells."""
    if tensor is None:
        return call.empty((0,), dtype)
    return tensor.contiguous().view(-1).view(dtype)
