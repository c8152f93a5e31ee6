"""Which modules of a model have a patched class, and what stands in the way of some."""

import importlib
import pkgutil
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
import transformers
from packaging.version import Version
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from cann_ops_tilelang.integrations.transformers import models
from cann_ops_tilelang.integrations.transformers.parts import products
from cann_ops_tilelang.integrations.transformers.parts.base import Part, PreHook, plain_class, reaches_class
from cann_ops_tilelang.integrations.transformers.parts.connections import Connections
from cann_ops_tilelang.integrations.transformers.parts.loss import causal_loss

ARCHITECTURES = tuple(each.name for each in pkgutil.iter_modules(models.__path__))
WRAPPED = "it is subclassed or has its own forward"

_OLDEST = "5.27"
TOO_OLD = f"it needs transformers {_OLDEST} or later" if Version(transformers.__version__) < Version(_OLDEST) else ""


class Place(NamedTuple):
    """A module, and the class that it has or would get."""

    name: str
    module: Any
    part: type[Part]
    obstacle: str


def require_module(model: object) -> None:
    """Refuse anything but a module, such as a model's name."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def architectures(model: torch.nn.Module) -> list[ModuleType]:
    """Return our modules for the architectures that a model has classes of."""
    homes = {kind.__module__ for own in set(map(type, model.modules())) for kind in own.__mro__}
    names = [name for name in ARCHITECTURES if f"transformers.models.{name}.modeling_{name}" in homes]
    if TOO_OLD:  # the others lack classes that we name
        names = [name for name in names if name == "deepseek_v4"]
    return [importlib.import_module(f"{models.__name__}.{name}") for name in names]


def places(model: torch.nn.Module) -> Iterator[Place]:
    """Yield the modules that have a patched class, whether they have it yet or not."""
    found = [each for own in architectures(model) for each in vars(own).values() if isinstance(each, type)]
    parts = {plain_class(each): each for each in found if issubclass(each, Part) and len(each.__bases__) > 1}
    for name, module in model.named_modules():
        kind = type(module)
        if Part in kind.__mro__:
            own = next(
                each for each in kind.__mro__ if issubclass(each, Part) and not issubclass(plain_class(each), Part)
            )
            yield Place(name, module, own, "")
        elif (
            part := products.Linear
            if kind is torch.nn.Linear
            else next(filter(None, map(parts.get, kind.__mro__)), None)
        ):
            yield Place(name, module, part, _obstacle(module, part))


def _obstacle(module: Any, part: type[Part]) -> str:
    kind = type(module)
    if kind is not plain_class(part) or kind.forward is not part.original_forward or not reaches_class(module):
        return WRAPPED
    return (TOO_OLD if not issubclass(part, Connections) else "") or part.obstacle(module)


def hooked(model: torch.nn.Module) -> list[tuple[Any, PreHook]]:
    """Return the modules that an architecture has a hook for, each with that."""
    hooks = {kind: hook for own in architectures(model) for kind, hook in getattr(own, "PRE_HOOKS", {}).items()}
    return [(module, hook) for module in model.modules() for kind, hook in hooks.items() if isinstance(module, kind)]


def language_models(model: torch.nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Yield each model within that has a causal loss, with its name and what keeps it from having ours."""
    for name, module in model.named_modules():
        is_model = isinstance(module, transformers.PreTrainedModel) and isinstance(module, transformers.GenerationMixin)
        if is_model and LOSS_MAPPING.get(module.loss_type, ForCausalLMLoss) is ForCausalLMLoss:
            is_own = vars(module).get("_loss_function", causal_loss) is not causal_loss
            yield name, module, "it has its own loss function" if is_own else TOO_OLD
