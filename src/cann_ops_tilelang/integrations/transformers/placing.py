"""Where a checkpoint's tensors belong in a model, and which of its modules can hold them quantized."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import core_model_loading as loading

from cann_ops_tilelang.checkpoint.shards import FLOATS, Stored
from cann_ops_tilelang.checkpoint.weights import MX_BLOCK, Quantized
from cann_ops_tilelang.integrations.transformers import layers
from cann_ops_tilelang.integrations.transformers.contents import Contents, metadata
from cann_ops_tilelang.nn.quantized.formats import Format
from cann_ops_tilelang.nn.quantized.weight import FIELDS, Key, QuantizedWeight

_NUMBERED = re.compile(r"(.*\.)(\d+)(\..*)")
_STACKING = ([loading.MergeModulelist], [loading.MergeModulelist, loading.Concatenate])


@dataclass
class _Target:
    """The stored weights that make one parameter."""

    shape: tuple[int, ...]
    converter: Any
    parts: dict[str | None, list[Stored | Quantized]] = field(default_factory=dict)
    """Under the converter's pattern that takes them, such as one for the experts' gates, in their order."""

    @property
    def weights(self) -> list[Stored | Quantized]:
        return [weight for part in self.parts.values() for weight in part]

    @property
    def is_stacked(self) -> bool:
        """Whether each is a matrix of its own in a stack, or a run of that matrix's rows."""
        steps = self.converter.operations if self.converter else []
        is_stacking = [type(step) for step in steps] in _STACKING and len(self.shape) == 3
        is_numbered = all(_NUMBERED.fullmatch(weight.name) for weight in self.weights)
        return is_stacking and is_numbered and [step.dim for step in steps] in ([0], [0, 1])


@dataclass
class Placement:
    layers: dict[str, dict[str, QuantizedWeight]] = field(default_factory=dict)
    """For each module that stays quantized, what stands for each of its weights, still on the meta device."""
    stored_names: dict[str, str] = field(default_factory=dict)
    """The checkpoint's name for each key of the loaded model's state dict that is one stored tensor."""
    loaded: dict[str, str] = field(default_factory=dict)
    """The weights that transformers loads, and the parameters that they go to."""
    unused: list[str] = field(default_factory=list)
    expanded: dict[str, str] = field(default_factory=dict)
    """The quantized ones among `loaded`, and why."""


def place(model: Any, contents: Contents, conversions: list[Any]) -> Placement:
    """Decide for a model on the meta device. A tensor that does not fit it is an error."""
    placement = Placement()
    targets = _targets(model, contents, conversions, placement.unused)
    for parameter, target in targets.items():
        _check(parameter, target)
    tied = _tied(model)
    causes: dict[str, str] = {}
    for parameter, target in targets.items():
        name = parameter.rpartition(".")[0]
        if name not in causes and any(isinstance(weight, Quantized) for weight in target.weights):
            module = model.get_submodule(name)
            own = {leaf: targets.get(f"{name}.{leaf}") for leaf in layers.weight_names(module)}
            cause = layers.obstacle(module) or ("it is tied to another weight" if parameter in tied else "")
            causes[name] = cause or next(filter(None, (_obstacle(each, module) for each in own.values())), "")
            if not causes[name]:
                placement.layers[name] = {
                    leaf: _holder(name, each, contents, placement.stored_names) for leaf, each in own.items() if each
                }
    for parameter, target in targets.items():
        name, _, leaf = parameter.rpartition(".")
        for weight in () if leaf in placement.layers.get(name, ()) else target.weights:
            placement.loaded[weight.name] = parameter
            if isinstance(weight, Quantized):
                placement.expanded[weight.name] = causes[name] or "it is no matrix of a product"
            if not target.converter:
                placement.stored_names[parameter] = weight.name
    return placement


def _targets(model: Any, contents: Contents, conversions: list[Any], unused: list[str]) -> dict[str, _Target]:
    """Follow the rules of transformers' loader. Some renamings remember what they have seen, so they are copied."""
    conversions, parameters, prefix = copy.deepcopy(conversions), model.state_dict(), model.base_model_prefix
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    targets: dict[str, _Target] = {}
    for name in sorted(contents.weights, key=loading.dot_natural_key):
        parameter, pattern = loading.rename_source_key(name, renamings, converters, prefix, parameters)
        if parameter not in parameters and name in parameters:
            parameter, pattern = name, None
        if parameter not in parameters:
            unused.append(name)
            continue
        if parameter not in targets:
            converter = by_pattern.get(pattern)
            parts: Any = {each: [] for each in (converter.source_patterns if converter else [None])}
            targets[parameter] = _Target(tuple(parameters[parameter].shape), converter, parts)
        target, weight = targets[parameter], contents.weights[name]
        if pattern not in target.parts or (pattern is None and target.weights):
            raise ValueError(f"{weight} and {target.weights[0]} are both stored for the model's {parameter}")
        target.parts[pattern].append(weight)
    return targets


