"""Building a quantized model through `from_pretrained`, and saving it again.

transformers builds the model, and loads what is plain. It calls a registered quantizer in between, which takes from
the model the parameters that stay quantized, so they are neither allocated nor missed. Those are read afterwards.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading, modeling_utils
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from cann_ops_tilelang.backends.cpu.memory import release_memory
from cann_ops_tilelang.checkpoint import conversion
from cann_ops_tilelang.checkpoint.weights import Quantized
from cann_ops_tilelang.integrations.transformers import layers, placing
from cann_ops_tilelang.integrations.transformers.contents import Contents, Held, Reader, allocate, decode, metadata
from cann_ops_tilelang.integrations.transformers.parts import products
from cann_ops_tilelang.nn.quantized import formats
from cann_ops_tilelang.nn.quantized.weight import QuantizedWeight

_METHOD = "ops-tilelang"


def build(
    model_class: Any, config: Any, contents: Contents, dtype: torch.dtype, device: torch.device, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the model, and what `output_loading_info` gives."""
    with conversion.worker_pool() as workers:
        job = _Job(Reader(contents, workers), dtype, device)
        model, info = model_class.from_pretrained(
            None,
            config=config,
            state_dict=job.state_dict,
            quantization_config=_Request(job),
            dtype=dtype,
            device_map=None if torch.get_default_device().type == "cpu" else "cpu",
            ignore_mismatched_sizes=True,  # its own error would not name the tensor
            output_loading_info=True,
            **kwargs,
        )
        job.check(info)
        job.finish(model)
    model.to(device)
    release_memory()  # of the pieces
    return model, info


class _Deferred:
    """Stands in the state dict for a tensor that transformers reads when it needs it, as it does a file's."""

    def __init__(self, job: "_Job", name: str) -> None:
        self._job, self._name = job, name

    def __getitem__(self, everything: Any) -> Tensor:
        return self._job.plain(self._name)

    def get_dtype(self) -> str:
        return self._job.reader.contents.weights[self._name].dtype


class _Job:
    """One call of `load`."""

    def __init__(self, reader: Reader, dtype: torch.dtype, device: torch.device) -> None:
        self.reader, self.dtype, self.device = reader, dtype, device
        self.state_dict: dict[str, _Deferred] = {}
        self.placement = placing.Placement()
        self.expanded: dict[str, dict[str, Held]] = {}
        """The stored tensors of each weight that was dequantized."""

    def prepare(self, model: Any, conversions: list[Any]) -> None:
        placement = self.placement = placing.place(model, self.reader.contents, conversions)
        self.state_dict.update({name: _Deferred(self, name) for name in (*placement.loaded, *placement.unused)})
        for name, weights in placement.layers.items():
            module = model.get_submodule(name)
            for leaf in weights:
                vars(module)[leaf] = module._parameters.pop(leaf)  # the model's initialization may ask for it

    def plain(self, name: str) -> Tensor:
        weight = self.reader.contents.weights[name]
        stored = self.reader.read(tensor.name for tensor in weight.inputs)
        if not isinstance(weight, Quantized):
            return stored[name].tensor()
        self.expanded[name] = stored
        return decode(weight, stored, self.dtype)

    def check(self, info: dict[str, Any]) -> None:
        """transformers would go on with random weights."""
        if info["mismatched_keys"]:
            parameter, found, needed = min(info["mismatched_keys"])
            names = [name for name, target in self.placement.loaded.items() if target == parameter] or [parameter]
            raise ValueError(
                f"{_some(names)} gives {parameter} the shape {list(found)}, but by its config the model needs "
                f"{list(needed)}"
            )
        if info["missing_keys"]:
            raise ValueError(f"the checkpoint is missing the model's {_some(sorted(info['missing_keys']))}")

    def finish(self, model: Any) -> None:
        placement, contents = self.placement, self.reader.contents
        self._replace_layers(model)
        for cause in dict.fromkeys(placement.expanded.values()):
            names = [name for name, own in placement.expanded.items() if own == cause]
            warnings.warn(f"{_some(names)} is held dequantized, since {cause}", stacklevel=4)  # the caller of `load`

        quantizer = model.hf_quantizer
        quantizer.quantization_config.job = None
        if not (placement.layers or placement.expanded):
            quantizer.remove_quantization_config(model)
            model._weight_conversions = quantizer.conversions
            return
        if type(head := model.get_output_embeddings()) is torch.nn.Linear:
            head.__class__ = products.Linear  # a token spends long reading it
        inputs = {tensor.name for weight in contents.weights.values() for tensor in weight.inputs}
        quantizer.companions = self.reader.read(name for name in contents.tensors if name not in inputs)
        quantizer.stored_names, quantizer.dtype = placement.stored_names, self.dtype
        quantizer.expanded = {name: (contents.weights[name], stored) for name, stored in self.expanded.items()}
        model._weight_conversions = []  # the quantizer names what is saved
        model.is_quantized = False  # with it, transformers refuses `half` and `float`, which do these layers no harm

    def _replace_layers(self, model: Any) -> None:
        own = self.placement.layers
        keys = (key for weights in own.values() for weight in weights.values() for key in weight.keys)
        total = sum(math.prod(key.shape) * key.dtype.itemsize for key in keys)
        if not total:
            return
        with logging.tqdm(total=total, desc="Loading quantized weights", unit="B", unit_scale=True) as bar:
            for name, weights in own.items():
                module = model.get_submodule(name)
                for leaf, weight in weights.items():
                    self._fill(name, weight, bar.update)
                    weight.to(self.device)  # at once, since the host's memory may not hold them all
                    del vars(module)[leaf]
                model.set_submodule(name, layers.quantized(module, weights, self.dtype))

    def _fill(self, module: str, weight: QuantizedWeight, advance: Callable[[int], Any]) -> None:
        """Codes go straight to their place. Scales may need another dtype or grid there."""
        for field, tensor in list(weight.named_buffers()):
            setattr(weight, field, allocate(tensor.dtype, tensor.shape))
        keys = {self.placement.stored_names[f"{module}.{key.name}"]: key for key in weight.keys}
        tensors = self.reader.contents.tensors
        places = {
            name: weight.place(key) if key.field == "codes" else allocate(*metadata(tensors[name]))
            for name, key in keys.items()
        }
        self.reader.fill(places, advance)
        for name, key in keys.items():
            if key.field != "codes":
                is_divisor = key.field == "tensor_scale" and weight.format.divides
                if not _is_finite(1 / places[name] if is_divisor else places[name]):
                    raise ValueError(f"{tensors[name]} has a scale that is not finite")
                weight.write(key, places[name])


