"""Repeating a call without its Python.

At a few tokens, checking arguments and choosing a kernel take many times as long as the kernel. After a large call they
run from cold caches, and take a tenth of a millisecond. Both depend on metadata alone. So when a call's metadata comes
a second time, its allocations and launches are recorded, and later calls repeat them on their own tensors.

A repetition cannot drop a step, because the recording sees all that a call does to a tensor. If that is anything but
reading metadata, taking views, `empty`, the two checks below and launching kernels, the call is never repeated.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import dry_run
from cann_ops_tilelang.backends.allocation import override
from cann_ops_tilelang.backends.cpu import memory
from cann_ops_tilelang.backends.extents import are_apart, extent

CACHE_LINE = 64

_MOST_PLANS = 256
_CPU = torch.device("cpu")
_NOTHING = nullcontext()

_METADATA = {"__get__", "__len__", "dim", "element_size", "is_contiguous", "numel", "size", "stride"}
# Some of these may copy. A kernel that is given the copy has a tensor that the recording does not know.
_VIEWS = {"__getitem__", "as_strided", "contiguous", "detach", "expand", "flatten", "movedim", "narrow", "permute"}
_VIEWS |= {"reshape", "squeeze", "t", "transpose", "unflatten", "unsqueeze", "view", "view_as"}

Check = Callable[..., None]


class _Launch(NamedTuple):
    """`entry(pack(*values))` runs a kernel."""

    entry: Callable[[bytes], None]
    pack: Callable[..., bytes]
    values: list[Any]
    pointers: list[tuple[int, int]]
    """The place of each pointer among the values, and the number of its tensor."""


class _Allocation(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    allocate: Callable[[], Tensor]


class _Result(NamedTuple):
    tensor: int
    view: tuple[torch.dtype, Sequence[int], Sequence[int]] | None
    """The dtype, shape and strides, unless it is the tensor as allocated."""


class _Plan(NamedTuple):
    """A call's steps. Its tensors are numbered: first the arguments, then the allocations."""

    checks: list[tuple[Check, list[int]]]
    allocations: list[_Allocation]
    launches: list[_Launch]
    reports: list[tuple[Check, int]]
    results: list[_Result]
    container: type | None
    extents: list[int]
    """The bytes from the start of each argument to its end."""

    def run(self, tensors: list[Any], addresses: list[int]) -> Any:
        for check, numbers in self.checks:
            check(*[tensors[number] for number in numbers])
        allocator = override.allocator
        for shape, dtype, allocate in self.allocations:
            tensors.append(tensor := allocate() if allocator is None else allocator(shape, dtype, _CPU))
            addresses.append(tensor.data_ptr())
        for entry, pack, recorded, pointers in self.launches:
            values = recorded.copy()
            for place, number in pointers:
                values[place] = addresses[number]
            entry(pack(*values))
        for check, number in self.reports:
            check(tensors[number])
        results = []
        for number, view in self.results:
            tensor = tensors[number]
            if view is not None:
                tensor = tensor if tensor.dtype == view[0] else tensor.view(-1).view(view[0])
                tensor = tensor.as_strided(*view[1:]).detach()  # autograd must not take a result for a view
            results.append(tensor)
        return self.container(results) if self.container else results[0] if results else None