def _check(parameter: str, target: _Target) -> None:
    """What other converters make of their tensors is checked once they have run."""
    if target.is_stacked:
        _require_all_experts(parameter, target)
        expected: tuple[int, ...] = target.shape[1] // len(target.parts), target.shape[2]
    elif target.converter is None:
        expected = target.shape
    else:
        return
    for weight in target.weights:
        if weight.shape != expected:
            raise ValueError(
                f"{weight} holds a weight of shape {list(weight.shape)}, but by its config the model needs "
                f"{list(expected)}"
            )


def _require_all_experts(parameter: str, target: _Target) -> None:
    """transformers stacks them in the order of their names, whatever their numbers are."""
    count = target.shape[0]
    for pattern, weights in target.parts.items():
        found = [_NUMBERED.fullmatch(weight.name) for weight in weights]
        numbers = {int(each[2]): each for each in found if each}
        missing = next((number for number in range(count) if number not in numbers), None)
        if numbers and missing is not None:
            example = next(iter(numbers.values()))
            raise ValueError(f"{example[1]}{missing}{example[3]} is missing: the model's {parameter} needs it")
        if len(weights) > count:
            raise ValueError(f"{weights[count]} is one too many: by its config the model has {count} experts")
        if len(weights) < count:
            raise ValueError(f"the tensors {pattern} are missing: the model's {parameter} needs {count} of them")


def _tied(model: Any) -> set[str]:
    owners = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)].append(name)
    pairs = model.all_tied_weights_keys
    return {*pairs, *pairs.values(), *(name for names in owners.values() if len(names) > 1 for name in names)}


def _obstacle(target: _Target | None, module: Any) -> str:
    """Say why stored weights cannot be one `QuantizedWeight`."""
    weights = [weight for weight in target.weights if isinstance(weight, Quantized)] if target else []
    if target is None or len(weights) < len(target.weights):
        return "other weights of its layer are not quantized"
    if target.converter and not target.is_stacked:
        return "transformers splits, joins or reorders it as it loads"
    if len(set(map(_format, weights))) > 1:
        return "the experts of its layer differ in their format"
    if weights[0].is_transposed != getattr(module, "is_transposed", False):
        return "its layer multiplies by its transpose"
    return ""


def _format(weight: Quantized) -> Format:
    if weight.tensor_scale is not None:
        return Format("nvfp4", weight.block, torch.float8_e4m3fn, divides=weight.divides)
    if weight.codes.dtype != "F8_E4M3":
        return Format("mxfp4", weight.block, torch.uint8)
    if weight.scales.dtype in FLOATS:
        return Format("fp8-block", weight.block, torch.float32)
    return Format("mxfp8" if weight.block == MX_BLOCK else "fp8-block", weight.block, torch.uint8)


def _holder(module: str, target: _Target, contents: Contents, stored_names: dict[str, str]) -> QuantizedWeight:
    first: Any = target.weights[0]
    shape = (target.shape[0], target.shape[2], target.shape[1]) if first.is_transposed else target.shape
    holder = QuantizedWeight(shape, _format(first), len(target.parts), "meta")
    for key, name in _keys(target, contents):
        holder.keys.append(key)
        stored_names[f"{module}.{key.name}"] = name
    return holder


def _keys(target: _Target, contents: Contents) -> Iterator[tuple[Key, str]]:
    """A key has the end of the stored name: `weight_scale`, or for one expert of a stack `3.w1.weight_scale`."""
    is_stacked = target.is_stacked
    for part, weights in enumerate(target.parts.values()):
        for number, weight in enumerate(weights):
            numbered = _NUMBERED.fullmatch(weight.name) if is_stacked else None
            start = numbered.end(1) if numbered else weight.name.rfind(".") + 1
            for kind, tensor in zip(FIELDS, weight.inputs, strict=False):
                dtype, shape = metadata(contents.tensors[tensor.name])
                matrix = number if is_stacked else None
                yield Key(tensor.name[start:], kind, dtype, shape, matrix, part), tensor.name
