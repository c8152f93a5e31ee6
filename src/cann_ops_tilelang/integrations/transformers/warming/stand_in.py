"""A copy of a model with hollow tensors, whose run the model cannot notice."""

import copy
from collections import OrderedDict
from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from cann_ops_tilelang.integrations.transformers.warming.hollow import hollow

_OURS = "cann_ops_tilelang"
_KNOWN = _OURS, "torch", "transformers", "peft"
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
# Each leads back to the model itself.
_WRAPPERS = "forward", "_old_forward", "_hf_hook", "_compiled_call_impl"
# The first only repeats the forward, and the second needs hooks.
_SWITCHED_OFF = "gradient_checkpointing", "output_router_logits"


def is_harmless(model: torch.nn.Module) -> bool:
    """Tell whether a stand-in's run would call no code of the user's, which might count, log or keep what it sees."""
    has_global_hooks = any(getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS)
    code = [each for module in model.modules() for each in (type(module), type(module).forward)]
    code += [vars(module)["_loss_function"] for module in model.modules() if "_loss_function" in vars(module)]
    return not has_global_hooks and all(_package(each) in _KNOWN for each in code)


def stand_in(model: torch.nn.Module) -> Any:
    """Return the copy, on the CPU, without the layers that only repeat earlier ones.

    Unlike `deepcopy`, this shares what the modules merely refer to.
    """
    return _Copier().copy(model)


def _package(value: object) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def _idle_hook(*arguments: Any) -> None:
    """Takes the place of a user's hook, since a patched module chooses its kernels by whether a child has any."""


def _needed_layers(layers: torch.nn.ModuleList) -> int:
    """Return how many of the first layers include each kind. The very first may need no gradient of its input."""
    if not all(isinstance(layer, GradientCheckpointingLayer) for layer in layers):
        return len(layers)
    counts: dict[object, int] = {}
    for count, layer in enumerate(list(layers)[1:], 2):
        counts.setdefault(tuple(map(_kind, layer.modules())), count)
    return max(counts.values(), default=1)


def _kind(module: torch.nn.Module) -> object:
    tensors = *module.parameters(recurse=False), *module.buffers(recurse=False)
    settings = [
        (name, value)
        for name, value in vars(module).items()
        if isinstance(value, (int, float, str)) and not name.endswith("layer_idx")
    ]
    hooks = [bool(vars(module)[name]) for name in _HOOKS]
    return type(module), *((each.shape, each.dtype, each.requires_grad) for each in tensors), *settings, *hooks


class _Copier:
    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor):
            return self._tensor(value)
        if kind in (dict, OrderedDict):
            return kind((key, self.copy(each)) for key, each in value.items())
        if kind in (list, tuple, set):
            return kind(map(self.copy, value))
        if kind is MethodType:
            return MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, torch.nn.Module):
            return self._fill(object.__new__(kind), value)  # FSDP's classes have their own `__new__`
        if isinstance(value, transformers.PreTrainedConfig) or (_package(kind) == _OURS and hasattr(value, "__dict__")):
            return self._fill(copy.copy(value), value)
        return value

    def _tensor(self, tensor: Tensor) -> Tensor:
        made = hollow(tensor.shape, tensor.dtype)
        if isinstance(tensor, torch.nn.Parameter):
            made = torch.nn.Parameter(made, tensor.requires_grad)
        return self._copies.setdefault(id(tensor), made)

    def _fill(self, made: Any, original: Any) -> Any:
        self._copies[id(original)] = made
        for name, value in list(vars(original).items()):
            if name in _HOOKS:
                hooks = ((key, hook if _package(hook) == _OURS else _idle_hook) for key, hook in value.items())
                vars(made)[name] = OrderedDict(hooks)
            elif name == "_modules" and isinstance(original, torch.nn.ModuleList):
                vars(made)[name] = self.copy(dict(list(value.items())[: _needed_layers(original)]))
            elif name not in _WRAPPERS:
                vars(made)[name] = False if name in _SWITCHED_OFF else self.copy(value)
        return made
