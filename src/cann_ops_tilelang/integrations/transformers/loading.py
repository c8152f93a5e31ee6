"""`load`: its arguments, and the config and class of the model."""

import copy
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from cann_ops_tilelang.checkpoint import configs
from cann_ops_tilelang.checkpoint.configs import Config
from cann_ops_tilelang.checkpoint.schemes import scheme_named
from cann_ops_tilelang.checkpoint.shards import FLOATS
from cann_ops_tilelang.checkpoint.source import download, open_source
from cann_ops_tilelang.integrations.transformers.contents import Contents, contents_of
from cann_ops_tilelang.integrations.transformers.parts.base import DEVICES
from cann_ops_tilelang.integrations.transformers.warming.foresight import foresee
from cann_ops_tilelang.runtime import check

_HUB = ("revision", "cache_dir", "token", "local_files_only", "force_download", "tqdm_class")
_SAFETENSORS = "only a folder's own safetensors are read"
_REFUSED = {
    **dict.fromkeys(("distributed_config", "device_mesh", "tp_plan", "tp_size"), "the model runs in one process"),
    **dict.fromkeys(("max_memory", "offload_folder", "offload_buffers"), "the whole model stays in memory"),
    **dict.fromkeys(("state_dict", "gguf_file", "variant", "from_tf", "from_flax"), _SAFETENSORS),
    **dict.fromkeys(("adapter_kwargs", "adapter_name"), "an adapter is added afterwards, by the model's load_adapter"),
    "quantization_config": "the checkpoint or `scheme` says how the model is quantized",
    "ignore_mismatched_sizes": "a tensor of the wrong shape is an error",
    "proxies": "the hub's client takes them from the environment",
    "code_revision": "a model's code comes from the revision of its weights",
}
_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForSeq2SeqLM", "AutoModelForCausalLM", "AutoModel")


def load(
    path_or_name: str | os.PathLike[str],
    *,
    scheme: str | None = None,
    block: int | None = None,
    skip: str | Sequence[str] = (),
    scale_fmt: str | None = None,
    expert_dtype: str | None = None,
    **kwargs: Any,
) -> Any:
    """Return a model of transformers whose quantized weights stay quantized.

    Its linear layers are `nn.QuantizedLinear`, and its experts `nn.QuantizedExperts`. A quantized tensor that neither
    can hold is dequantized, and a warning names it. It needs transformers 5.27 or later.

    Args:
        path_or_name: A folder with `config.json` and safetensors, or the name of a model on the Hugging Face hub, in
            any format that `checkpoint.dequantize` reads. The class is the one that its config names.
        scheme: Quantize while loading, to the codes that `checkpoint.quantize` would write. `block`, `skip`,
            `scale_fmt` and `expert_dtype` are that function's options. Without it, a plain model stays plain.
        kwargs: Those of `from_pretrained`, such as `revision`, `dtype`, `attn_implementation`, or a config's value.
            `device_map` names one device. With `"auto"` that is the current GPU or NPU, or else the CPU.

    Raises:
        ValueError: A tensor is missing, cut short or of the wrong shape; the model cannot be quantized in `scheme`; or
            a keyword cannot be honoured, such as one for several devices.
        OSError: A file is missing, or the model cannot be downloaded.
    """
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
        raise ImportError(f"load needs transformers 5.27 or later, got {transformers.__version__}")
    from cann_ops_tilelang.integrations.transformers import quantizer  # `patch` also serves versions that it does not

    patterns = [skip] if isinstance(skip, str) else list(skip)
    if scheme is None and (patterns or (block, scale_fmt, expert_dtype) != (None, None, None)):
        raise ValueError("block, skip, scale_fmt and expert_dtype are options of a scheme, but none is given")
    chosen = None if scheme is None else scheme_named(scheme, block, scale_fmt, expert_dtype)
    _refuse_keywords(kwargs)
    device = _chosen_device(kwargs.pop("device_map", None))
    dtype = _chosen_dtype(kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None))
    folder = _folder(path_or_name, kwargs)
    contents = contents_of(open_source(folder), chosen, patterns)

    is_trusted, wants_info = bool(kwargs.pop("trust_remote_code", False)), kwargs.pop("output_loading_info", False)
    generation_config, overrides = kwargs.get("generation_config"), dict(kwargs)
    config, kwargs = _config(kwargs.pop("config", None) or folder, is_trusted, kwargs)
    dtype = dtype or _stored_dtype(contents)
    model, info = quantizer.build(_model_class(config, folder, is_trusted), config, contents, dtype, device, kwargs)

    _describe_quantization(model.config, contents.config)
    model.name_or_path = model.config.name_or_path = os.fspath(path_or_name)
    if model.can_generate() and generation_config is None:
        local = {"cache_dir": None, "force_download": False, "proxies": None, "local_files_only": True, "token": None}
        settings = {key: value for key, value in overrides.items() if hasattr(model.generation_config, key)}
        model.adjust_generation_fn(
            None, False, None, folder, **local, revision=None, subfolder="", trust_remote_code=is_trusted, **settings
        )
    foresee(model)
    return (model, info) if wants_info else model