def _is_finite(scales: Tensor) -> bool:
    if scales.dtype in formats.DTYPE_NAMES:
        return bool(scales.isfinite().all())
    codes = scales.view(torch.uint8)
    return bool((codes | 0x80 if scales.dtype == torch.float8_e4m3fn else codes).max() < 0xFF)


def _some(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


@register_quantization_config(_METHOD)
class _Request(QuantizationConfigMixin):
    """Carries a job to the quantizer. The model's config then gets the checkpoint's own account in its place."""

    def __init__(self, job: _Job | None) -> None:
        self.quant_method, self.job = _METHOD, job

    def __deepcopy__(self, memo: Any) -> "_Request":
        return _Request(self.job)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = is_compileable = True

    dtype: torch.dtype
    conversions: list[Any]
    stored_names: dict[str, str]
    companions: dict[str, Held]
    """What the format keeps beside the weights and no layer here uses, such as the scales of activations."""
    expanded: dict[str, tuple[Quantized, dict[str, Held]]]

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        self.quantization_config.job.prepare(model, weight_conversions)
        return weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self.conversions = model._weight_conversions
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """Give the tensors the names and the format that they came in, which the config describes."""
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        state = model.state_dict()
        quantized = {
            self.stored_names[key]: _apart(state.pop(key)) for key in _quantized_keys(model, self.stored_names)
        }
        state = modeling_utils.remove_tied_weights_from_state_dict(state, model)
        plain = {self.stored_names[key]: state.pop(key) for key in list(state) if key in self.stored_names}
        model._weight_conversions = self.conversions
        try:
            plain |= core_model_loading.revert_weight_conversion(model, state)
        finally:
            model._weight_conversions = []
        others = dict(self.companions)
        for name, (weight, stored) in self.expanded.items():
            held = plain.pop(name, None)
            if held is None or not torch.equal(decode(weight, stored, self.dtype).to(held), held):
                raise ValueError(
                    f"{name} is held dequantized and no longer equals its codes, so the model cannot be saved in its "
                    "format; call its dequantize() first"
                )
            others |= stored
        return plain | quantized | {name: each.tensor() for name, each in others.items()}, {}

    def _dequantize(self, model: Any, dtype: Any) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # saving leaves a name in the config
        for name, module in list(model.named_modules()):
            if "plain_module" in vars(module):
                model.set_submodule(name, layers.dequantized(module, dtype))
        if type(head := model.get_output_embeddings()) is products.Linear:
            head.__class__ = torch.nn.Linear  # type: ignore[assignment]
        for module in model.modules():
            for key in ("quantization_config", "compression_config"):
                getattr(getattr(module, "config", None), "__dict__", {}).pop(key, None)
        return model


def _quantized_keys(model: Any, stored_names: dict[str, str]) -> Iterable[str]:
    for name, module in model.named_modules():
        for _, key in module.stored_keys() if hasattr(module, "stored_keys") else ():
            if f"{name}.{key.name}" not in stored_names:
                raise ValueError(
                    f"{name} is not where it was loaded, so the model cannot be saved in its format; to save an "
                    "adapter, call save_pretrained on peft's model"
                )
            yield f"{name}.{key.name}"


def _apart(view: Tensor) -> Tensor:
    """Give a view a storage of its own over the same memory. transformers copies those that share one."""
    start = view.storage_offset() * view.itemsize
    memory = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0, dtype=torch.uint8).set_(memory).view(view.dtype).view(view.shape)
