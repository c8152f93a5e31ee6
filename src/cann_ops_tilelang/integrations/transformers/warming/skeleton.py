"""The kernels of a model that is known only by its config, and if it is quantized by its tensors' headers."""

import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING
from transformers.conversion_mapping import get_model_conversion_mapping

from cann_ops_tilelang.backends.definition import Definition
from cann_ops_tilelang.checkpoint import architecture, configs, formats
from cann_ops_tilelang.checkpoint.configs import CONFIG, Config
from cann_ops_tilelang.checkpoint.shards import FLOATS
from cann_ops_tilelang.checkpoint.source import download, open_source
from cann_ops_tilelang.integrations.transformers import layers, patching, placing
from cann_ops_tilelang.integrations.transformers.contents import Contents, contents_of
from cann_ops_tilelang.integrations.transformers.parts import products
from cann_ops_tilelang.integrations.transformers.warming import hollow, steps
from cann_ops_tilelang.integrations.transformers.warming.stand_in import stand_in

_MOST_LAYERS = 1000


def kernels_of(
    path_or_name: str, dtypes: Sequence[torch.dtype], *, trains: bool, autocast: bool = False
) -> dict[Definition, str]:
    """Return the kernels of a model once it is loaded and patched, each with the first use that needs it.

    Args:
        dtypes: Without any, it is the config's, or else bf16.
        autocast: Also those of calls under bf16 autocast.
    """
    file = _config_file(path_or_name)
    config = configs.read_object(file)
    contents = _contents(path_or_name, file, config)
    casts = (None, torch.bfloat16) if autocast else (None,)
    uses = [steps.Use(each, cast) for each in ((False, True) if trains else (False,)) for cast in casts]
    found: dict[Definition, str] = {}
    for dtype in dtypes or [_named_dtype(config)]:
        model, name = _empty_model(file, config, dtype), str(dtype).removeprefix("torch.")
        if contents is not None:
            found |= {each: f"loading in {name}" for each in _quantize(model, contents, dtype) if each not in found}
        for _ in _forms(model, dtype, is_quantized=contents is not None):
            for use in uses:
                purpose = f"{'training' if use.trains else 'inference'} in {name}"
                purpose += " under autocast" if use.autocast else ""
                found |= {each: purpose for each in _run(model, use, purpose) if each not in found}
    return found


def _config_file(path_or_name: str) -> Path:
    path = Path(path_or_name).expanduser()
    if path.suffix == ".json" and not path.is_dir():
        return path
    if not path.exists():
        path = download(path_or_name, allow_patterns=[CONFIG, formats.MODELOPT_CONFIG])
    return path / CONFIG if path.is_dir() else path


def _contents(path_or_name: str, file: Path, config: Config) -> Contents | None:
    if not (configs.quantizations(config) or (file.parent / formats.MODELOPT_CONFIG).exists()):
        return None
    if not Path(path_or_name).expanduser().exists():
        return contents_of(open_source(path_or_name), None, ())
    if file.name != CONFIG or not any(file.parent.glob("*.safetensors")):
        raise ValueError(
            f"{file} is that of a quantized model, whose kernels depend on how its tensors are stored; "
            f"give the folder that holds its {CONFIG} and its safetensors"
        )
    return contents_of(open_source(file.parent), None, ())


def _named_dtype(config: Config) -> torch.dtype:
    names = (each.get(key) for each in configs.sections(config) for key in ("dtype", "torch_dtype"))
    return next((getattr(torch, name) for name in names if name in ("bfloat16", "float16", "float32")), torch.bfloat16)


def _empty_model(file: Path, config: Config, dtype: torch.dtype) -> Any:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise ValueError(f"{file} must have a model_type that transformers knows, got {kind!r}")
    if architecture.is_deeper(config, _MOST_LAYERS):
        raise ValueError(f"{file} has more than {_MOST_LAYERS} layers")
    try:
        return architecture.empty_model(configs.without_quantization(config), dtype=dtype)
    except Exception as error:  # a config can fail in any way
        raise ValueError(f"transformers cannot build a model from {file}: {_describe(error)}") from error


def _quantize(model: Any, contents: Contents, dtype: torch.dtype) -> list[Definition]:
    """Give a model the layers that `load` would, and return the kernels that decode its other weights."""
    placement = placing.place(model, contents, get_model_conversion_mapping(model))
    for name, weights in placement.layers.items():
        module = model.get_submodule(name)
        for leaf in weights:
            del module._parameters[leaf]
        model.set_submodule(name, layers.quantized(module, weights, dtype))
    if type(head := model.get_output_embeddings()) is torch.nn.Linear:
        head.__class__ = products.Linear
    expanded: list[Any] = [contents.weights[name] for name in placement.expanded]
    with hollow.listing(threading.Event()) as kernels:
        for weight in expanded:
            replace(weight, dtype=next(name for name, each in FLOATS.items() if each == dtype)).rows(0, 1)
    return kernels


def _forms(model: Any, dtype: torch.dtype, is_quantized: bool) -> Iterator[None]:
    """Change a model into each form that a program may give it."""
    _keep_in_fp32(model, dtype)
    if is_quantized:
        yield
    for keep_logits in (False, True):
        try:
            patching.patch(model, keep_logits=keep_logits)
        except ValueError:
            if is_quantized:  # `load` takes more architectures than `patch`
                return
            raise
        yield
    if any(each.dtype != dtype for each in model.parameters()):
        model.to(dtype)
        yield


def _keep_in_fp32(model: Any, dtype: torch.dtype) -> None:
    """Widen the tensors that `from_pretrained` does."""
    patterns = [each.replace("*", ".*") for each in model._get_dtype_plan(dtype)]
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.dtype == dtype and any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()


def _run(model: Any, use: steps.Use, purpose: str) -> list[Definition]:
    try:
        copy = stand_in(model.train(use.trains))
        with hollow.listing(threading.Event()) as kernels:
            steps.run(copy, use, evaluates=True)
    except Exception as error:
        raise ValueError(f"this {type(model).__name__} fails at {purpose}: {_describe(error)}") from error
    return kernels


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
