"""Running a model for its shapes alone.

A *hollow* tensor is an ordinary CPU tensor over pages that nobody writes, so it is zero and takes no memory.
Fake tensors would not do: models ask whether they are traced, and read positions and masks to choose their way.
"""

import mmap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from cann_ops_tilelang.backends import dry_run
from cann_ops_tilelang.backends.allocation import allocating_with
from cann_ops_tilelang.backends.definition import Definition
from cann_ops_tilelang.runtime.namespace import NAMESPACE

_MARK = "_is_hollow"
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, without which it refuses a mapping that is larger than its memory
_MOST_COMPUTED = 1 << 20
_MOST_READ = 1 << 26
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


def hollow(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
    """Return a hollow tensor, which is contiguous unless it is given strides."""
    with torch._C._DisableTorchDispatch():
        strides = torch.empty(shape, device="meta").stride() if strides is None else strides
        elements = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        pages = mmap.mmap(-1, elements * dtype.itemsize, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        setattr(storage, _MARK, True)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


@contextmanager
def listing(stop: threading.Event) -> Iterator[list[Definition]]:
    """List the kernels that this thread calls, and compute nothing from a hollow tensor. `stop` ends it by an error."""
    with dry_run.listing() as kernels, allocating_with(lambda shape, dtype, _: hollow(shape, dtype)), _Hollowing(stop):
        yield kernels


class _Hollowing(TorchDispatchMode):
    """A result is hollow if an argument is, or if it is large or random. The others are computed."""

    def __init__(self, stop: threading.Event) -> None:
        super().__init__()
        self._stop = stop
        self._known: dict[Any, Any] = {}  # a meta function takes up to a millisecond, and the layers repeat

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if self._stop.is_set():
            raise InterruptedError
        if function.namespace == NAMESPACE:
            with self:
                return function.redispatch(_CPU, *arguments, **keywords)
        if function.namespace not in ("aten", "prims", "transformers"):  # a collective would wait for the other ranks
            raise NotImplementedError(f"{function} cannot run without weights")
        if function._can_decompose():  # it comes from one of our operators, and so has not passed autograd
            with self:
                return function.decompose(*arguments, **keywords)
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*arguments, **keywords)
        return self._operate(function, arguments, keywords)

    def _operate(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        leaves = tree_leaves((arguments, keywords))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        is_random = torch.Tag.nondeterministic_seeded in function.tags
        is_skipped = is_random or any(hasattr(each.untyped_storage(), _MARK) for each in tensors)
        if function._schema.is_mutable:
            return _written(function, arguments, keywords) if is_skipped else function(*arguments, **keywords)

        key = function, tuple(keywords), *(_layout(each) or (type(each), each) for each in leaves)
        if key not in self._known:
            try:
                self._known[key] = _on_meta(function, arguments, keywords)
            except Exception:
                # Its shape depends on values, or only the CPU has it. Zeros serve, unless they are too many to read.
                if is_random or any(each.numel() > _MOST_READ for each in tensors):
                    raise
                return function(*arguments, **keywords)
        results = self._known[key]
        is_large = any(each.numel() > _MOST_COMPUTED for each in tree_leaves(results) if isinstance(each, Tensor))
        return tree_map(_to_hollow, results) if is_skipped or is_large else function(*arguments, **keywords)


def _layout(value: object) -> _Layout | None:
    return _Layout(value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else None


def _on_meta(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    def to_meta(value: object) -> object:
        if layout := _layout(value):
            return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
        return value

    if any(each.name == "device" and each.kwarg_only for each in function._schema.arguments):
        keywords = keywords | {"device": torch.device("meta")}
    return function(*tree_map(to_meta, arguments), **tree_map(to_meta, keywords))


def _to_hollow(value: object) -> object:
    return hollow(value.shape, value.dtype, value.stride()) if isinstance(value, Tensor) else value


def _written(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Return what a function that works in place does, without its work."""
    parameters, count = function._schema.arguments, len(function._schema.returns)
    given = dict(zip((each.name for each in parameters), arguments, strict=False)) | keywords
    written = [given[each.name] for each in parameters if each.alias_info and each.alias_info.is_write]
    return None if count == 0 else written[0] if count == 1 else tuple(written)