class _Recording(TorchFunctionMode):
    """Watches one call."""

    def __init__(self, arguments: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.tensors = list(arguments)  # it keeps the allocations alive, so that no address comes twice
        self.numbers = {each.data_ptr(): number for number, each in enumerate(arguments) if _has_bytes(each)}
        self.first_allocation = len(arguments)
        self.checks: list[tuple[Check, list[int]]] = []
        self.launches: list[_Launch] = []
        self.reports: list[tuple[Check, int]] = []
        self.is_repeatable = len(self.numbers) == sum(map(_has_bytes, arguments))
        self.is_paused = self.has_watched = False

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.has_watched = True
        name = getattr(function, "__name__", "")
        # A tensor among a view's other arguments is read for its value.
        is_view = name in _VIEWS and not _holds_tensor([arguments[1:], list((keywords or {}).values())])
        self.is_repeatable &= self.is_paused or is_view or name in _METADATA
        return function(*arguments, **(keywords or {}))

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def number_of(self, address: int) -> int:
        self.is_repeatable &= address in self.numbers
        return self.numbers.get(address, 0)

    def plan(self, returned: Any) -> _Plan | None:
        container = type(returned) if isinstance(returned, (tuple, list)) else None
        results = list(map(self._result, returned if container else () if returned is None else (returned,)))
        if not (self.is_repeatable and self.has_watched) or config.should_print_kernel_source():
            return None
        allocations = [_Allocation(tuple(each.shape), each.dtype, memory.maker(each)) for each in self._allocated()]
        extents = [0 if each is None else extent(each) for each in self.tensors[: self.first_allocation]]
        return _Plan(self.checks, allocations, self.launches, self.reports, results, container, extents)

    def _allocated(self) -> list[Any]:
        return self.tensors[self.first_allocation :]

    def _result(self, result: Tensor) -> _Result:
        for number, allocated in enumerate(self._allocated(), self.first_allocation):
            if result is allocated:
                return _Result(number, None)
        number = self.number_of(result.data_ptr())
        self.is_repeatable &= number >= self.first_allocation
        return _Result(number, (result.dtype, tuple(result.shape), result.stride()))


class _Active(threading.local):
    recording: _Recording | None = None


_active = _Active()


def _has_bytes(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.numel() > 0


def _holds_tensor(value: object) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return any(map(_holds_tensor, value)) if isinstance(value, (tuple, list)) else isinstance(value, Tensor)


def unwatched() -> AbstractContextManager[None]:
    """Hide from a recording the back end's own steps, which a repetition takes too."""
    recording = _active.recording
    return _NOTHING if recording is None or recording.is_paused else recording.paused()


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a contiguous result or scratch tensor."""
    with unwatched():
        tensor = memory.empty(shape, dtype) if override.allocator is None else override.allocator(shape, dtype, _CPU)
        if (recording := _active.recording) is not None:
            if _has_bytes(tensor):
                recording.numbers[tensor.data_ptr()] = len(recording.tensors)
            recording.tensors.append(tensor)
    return tensor


def check_values(check: Check, *arguments: Tensor) -> None:
    """Call `check` on some of the operator's arguments: now, and before the launches of each repetition."""
    if dry_run.state.wanted is None:  # in a dry run, no kernel has written them
        with unwatched():
            check(*arguments)
    if (recording := _active.recording) is not None:
        known = {id(each): number for number, each in enumerate(recording.tensors[: recording.first_allocation])}
        recording.is_repeatable &= all(id(each) in known for each in arguments) and not recording.launches
        recording.checks.append((check, [known.get(id(each), 0) for each in arguments]))


def check_report(check: Check, report: Tensor) -> None:
    """Call `check` on a tensor from `empty` that kernels have filled: now, and after each repetition's launches."""
    if dry_run.state.wanted is None:
        with unwatched():
            check(report)
    if (recording := _active.recording) is not None:
        numbers = [number for number, each in enumerate(recording.tensors) if each is report]
        recording.is_repeatable &= bool(numbers)
        recording.reports += [(check, number) for number in numbers]


def launch(entry: Callable[[bytes], None], pack: Callable[..., bytes], values: list[Any], pointers: list[int]) -> None:
    """Run `entry(pack(*values))`. `pointers` are the places of the tensors' addresses among the values."""
    if (recording := _active.recording) is not None:
        numbered = [(place, recording.number_of(values[place])) for place in pointers if values[place]]
        recording.is_repeatable &= not recording.reports  # a repetition would launch this before it has checked them
        recording.launches.append(_Launch(entry, pack, values, numbered))
    entry(pack(*values))


class Replayer:
    """The recent plans of one operator."""

    def __init__(
        self,
        function: Callable[..., Any],
        tensors: Sequence[int],
        lists: Sequence[int],
        refuse_overlap: Callable[[Sequence[Any]], None] | None = None,
    ) -> None:
        """`tensors` and `lists` are the positions of such arguments of `function`.

        `refuse_overlap` sees the arguments before any call whose tensors are not known to lie apart.
        """
        self._function, self.tensors, self.lists, self._refuse_overlap = function, tensors, lists, refuse_overlap
        self._plans: dict[tuple[Any, ...], _Plan | None] = {}
        self._seen: set[tuple[Any, ...]] = set()

    def plan_for(self, arguments: tuple[Any, ...]) -> _Plan | None:
        """Return the plan that a call would repeat."""
        return self._plans.get(self._describe(arguments)[0])

    def _describe(self, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Any], list[int]]:
        """Return a call's key, its tensors and their addresses."""
        metadata = [*arguments, config.cpu_settings(), torch.get_num_threads(), dry_run.state.wanted is None]
        tensors, addresses = [], []
        for position in self.tensors:
            tensors.append(tensor := arguments[position])
            if tensor is not None and tensor.is_cpu:
                addresses.append(address := tensor.data_ptr())
                # A streaming store needs whole cache lines.
                metadata[position] = tensor.dtype, tensor.shape, tensor.stride(), address % CACHE_LINE == 0
            else:
                addresses.append(0)
                metadata[position] = tensor is None
        for position in self.lists:
            metadata[position] = None if arguments[position] is None else tuple(arguments[position])
        return tuple(metadata), tensors, addresses

    def run(self, arguments: tuple[Any, ...]) -> Any:
        """Return `function(*arguments)`."""
        key, tensors, addresses = self._describe(arguments)
        plan = self._plans.get(key)
        if self._refuse_overlap and not (plan and are_apart(addresses, plan.extents)):
            self._refuse_overlap(arguments)
        if plan:
            return plan.run(tensors, addresses)
        if key in self._seen and key not in self._plans and dry_run.state.wanted is None:
            return self._record(key, arguments, tensors)
        # Watching is slow, and many shapes come only once.
        returned = self._function(*arguments)
        if len(self._seen) >= _MOST_PLANS:
            self._seen.clear()
            self._plans.clear()
        self._seen.add(key)
        return returned

    def _record(self, key: tuple[Any, ...], arguments: tuple[Any, ...], tensors: list[Tensor | None]) -> Any:
        outer, recording = _active.recording, _Recording(tensors)
        _active.recording = recording
        try:
            with recording:
                returned = self._function(*arguments)
        finally:
            _active.recording = outer
        self._plans[key] = recording.plan(returned)
        return returned
