"""What `patch` has replaced in a model, and what it has left."""

from dataclasses import dataclass, field

import torch

from cann_ops_tilelang.integrations.transformers import survey
from cann_ops_tilelang.integrations.transformers.parts.base import Part, plain_class
from cann_ops_tilelang.integrations.transformers.parts.loss import causal_loss
from cann_ops_tilelang.runtime import check

_UNPATCHED = "it is not patched"


@dataclass
class Report:
    """Modules by their names. Printing it gives a summary."""

    replaced: dict[str, list[str]] = field(default_factory=dict)
    """For each role, such as `"attention"`."""
    left: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """For each role and reason."""

    def __str__(self) -> str:
        lines = [f"{role}: {len(names)} replaced" for role, names in self.replaced.items()]
        for (role, reason), names in self.left.items():
            lines.append(f"{role}: {len(names)} left plain, such as {names[0] or 'the model'}, since {reason}")
        return "\n".join(sorted(lines, key=str.lower)) or "nothing to patch"

    def _add(self, role: str, name: str, reason: str) -> None:
        (self.left.setdefault((role, reason), []) if reason else self.replaced.setdefault(role, [])).append(name)


def report(model: torch.nn.Module) -> Report:
    """Return which modules run on this library's kernels, on the devices and in the dtypes that they now have."""
    survey.require_module(model)
    found = Report()
    hindered: dict[object, str] = {}
    for owner, (hook, reader, hindrance) in survey.hooked(model):
        is_hooked = hook in owner._forward_pre_hooks.values()
        reason = hindrance(owner) if is_hooked else "it is not patched in all layers, or not through their model"
        hindered |= {each: reason for each in owner.modules() if isinstance(each, reader)}
    for name, module, part, obstacle in survey.places(model):
        is_patched = isinstance(module, Part)
        reason = (_unsuited(module, part) or hindered.get(module, "")) if is_patched else obstacle or _UNPATCHED
        found._add(part.role, name, reason)
    for name, module, obstacle in survey.language_models(model):
        found._add("loss", name, "" if vars(module).get("_loss_function") is causal_loss else obstacle or _UNPATCHED)
    return found


def _unsuited(module: Part, part: type[Part]) -> str:
    for parameter in module.parameters():
        if part.is_cpu_only and not (parameter.is_cpu or parameter.is_meta):
            return f"it has no kernel for {parameter.device.type}"
    for parameter in module.parameters(recurse=False):
        if parameter.dtype not in check.ACTIVATIONS:
            return f"it has no kernel for {parameter.dtype}"
    if plain_class(part).forward is not part.original_forward:
        return survey.WRAPPED
    return part.obstacle(module) or module.hindrance()
