"""A model's config, which may hold those of its parts."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

CONFIG, QUANTIZATION = "config.json", "quantization_config"
QUANTIZATION_KEYS = QUANTIZATION, "compression_config"

Config = dict[str, Any]


def read_object(path: Path) -> Config:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


def sections(config: Config) -> Iterator[Config]:
    """Yield a config and those within it at any depth, such as `text_config` or `decoder`."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and key not in QUANTIZATION_KEYS:
            yield from sections(value)


def quantizations(config: Config) -> list[Any]:
    """Return what a config and its sections say of their quantization."""
    return [section[key] for section in sections(config) for key in QUANTIZATION_KEYS if section.get(key)]


def model_types(config: Config) -> list[str]:
    return [kind for section in sections(config) if isinstance(kind := section.get("model_type"), str)]


def without_quantization(config: Config) -> Config:
    config = copy.deepcopy(config)
    for section in sections(config):
        for key in (*QUANTIZATION_KEYS, "expert_dtype"):
            section.pop(key, None)
    return config


def with_dtype(config: Config, dtype: torch.dtype) -> Config:
    """Replace the dtype wherever one is named."""
    config = copy.deepcopy(config)
    for section in sections(config):
        section.update({key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in section})
    return config
