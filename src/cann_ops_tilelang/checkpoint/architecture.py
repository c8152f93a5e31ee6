"""What transformers will do with a checkpoint, learnt from its own model on the `meta` device.

Only the classes that come with transformers are built. A model's own code is never imported.
"""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import constants as hub
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.models.auto import modeling_auto
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from cann_ops_tilelang.checkpoint import configs, names
from cann_ops_tilelang.checkpoint.configs import Config
from cann_ops_tilelang.checkpoint.schemes import Scheme
from cann_ops_tilelang.checkpoint.shards import Entry
from cann_ops_tilelang.checkpoint.weight_uses import find_uses

# Each could make transformers fetch or import code.
_UNSAFE_KEY = re.compile(r"auto_map|custom_pipelines|(attn|experts)_implementation|^backbone$|pretrained_backbone")
# A depth that the tensors cannot fill is not worth building. An unused section may have its default one.
_DEPTHS, _SPARE_LAYERS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers"), 100
_FAULTS_OF_COMPRESSED_TENSORS = {
    "ctrl": "it replaces a buffer as it runs, which compressed-tensors prevents",
    **dict.fromkeys(
        ("xlnet", "xlstm"), "it does not run in bf16 on a CPU, and compressed-tensors decodes only to that"
    ),
}
_EXPERT_PARTS = (
    {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
)


class Place(NamedTuple):
    """Where a stored tensor is loaded to, and the converter that it passes on its way."""

    parameter: str
    converter: Any

    @property
    def module(self) -> str:
        return self.parameter.rpartition(".")[0]

    @property
    def is_merged(self) -> bool:
        """Whether it is one expert's matrix, and is only stacked with the others'."""
        steps = [type(step) for step in self.converter.operations] if self.converter else []
        is_stacked = steps in ([loading.MergeModulelist], [loading.MergeModulelist, loading.Concatenate])
        return is_stacked and self.module.endswith(".experts")


def build(config: Config, tensors: Mapping[str, Entry]) -> "Architecture | None":
    """Return the model that the config describes, if transformers can build one that these tensors fill."""
    if is_deeper(config, len(tensors) + _SPARE_LAYERS):
        return None
    try:
        model = empty_model(config, attn_implementation="eager")
    except Exception:  # a config can fail in any way, and then transformers does not load the model either
        return None
    architecture = Architecture(model, tensors)
    return architecture if architecture.is_filled() else None


def is_deeper(config: Config, layers: int) -> bool:
    """Tell whether a config, or one within it, has more layers than this."""
    return any(
        type(each.get(key)) is int and each[key] > layers for each in configs.sections(config) for key in _DEPTHS
    )


def empty_model(config: Config, **options: Any) -> Any:
    """Return the model on the `meta` device. `options` are those of `from_config`."""
    config = copy.deepcopy(config)
    for section in configs.sections(config):
        for key in list(filter(_UNSAFE_KEY.search, section)):
            del section[key]
    with _quietly(), torch.device("meta"):
        kind = transformers.CONFIG_MAPPING[config["model_type"]]
        return _model_class(config)._from_config(kind.from_dict(kind._decode_special_floats(config)), **options)


def _model_class(config: Config) -> Any:
    kind = config["model_type"]
    usual = (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_MAPPING_NAMES,
    )
    for name in (*(config.get("architectures") or ()), *(each.get(kind) for each in usual)):
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    raise LookupError(kind)


@contextmanager
def _quietly() -> Iterator[None]:
    """Warnings are for those who load the model, and so are the kernels that some classes fetch from the hub."""
    verbosity, was_offline = transformers.logging.get_verbosity(), hub.HF_HUB_OFFLINE
    transformers.logging.set_verbosity_error()
    hub.HF_HUB_OFFLINE = True
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        hub.HF_HUB_OFFLINE = was_offline


class Architecture:
    def __init__(self, model: Any, tensors: Mapping[str, Entry]) -> None:
        self._model, self._tensors = model, tensors
        self._modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._parameters = model.state_dict()
        self._transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in self._transforms if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in self._transforms if isinstance(each, loading.WeightConverter)]
        self._fp8_faults: dict[tuple[str, str], str] = {}
        self.places = {name: place for name in tensors if (place := self._place(name))}
        """For each stored tensor that the model loads."""

    def is_filled(self) -> bool:
        """Tell whether the tensors have the model's shapes, and are most of its weights."""
        for name, place in self.places.items():
            is_compared = names.is_matrix(self._tensors[name]) and not place.converter
            if is_compared and self._tensors[name].shape != self._parameters[place.parameter].shape:
                return False
        modules = {name.rpartition(".")[0] for name, tensor in self._parameters.items() if tensor.ndim > 1}
        return 2 * len(modules & {place.module for place in self.places.values()}) >= len(modules)

    def replaceable(self) -> list[str]:
        """Name the modules that a loader takes for quantized unless the config lists them."""
        return [
            name for name, each in self._modules.items() if isinstance(each, nn.Linear) or name.endswith(".experts")
        ]

    def renamed(self, module: str) -> str:
        """Return what the loader of FP8 makes of a name in `modules_to_not_convert`."""
        name = module + "."
        for transform in self._transforms:
            name, _ = transform.rename_source_key(name)
        return name.removesuffix(".")

    def expert_names(self, stack: Entry) -> tuple[str, ...]:
        """Return the names under which an expert's matrices are merged into this stack, if there are such."""
        experts, _, leaf = stack.name.rpartition(".")
        place = self.places.get(stack.name)
        if place and not place.converter and stack.shape == self._parameters[place.parameter].shape:
            for parts in (each.get(leaf, ()) for each in _EXPERT_PARTS):
                found = [self._place(f"{experts}.0.{part}.weight") for part in parts]
                if parts and all(each and each.is_merged and each.parameter == place.parameter for each in found):
                    return parts
        return ()

    def is_stack_of_experts(self, name: str) -> bool:
        return (
            name in self.places
            and len(self._tensors[name].shape) == 3
            and self.places[name].module.endswith(".experts")
        )

    def is_always_fp32(self, name: str, suffix: str = "") -> bool:
        """Tell whether a bf16 model holds a tensor in fp32, or the one whose name goes on with a suffix."""
        patterns = self._model._keep_in_fp32_modules_strict
        return name in self.places and _matches(patterns, self.places[name].parameter + suffix)

    def is_converted(self, name: str) -> bool:
        """Tell whether the loaders of quantized models read a tensor as they do experts, whatever it is."""
        converter = self.places[name].converter if name in self.places else None
        return converter is not None and _takes_weights(converter)

    def is_in_the_main_model(self, name: str) -> bool:
        """Tell whether a weight is that of a linear layer or an expert, and in no tower beside the language model."""
        place = self.places[name]
        is_linear = isinstance(self._modules[place.module], nn.Linear) and place.parameter.endswith(names.WEIGHT)
        is_inside = not self._language_models or place.module.startswith(self._language_models)
        return (is_linear or names.experts_of(place.parameter) is not None) and is_inside

    def obstacle(self, name: str, scheme: Scheme) -> str:
        """Say why transformers would not read or use such a weight correctly if it were quantized."""
        place = self.places[name]
        module = self._modules[place.module]
        if self.is_always_fp32(name) or _matches(self._model._keep_in_fp32_modules, place.parameter):
            return "transformers holds them in fp32"
        if names.experts_of(place.parameter):
            if not (place.is_merged or self.expert_names(self._tensors[name])):
                if scheme.is_fp8 or not isinstance(module, nn.Linear):
                    return "transformers cannot read experts that are stored in this way once they are quantized"
            else:
                return self._fault_of_fp8_experts(place.module, scheme) if scheme.is_fp8 else ""
        if place.converter:
            return "transformers splits, joins or reorders them as it loads"
        if place.parameter in self._tied:
            return "they are tied to other weights"
        if place.module in self._uses and (self._uses[place.module] or scheme.is_fp8):
            return "the model uses them without calling their layers"
        is_grouped = "GroupedLinear" in type(module).__name__
        if (scheme.is_fp8 and type(module) is not nn.Linear and not is_grouped) or (is_grouped and not scheme.is_fp8):
            return f"transformers does not quantize a {type(module).__name__} in this scheme"
        if scheme.dense.bits == 4 and place.module in self._initialized:
            return "transformers looks for them under their plain names as it loads"
        return ""

    def groups_in(self, name: str) -> int:
        """Return the number of matrices, one above the other, that a weight stands for."""
        return getattr(self._modules[self.places[name].module], "n_groups", 1) if name in self.places else 1

    def refusal(self, scheme: Scheme) -> str:
        """Say why no checkpoint of this model loads in a scheme, whatever is quantized."""
        for name in {type(module).__name__ for module in self._modules.values()}:
            methods = MODULES_TO_PATCH_FOR_QUANTIZATION.get(name, {}).get("quantization_methods", ())
            if not scheme.is_fp8 and "compressed-tensors" in methods:
                return f"in this scheme transformers replaces its {name} by layers that no checkpoint of it fills"
        if not scheme.is_fp8 and (cause := _FAULTS_OF_COMPRESSED_TENSORS.get(self._model.config.model_type)):
            return cause
        return self._fault_of_any_scheme or (self._fault_of_fp8 if scheme.is_fp8 else "")

    @cached_property
    def _fault_of_any_scheme(self) -> str:
        for converter in self._converters:
            is_able = any(step.supports_many_to_many for step in converter.operations)
            if len(converter.target_patterns) > 1 and _takes_weights(converter) and not is_able:
                return f"transformers splits its {converter.source_patterns[0]}, which it cannot in a quantized model"
        return ""

    @cached_property
    def _fault_of_fp8(self) -> str:
        """The loader takes `.scale` for DeepSeek-V4's scales, and then looks only for the unchanged name."""
        quantizer = FineGrainedFP8HfQuantizer(transformers.FineGrainedFP8Config(), pre_quantized=True)
        renamings = quantizer.update_weight_conversions([], self._model)
        for name in self.places:
            is_taken = any(each.rename_source_key(name)[0] != name for each in renamings)
            if is_taken and name not in self._parameters:
                return f"transformers would take its {name} for the scale of a weight"
        return ""

    def _place(self, name: str) -> Place | None:
        prefix = self._model.base_model_prefix
        for renamings, converters in ((self._renamings, self._converters), ([], [])):
            parameter, pattern = loading.rename_source_key(name, renamings, converters, prefix, self._parameters)
            if parameter in self._parameters:
                return Place(parameter, next((each for each in converters if pattern in each.source_patterns), None))
        return None

    @cached_property
    def _language_models(self) -> tuple[str, ...]:
        """The prefixes of the modules that are built from a `text_config`."""
        owners = [getattr(module, "config", None) for module in self._modules.values()]
        texts = {id(text) for owner in owners if (text := getattr(owner, "text_config", None)) is not None}
        return tuple(f"{name}." for name, owner in zip(self._modules, owners, strict=True) if id(owner) in texts)

    @cached_property
    def _tied(self) -> set[str]:
        owners = defaultdict(list)
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            owners[id(parameter)].append(name)
        pairs = self._model.all_tied_weights_keys
        return {*pairs, *pairs.values(), *(name for own in owners.values() if len(own) > 1 for name in own)}

    @cached_property
    def _uses(self) -> dict[str, bool]:
        return find_uses(self._model)

    @cached_property
    def _initialized(self) -> set[str]:
        """The layers whose `weight` the initialization asks for. It runs after loading, and packed ones have none."""
        layers = {module: name for name, module in self._modules.items() if isinstance(module, nn.Linear)}
        for parameter in self._model.parameters():
            parameter._is_hf_initialized = True
        for module in self._modules.values():
            module._is_hf_initialized = False
        taken = {layer: layer._parameters.pop("weight") for layer in layers if "weight" in layer._parameters}
        needed: set[str] = set()
        while True:
            try:
                with _quietly(), torch.device("meta"):
                    self._model.initialize_weights()
                break
            except Exception as error:  # after another than a missing weight, no layer is known to be safe
                if not (isinstance(layer := getattr(error, "obj", None), nn.Linear) and layer in taken):
                    needed.update(layers.values())
                    break
                layer._parameters["weight"] = taken.pop(layer)
                needed.add(layers[layer])
        for layer, weight in taken.items():
            layer._parameters["weight"] = weight
        return needed

    def _fault_of_fp8_experts(self, name: str, scheme: Scheme) -> str:
        if (key := (name, scheme.name)) not in self._fp8_faults:
            is_alike = _is_like_its_fp8_form(self._modules[name], self._model.config)
            self._fp8_faults[key] = "" if is_alike else "transformers' FP8 experts compute something else"
        return self._fp8_faults[key]


