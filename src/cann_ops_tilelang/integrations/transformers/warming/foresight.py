"""Having a model's kernels built together, when the first of them is found missing.

Nothing is added to the model, and nothing happens before a call misses the cache.
"""

import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
import transformers

from cann_ops_tilelang.backends.cpu import batches
from cann_ops_tilelang.backends.definition import Definition
from cann_ops_tilelang.integrations.transformers.warming import hollow, steps
from cann_ops_tilelang.integrations.transformers.warming.stand_in import is_harmless, stand_in

_Forecasts = dict[object, list[Definition]]

_models: weakref.WeakKeyDictionary[torch.nn.Module, _Forecasts] = weakref.WeakKeyDictionary()


def foresee(model: torch.nn.Module) -> None:
    """From now on, let a CPU kernel that this model lacks be built together with the others of its step."""
    for each in _outermost(model):
        _models.setdefault(each, {})
    if _forecast not in batches.forecasts:
        batches.forecasts.append(_forecast)


def _outermost(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if isinstance(module, transformers.PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _forecast(missing: Definition) -> batches.Batch | None:
    # PyTorch's modes, hooks for saved tensors and transforms hold for one thread, so a new one is free of the caller's.
    use, stop = _current_use(), threading.Event()
    with ThreadPoolExecutor(1, "ops-tilelang") as pool:
        try:
            return pool.submit(_search, missing, use, stop).result()
        except RuntimeError:  # no thread starts once the main one has ended
            return None
        finally:
            stop.set()


def _current_use() -> steps.Use:
    """A forward that autograd records runs with both kinds of derivative off, where `no_grad` leaves one on."""
    is_recorded = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    is_backward = torch._C._current_graph_task_id() >= 0
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return steps.Use(torch.is_grad_enabled() or is_recorded or is_backward, autocast)


def _search(missing: Definition, use: steps.Use, stop: threading.Event) -> batches.Batch | None:
    for reference in reversed(_models.keyrefs()):
        if (model := reference()) is None:
            continue
        # A forecast only saves time, so a model that has no stand-in gets its kernels as it calls them.
        with suppress(Exception):
            forecasts, key = _models[model], (use, _state(model))
            if key not in forecasts:
                forecasts[key] = _kernels(model, use, stop)
            if missing in forecasts[key]:
                return batches.Batch(type(model).__name__, forecasts[key])
    return None


def _state(model: torch.nn.Module) -> object:
    """Return what decides a model's kernels and may change: by `unpatch`, a cast, an adapter or `train`."""
    modules = frozenset((type(each), each.training) for each in model.modules())
    return modules, tuple((each.dtype, each.device, each.requires_grad) for each in model.parameters())


def _kernels(model: Any, use: steps.Use, stop: threading.Event) -> list[Definition]:
    if not (is_harmless(model) and any(each.is_cpu for each in model.parameters())):
        return []
    copy = stand_in(model)
    with hollow.listing(stop) as kernels, suppress(Exception):  # what it called before it failed is needed too
        steps.run(copy, use)
    if stop.is_set():
        raise InterruptedError
    return list(dict.fromkeys(kernels))
