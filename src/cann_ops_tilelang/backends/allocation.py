"""A way for a checker to supply the memory of results, so that it can dirty them and fence them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

Allocator = Callable[[Sequence[int], torch.dtype, torch.device], torch.Tensor]


class _Override(threading.local):
    allocator: Allocator | None = None


override = _Override()


@contextmanager
def allocating_with(allocator: Allocator) -> Iterator[None]:
    """Take this thread's results and scratch tensors from `allocator`."""
    outer, override.allocator = override.allocator, allocator
    try:
        yield
    finally:
        override.allocator = outer