def _matches(patterns: Iterable[str] | None, parameter: str) -> bool:
    """The loader looks for its patterns anywhere in a name, so `scale` also finds `weight_scale`."""
    return any(re.search(pattern.replace("*", ".*"), parameter) for pattern in patterns or ())


def _takes_weights(converter: Any) -> bool:
    """Loaders of quantized models add their own step to such a converter."""
    return all(pattern.endswith(names.WEIGHT) for pattern in converter.source_patterns)


def _is_like_its_fp8_form(experts: Any, config: Any) -> bool:
    """On a GPU transformers replaces all experts by one class, which it sets up from the config alone."""
    holder: Any = nn.ModuleDict({"mlp": nn.ModuleDict({"experts": experts})})
    holder.config = config
    try:
        with _quietly():
            replace_with_fp8_linear(holder, [], transformers.FineGrainedFP8Config(), pre_quantized=True)
        replacement = holder.mlp.experts
        shapes = {name: each.shape for name, each in replacement.state_dict().items() if "scale_inv" not in name}
        if shapes != {name: each.shape for name, each in experts.state_dict().items()}:
            return False
        if getattr(experts, "is_transposed", False) or not getattr(experts, "is_concatenated", True):
            return False
        gate_up = torch.linspace(-40, 40, 2 * experts.down_proj.shape[-1], device="cpu").view(-1, 2).T.reshape(1, -1)
        gates = [each._apply_gate if replacement.has_gate else each.act_fn for each in (experts, replacement)]
        return torch.allclose(gates[0](gate_up), gates[1](gate_up), rtol=1e-4, atol=1e-6)
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError):  # loading would end in the same error
        return False
