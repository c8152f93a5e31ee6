"""Repeating a call without its Python.

At a few tokens, checking arguments and choosing a kernel take many times as long as the kernel. After a large call they
run from cold caches, and take a tenth of a millisecond. Both depend on metadata alone, so a call's launches are
recorded, and a later call with the same metadata repeats them on its own tensors.

This holds launchers to one rule: they write the call's tensors only through kernels, or from scratch tensors that a
kernel was given. A call that gives a kernel any tensor but its arguments and results is never repeated.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.backends.cpu import memory

_MOST_PLANS = 256

Check = Callable[[Tensor], None]


class Launch(NamedTuple):
    """`entry(pack(*values))` runs a kernel, and `pointers` are the places of its tensors among the values."""

    entry: Callable[[bytes], None]
    pack: Callable[..., bytes]
    values: list[Any]
    pointers: list[int]


class _Recording(threading.local):
    launches: list[Launch] | None = None
    checks: list[tuple[Check, Tensor]]


recording = _Recording()


def check_values(check: Check, argument: Tensor) -> None:
    """Call `check(argument)` now, and before the launches of each repetition."""
    check(argument)
    if recording.launches is not None:
        recording.checks.append((check, argument))


class _Plan(NamedTuple):
    allocators: list[Callable[[], Tensor] | None]
    is_tuple: bool
    checks: list[tuple[Check, int]]
    launches: list[tuple[Launch, list[tuple[int, int]]]]
    """Each with the place of a pointer, and which tensor it takes, counting arguments and then results."""

    def run(self, tensors: list[Any]) -> Any:
        for check, source in self.checks:
            check(tensors[source])
        results = [allocate and allocate() for allocate in self.allocators]
        tensors += results
        for (entry, pack, recorded, _), sources in self.launches:
            values = recorded.copy()
            for place, source in sources:
                values[place] = tensors[source].data_ptr()
            entry(pack(*values))
        return tuple(results) if self.is_tuple else results[0]


class Replayer:
    """The recent plans of one operator."""

    def __init__(self, function: Callable[..., Any], tensors: Sequence[int], lists: Sequence[int]) -> None:
        """`tensors` and `lists` are the positions of such arguments of `function`."""
        self._function, self._tensors, self._lists = function, tensors, lists
        self._plans: dict[tuple[Any, ...], _Plan | None] = {}

    def run(self, arguments: tuple[Any, ...]) -> Any:
        """Return `function(*arguments)`."""
        metadata = [*arguments, config.cpu_settings(), torch.get_num_threads()]
        tensors = []
        for position in self._tensors:
            tensors.append(tensor := arguments[position])
            if tensor is not None:
                # A streaming store needs whole cache lines.
                is_aligned = tensor.is_cpu and tensor.data_ptr() % 64 == 0
                metadata[position] = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu, is_aligned
        for position in self._lists:
            metadata[position] = None if arguments[position] is None else tuple(arguments[position])
        key = tuple(metadata)
        if plan := self._plans.get(key):
            return plan.run(tensors)
        if key in self._plans:
            return self._function(*arguments)

        launches = recording.launches = []
        checks = recording.checks = []
        try:
            returned = self._function(*arguments)
        finally:
            recording.launches, recording.checks = None, []
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[key] = _plan(tensors, returned, launches, checks)
        return returned


def _plan(
    arguments: list[Tensor | None], returned: Any, launches: list[Launch], checks: list[tuple[Check, Tensor]]
) -> _Plan | None:
    results = returned if isinstance(returned, tuple) else (returned,)
    tensors = {index: tensor for index, tensor in enumerate((*arguments, *results)) if tensor is not None}
    sources = {tensor.data_ptr(): index for index, tensor in tensors.items()}
    is_known = all(launch.values[place] in sources for launch in launches for place in launch.pointers)
    if not (is_known and len(sources) == len(tensors)) or config.should_print_kernel_source():
        return None
    return _Plan(
        [None if result is None else _allocator(result) for result in results],
        isinstance(returned, tuple),
        [(check, sources[argument.data_ptr()]) for check, argument in checks],
        [(launch, [(place, sources[launch.values[place]]) for place in launch.pointers]) for launch in launches],
    )


def _allocator(result: Tensor) -> Callable[[], Tensor]:
    shape, strides, dtype = result.shape, result.stride(), result.dtype
    if result.nbytes >= memory.SMALLEST_POOLED and result.is_contiguous():
        return partial(memory.empty, shape, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=result.device)
