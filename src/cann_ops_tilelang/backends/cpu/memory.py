"""Memory for large results.

The first touch of fresh pages costs more than a kernel does. Large results are therefore mapped on huge pages, and the
mappings of freed ones are kept for the next, up to `config.get_cpu_pool_limit()` bytes.
"""

import math
import mmap
import os
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch

from cann_ops_tilelang import config

SMALLEST_POOLED = 1 << 20
_HUGE_PAGE = 2 << 20

# Oldest first. A result can be freed on any thread, and by the garbage collector in the middle of the functions below,
# so there is no lock: a mapping belongs to whoever removes it, which is one atomic step.
_idle: list[mmap.mmap] = []


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return an uninitialised, contiguous CPU tensor."""
    elements = math.prod(shape)
    size = elements * dtype.itemsize
    if size < SMALLEST_POOLED:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if not config.get_cpu_pool_limit():
        release_memory()
        return torch.empty(shape, dtype=dtype, device="cpu")
    mapping = _reuse(size) or _map(size)
    lease = memoryview(mapping)  # the storage holds it, and drops it when the last view of the tensor is gone
    weakref.finalize(lease, _keep, mapping).atexit = False
    return torch.frombuffer(lease, dtype=dtype, count=elements).resize_(tuple(shape))


def pooled_bytes() -> int:
    """Return the size of the freed results that are kept for reuse."""
    return sum(map(len, _idle.copy()))


def release_memory() -> None:
    """Return to the system the memory of freed CPU results, which is otherwise kept for reuse."""
    _idle.clear()


# Both processes would copy each page that they reuse, and the child's copies of the others would only take memory.
os.register_at_fork(before=release_memory)


def _serves(length: int, size: int) -> bool:
    # A quarter of slack lets a changing token count find a mapping, without a small result holding a large one.
    return size <= length <= size + size // 4 + _HUGE_PAGE


def _reuse(size: int) -> mmap.mmap | None:
    return _take(sorted((mapping for mapping in reversed(_idle.copy()) if _serves(len(mapping), size)), key=len))


def _take(candidates: Iterable[mmap.mmap]) -> mmap.mmap | None:
    for mapping in candidates:
        with suppress(ValueError):  # another thread took it
            _idle.remove(mapping)
            return mapping
    return None


def _map(size: int) -> mmap.mmap:
    length = -(-size // _HUGE_PAGE) * _HUGE_PAGE
    # It replaces one that it can stand in for. Results that keep growing would otherwise leave one of every size.
    _take(mapping for mapping in _idle.copy() if _serves(length, len(mapping)))
    try:
        mapping = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise torch.OutOfMemoryError(f"cannot allocate a result of {size} bytes: {error.strerror}") from error
    with suppress(AttributeError, OSError):  # a system without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, 0, size // _HUGE_PAGE * _HUGE_PAGE)
    return mapping


def _keep(mapping: mmap.mmap) -> None:
    limit = config.get_cpu_pool_limit()
    if len(mapping) <= limit:
        _idle.append(mapping)
    with suppress(IndexError):  # another thread emptied the pool
        while pooled_bytes() > limit:
            _idle.pop(0)
