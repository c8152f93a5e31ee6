"""Switching a model to this library's kernels, and back."""

from types import MethodType
from typing import Any, TypeVar

import torch

from cann_ops_tilelang.integrations.transformers import survey
from cann_ops_tilelang.integrations.transformers.parts import base, head, loss, products
from cann_ops_tilelang.integrations.transformers.parts.base import Part, plain_class
from cann_ops_tilelang.integrations.transformers.parts.connections import Connections
from cann_ops_tilelang.integrations.transformers.warming.foresight import foresee

_Model = TypeVar("_Model", bound=torch.nn.Module)


def patch(model: _Model, *, keep_logits: bool = True) -> _Model:
    """Switch the layers of a transformers model to this library's kernels, in place, and return it.

    Its parameters, hooks, signatures and state dict stay as they are, and so do other models. A module that is
    subclassed or wrapped stays plain. `report` shows what was replaced, and `unpatch` undoes it.

    Args:
        keep_logits: With `False`, a forward in training mode never holds its logits whole, which saves their memory.
            It must then be given `labels`, and its `logits` have no columns.

    Raises:
        ValueError: The model has no layer of a known architecture, or one with hyper-connections is subclassed or
            wrapped. Nothing is changed.
    """
    survey.require_module(model)
    if not isinstance(keep_logits, bool):
        raise TypeError(f"keep_logits must be a bool, got {type(keep_logits).__name__}")
    places = list(survey.places(model))
    if all(plain_class(place.part) is torch.nn.Linear for place in places):
        known = f"those of {', '.join(survey.ARCHITECTURES)} are known"
        reason = f"for any but deepseek_v4 {survey.TOO_OLD}" if survey.TOO_OLD else known
        raise ValueError(f"{type(model).__name__} has no layer to patch; {reason}")
    for name, _, part, obstacle in places:
        if obstacle == survey.WRAPPED and issubclass(part, Connections):
            raise ValueError(f"{name or 'the model'} is subclassed or has its own forward; patch before wrapping it")

    for _, module, part, obstacle in places:
        if not (obstacle or isinstance(module, Part)):
            _change_class(module, part)
    for _, module, obstacle in survey.language_models(model):
        if not obstacle:
            module.loss_function = loss.causal_loss
            if type(linear := module.get_output_embeddings()) in (products.Linear, head.Linear, loss.Linear):
                _change_class(linear, head.Linear if keep_logits else loss.Linear)
    for module, (hook, reader, _) in survey.hooked(model):
        is_understood = all(isinstance(each, Part) for each in module.modules() if isinstance(each, reader))
        if is_understood and hook not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(hook, with_kwargs=True)
    foresee(model)
    return model


def unpatch(model: _Model) -> _Model:
    """Undo `patch`, in place, and return the model.

    Raises:
        ValueError: A patched module has since been subclassed or wrapped, as by FSDP. Nothing is changed.
    """
    survey.require_module(model)
    places = [place for place in survey.places(model) if isinstance(place.module, Part)]
    for name, module, part, _ in places:
        if type(module) is not part or not base.reaches_class(module):
            raise ValueError(f"{name or 'the model'} has been subclassed or given its own forward since it was patched")
    for _, module, part, _ in places:
        _change_class(module, plain_class(part))
    for module in model.modules():
        if vars(module).get("_loss_function") is loss.causal_loss:
            del module._loss_function
    for module, (hook, _, _) in survey.hooked(model):
        for key in [key for key, each in module._forward_pre_hooks.items() if each is hook]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
    return model


def _change_class(module: Any, kind: Any) -> None:
    bound = [name for name in base.FORWARDS if base.holds_class_forward(module, name)]
    module.__class__ = kind
    for name in bound:
        setattr(module, name, MethodType(kind.forward, module))
