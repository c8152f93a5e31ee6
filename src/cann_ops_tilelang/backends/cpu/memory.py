"""Memory for large results.

The first touch of fresh pages costs more than a kernel does. Large results are therefore mapped on huge pages, and the
mappings of freed ones are kept for the next, up to `config.get_cpu_pool_limit()` bytes. Before the pool grows past the
most that has been in use at once, idle mappings make way, so that they add little to a training step's peak.
"""

import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import ClassVar

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends.cpu import ceilings, storages

SMALLEST_POOLED = 1 << 20
_HUGE_PAGE = 2 << 20

# PyTorch's allocator cannot ask for idle mappings back. So they withhold from it no more than one part in this many of
# what the process may have: the system may take the other pages whenever it needs them.
_WITHHELD_PARTS = 64


class _Mapping(mmap.mmap):
    used = 0
    """The size of the largest result that it has held, and so its resident bytes."""
    is_reclaimable = False


# Oldest first. A result can be freed on any thread, and by the garbage collector in the middle of the functions below,
# so there is no lock: a mapping belongs to whoever removes it, which is one atomic step.
_idle: list[_Mapping] = []


class _Use:
    lent: ClassVar[dict[int, int]] = {}
    """The length of each mapping that holds a result, by its id."""
    most = 0


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return an uninitialised, contiguous CPU tensor."""
    elements = math.prod(shape)
    size = elements * dtype.itemsize
    try:
        if size < SMALLEST_POOLED:
            return torch.empty(shape, dtype=dtype, device="cpu")
        if config.get_cpu_pool_limit() and storages.can_make_resizable():
            return _lend(_reuse(size) or _map(size), elements, dtype).resize_(tuple(shape))
    except (OSError, RuntimeError, MemoryError):
        if size >= SMALLEST_POOLED and _idle:
            release_memory()
            return empty(shape, dtype)
    release_memory()
    try:
        return torch.empty(shape, dtype=dtype, device="cpu")
    except RuntimeError as error:
        raise torch.OutOfMemoryError(f"cannot allocate a result of {size} bytes: {error}") from error


def maker(like: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Return the quickest way to do what `empty` does for the shape and dtype of a contiguous tensor."""
    if like.nbytes >= SMALLEST_POOLED:
        return partial(empty, tuple(like.shape), like.dtype)
    # As Inductor's graphs allocate. `torch.empty` takes three times as long, and would be a third of a small call.
    return partial(vars(torch._C._dynamo.guards)["_empty_strided_cpu"], tuple(like.shape), like.stride(), like.dtype)


def pooled_bytes() -> int:
    """Return the size of the freed results that are kept for reuse."""
    return sum(map(len, _idle.copy()))


def release_memory() -> None:
    """Return to the system the memory of freed CPU results, which is otherwise kept for reuse."""
    _idle.clear()
    _Use.most = 0


# Both processes would copy each page that they reuse, and the child's copies of the others would only take memory.
os.register_at_fork(before=release_memory)


def _lend(mapping: _Mapping, elements: int, dtype: torch.dtype) -> torch.Tensor:
    mapping.used, mapping.is_reclaimable = max(mapping.used, elements * dtype.itemsize), False
    _Use.lent[id(mapping)] = len(mapping)
    lease = memoryview(mapping)  # the storage holds it, and drops it when the last view of the tensor is gone
    weakref.finalize(lease, _keep, mapping).atexit = False
    tensor = torch.frombuffer(lease, dtype=dtype, count=elements)
    storages.make_resizable(tensor)
    return tensor


def _with_slack(size: int) -> int:
    """An eighth lets a changing token count find a mapping, without a small result holding a large one."""
    return size + size // 8


def _reuse(size: int) -> _Mapping | None:
    most = _with_slack(size)
    fitting = [each for each in _idle[::-1] if size <= len(each) and each.used <= most]
    fitting.sort(key=len)
    return _take(fitting)


def _take(candidates: Iterable[_Mapping]) -> _Mapping | None:
    for mapping in candidates:
        try:
            _idle.remove(mapping)
        except ValueError:  # another thread took it
            continue
        return mapping
    return None


def _map(size: int) -> _Mapping:
    # It replaces one that is a little too small. Results that keep growing would otherwise leave one of every size.
    _take(each for each in _idle.copy() if len(each) < size <= _with_slack(each.used) + _HUGE_PAGE)
    _make_way(size)
    # Linux aligns a mapping of whole huge pages. The last stays in small ones, of which only those in use take memory.
    whole = size // _HUGE_PAGE * _HUGE_PAGE
    mapping = _Mapping(-1, whole + (_HUGE_PAGE if size > whole else 0), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a system without transparent huge pages
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
        mapping.madvise(mmap.MADV_HUGEPAGE, 0, whole)
    return mapping


def _make_way(size: int) -> None:
    """A small pool keeps everything, so that operators which take turns do not evict each other's results."""
    in_use = sum(_Use.lent.copy().values()) + size
    _Use.most = max(_Use.most, in_use)
    room = max(_Use.most, config.get_cpu_pool_limit() // 4) - in_use
    with suppress(IndexError):  # another thread emptied the pool
        while pooled_bytes() > room:
            _idle.pop(0)


def _keep(mapping: _Mapping) -> None:
    del _Use.lent[id(mapping)]
    limit = min(config.get_cpu_pool_limit(), ceilings.address_space() // _WITHHELD_PARTS)
    if len(mapping) <= limit:
        _idle.append(mapping)
    spared = ceilings.resident() // _WITHHELD_PARTS
    if pooled_bytes() > min(limit, spared):
        _shrink(limit, spared)


def _shrink(limit: int, spared: int) -> None:
    with suppress(IndexError):  # another thread emptied the pool
        while pooled_bytes() > limit:
            _idle.pop(0)
    # The newest are spared, since writing to a reclaimable page costs more, above all if it is a small one.
    for each in reversed(_idle.copy()):
        spared -= len(each)
        if spared < 0 and not each.is_reclaimable and _take([each]):
            with suppress(AttributeError, OSError):  # where the system has no such advice, it is unmapped instead
                each.madvise(mmap.MADV_FREE)
                each.is_reclaimable = True
                _idle.insert(0, each)
