"""Repeating an eager call on the CPU without the dispatcher, which would be half the cost of a small one.

A call takes the shortcut only if the dispatcher would lead it straight to a plan of `replay`, and nobody is watching:
no gradient is wanted, and no mode, transform, autocast or profiler is active. Every other call goes the usual way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import dry_run
from cann_ops_tilelang.backends.cpu.replay import CACHE_LINE, Replayer
from cann_ops_tilelang.backends.extents import are_apart
from cann_ops_tilelang.runtime.derivatives import AutogradKernel, hide_from_dynamo
from cann_ops_tilelang.runtime.parameters import Rule

MISSED = object()

_MOST_SIZES = 256
_MOST_KINDS = 8  # of calls on tensors of the same sizes, which differ in shapes, dtypes or the like
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_PLAIN_KEYS = DispatchKeySet(DispatchKey.CPU)
for _key in (DispatchKey.BackendSelect, DispatchKey.ADInplaceOrView, DispatchKey.AutogradCPU, DispatchKey.AutocastCPU):
    _PLAIN_KEYS = _PLAIN_KEYS.add(_key)

_has_function_mode = torch._C._is_torch_function_mode_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_profiling = torch._C._autograd._profiler_enabled
_wants_gradient = torch._C._any_requires_grad
# In one call, these compare tensors' types, dtypes, devices, shapes, strides and the dispatcher's keys for them.
_Guards: Any = vars(torch._C._dynamo.guards)["TensorGuards"]


class Shortcut:
    """The recent calls of one operator."""

    def __init__(self, replayer: Replayer, written: Sequence[int], autograd: AutogradKernel, rules: list[Rule]) -> None:
        """`written` are the positions of such arguments, and `rules` those of all."""
        self._replayer, self._tensors, self._pairs = replayer, replayer.tensors, replayer.lists
        self._written, self._autograd, self._rules = written, autograd, rules
        self._known: dict[tuple[Any, ...], list[tuple[Callable[..., bool], Any]]] = {}

    @hide_from_dynamo
    def run(self, arguments: tuple[Any, ...]) -> Any:
        """Return the call's results, or `MISSED` if it must go the usual way."""
        if (
            _has_function_mode()
            or _dispatch_modes()
            or _is_profiling()
            or forward_ad._current_level >= 0
            or config.thread_state.simulated
            or dry_run.state.wanted is not None
            or (self._autograd.gradient and torch.is_grad_enabled() and _wants_gradient(*arguments))
        ):
            return MISSED
        metadata = [*arguments, *map(type, arguments), config.cpu_settings(), torch.get_num_threads()]
        tensors, given, addresses = [], [], []
        try:
            for position in self._tensors:
                tensors.append(tensor := arguments[position])
                if tensor is None:
                    addresses.append(0)
                elif type(tensor) in _PLAIN_TYPES and tensor.is_cpu:
                    given.append(tensor)
                    addresses.append(address := tensor.data_ptr())
                    metadata[position] = tensor.nbytes, not address % CACHE_LINE
                else:
                    return MISSED
            for position in self._pairs:
                if (pair := arguments[position]) is not None:
                    metadata[position] = *pair, *map(type, pair)
            known = self._known.get(key := tuple(metadata), ())
        except (TypeError, RuntimeError):  # a bad argument, or a tensor with no memory
            return MISSED
        for matches, candidate in known:
            if matches(*given):
                plan = candidate
                break
        else:
            plan = self._learn(key, arguments, given)
        if plan is None or (self._written and not are_apart(addresses, plan.extents)):
            return MISSED
        result = plan.run(tensors, addresses)
        if self._written:
            torch.autograd.graph.increment_version(
                [arguments[position] for position in self._written if arguments[position] is not None]
            )
        return result

    def _learn(self, key: tuple[Any, ...], arguments: tuple[Any, ...], given: list[Tensor]) -> Any:
        """Return the plan for a call that has not come this way, if there is one."""
        keys = torch._C._dispatch_tls_local_include_set()
        for tensor in given:
            keys = keys | torch._C._dispatch_keys(tensor)
        is_plain = (keys | _PLAIN_KEYS) == _PLAIN_KEYS and not torch.is_autocast_enabled("cpu")
        has_right_types = all(
            type(each) is rule.usual or rule.accepts(each) for each, rule in zip(arguments, self._rules, strict=True)
        )
        if not (is_plain and has_right_types and len(set(map(id, given))) == len(given)):
            return None
        plan = self._replayer.plan_for((*arguments, "cpu", 0))
        if plan is not None:
            if len(self._known) >= _MOST_SIZES:
                self._known.clear()
            guards = _Guards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._known[key] = [(guards.check, plan), *self._known.get(key, ())][:_MOST_KINDS]
        return plan