def _refuse_keywords(kwargs: dict[str, Any]) -> None:
    for key, cause in _REFUSED.items():
        if kwargs.pop(key, None) not in (None, False):
            raise ValueError(f"load cannot honour {key}, since {cause}")
    if kwargs.pop("use_safetensors", None) is False:
        raise ValueError(f"load cannot honour use_safetensors=False, since {_SAFETENSORS}")


def _chosen_device(device_map: Any) -> torch.device:
    """Without a `device_map` it is PyTorch's default device, as in `from_pretrained`."""
    cpu, accelerator = torch.device("cpu"), torch.accelerator.current_accelerator(check_available=True)
    best = accelerator if accelerator is not None and accelerator.type in DEVICES else cpu
    if device_map == "auto":
        return best
    if device_map in (None, {}):
        return default if (default := torch.get_default_device()).type == best.type else cpu
    with suppress(RuntimeError, TypeError):  # it is no device's name
        first, *others = set(map(torch.device, device_map.values() if isinstance(device_map, dict) else [device_map]))
        if first.type in ("cpu", best.type) and not others:
            return first
    raise ValueError(
        f"load cannot honour device_map={device_map!r}, since the model runs on one device: "
        "the CPU, or a GPU or an NPU that PyTorch finds here"
    )


def _chosen_dtype(dtype: Any, former_keyword: Any) -> torch.dtype | None:
    dtype = dtype or former_keyword
    if dtype in (None, "auto"):
        return None
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    check.one_of("dtype", dtype, ["auto", *FLOATS.values()])
    return dtype


def _stored_dtype(contents: Contents) -> torch.dtype:
    """That of the config, or else of the largest plain tensor, which is the embedding."""
    names = [each.get(key) for each in configs.sections(contents.config) for key in ("dtype", "torch_dtype")]
    if named := next((dtype for name in names for dtype in FLOATS.values() if f"torch.{name}" == str(dtype)), None):
        return named
    floats = [each for each in contents.weights.values() if each.dtype in FLOATS]
    return FLOATS[max(floats, key=lambda each: each.nbytes).dtype] if floats else torch.bfloat16


def _folder(path_or_name: str | os.PathLike[str], kwargs: dict[str, Any]) -> Path:
    """As in `from_pretrained`, the hub's keywords say nothing of a folder."""
    options = {key: kwargs.pop(key) for key in _HUB if key in kwargs}
    folder, subfolder = Path(path_or_name).expanduser(), kwargs.pop("subfolder", None) or ""
    return (folder if folder.exists() else download(path_or_name, subfolder, **options)) / subfolder


def _config(given: Any, is_trusted: bool, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the config of the plain model, and the keywords that are not its values."""
    if isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
    else:
        # These also name attributes of a config, but `from_pretrained` must see them.
        own = {key: kwargs.pop(key) for key in ("attn_implementation", "experts_implementation") if key in kwargs}
        config, kwargs = transformers.AutoConfig.from_pretrained(
            given, return_unused_kwargs=True, trust_remote_code=is_trusted, **kwargs
        )
        kwargs = {key: value for key, value in kwargs.items() if key not in ("name_or_path", "_from_auto")} | own
    _describe_quantization(config, {})
    return config, kwargs


def _describe_quantization(config: Any, stored: Config) -> None:
    """Make a config and its parts say of their quantization what the checkpoint's does."""
    for key in configs.QUANTIZATION_KEYS:
        vars(config).pop(key, None)
    vars(config).update({key: stored[key] for key in (*configs.QUANTIZATION_KEYS, "expert_dtype") if stored.get(key)})
    for key, part in vars(config).items():
        if isinstance(part, transformers.PreTrainedConfig):
            _describe_quantization(part, stored.get(key) or {})


def _model_class(config: Any, folder: Path, is_trusted: bool) -> Any:
    remote = getattr(config, "auto_map", None) or {}
    if is_trusted and (name := next((remote[auto] for auto in _AUTO_CLASSES if auto in remote), None)):
        return get_class_from_dynamic_module(name, folder)
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    for auto in _AUTO_CLASSES:
        if found := getattr(transformers, auto)._model_mapping.get(type(config), None):
            return found[0] if isinstance(found, (tuple, list)) else found
    raise ValueError(f"transformers has no class for the {config.model_type} model in {folder}")
