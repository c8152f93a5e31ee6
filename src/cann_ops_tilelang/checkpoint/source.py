"""A model folder to convert: finding it, and checking that its files agree."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from cann_ops_tilelang.checkpoint.shards import Stored, read_header

CONFIG, INDEX, SINGLE_FILE = "config.json", "model.safetensors.index.json", "model.safetensors"
STAGING = ".unfinished"
"""The folder that a target has until it is complete."""

# Further copies of the weights and a trainer's state, which a converted model must not carry along.
_OTHER_FORMATS = (
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "consolidated*"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.tflite", "onnx/*", "openvino/*", "coreml/*", "original/*"),
    *("checkpoint-[0-9]*/*", "global_step[0-9]*/*", "optimizer*.pt", "optimizer*.bin", "*.ckpt"),
)
_UNLISTED_SHARDS = ("model*.safetensors", "model*.safetensors.index*.json")
_NOT_THE_MODELS = (".git", ".cache", "lost+found", STAGING)


class Shard(NamedTuple):
    metadata: dict[str, str]
    tensors: list[Stored]


@dataclass(frozen=True)
class Source:
    """Names of files are relative to `folder`."""

    folder: Path
    config: dict[str, Any]
    index: dict[str, Any] | None
    shards: dict[str, Shard]
    tensors: dict[str, Stored]
    other_files: list[str]
    other_weights: list[str]


def open_source(source: str | os.PathLike[str]) -> Source:
    """Read the headers of a model in a folder, or of one on the Hugging Face hub, which is downloaded first."""
    folder = Path(source).expanduser()
    if not folder.exists():
        folder = _download(source)
    if not folder.is_dir():
        raise ValueError(f"{folder} is a file; give the model's folder, which holds {CONFIG}")
    if (folder / STAGING).exists() and not (folder / CONFIG).exists():
        raise ValueError(f"{folder} is the target of a conversion that has not finished")
    config = _read_object(folder / CONFIG)
    index = None if (folder / SINGLE_FILE).exists() else _read_index(folder)
    names = [SINGLE_FILE] if index is None else sorted(set(index["weight_map"].values()))
    if missing := [name for name in names if not (folder / name).is_file()]:
        more = f", as are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise FileNotFoundError(f"the shard {folder / missing[0]} is missing{more}")
    shards = {name: Shard(*read_header(folder / name)) for name in names}
    tensors = _by_name(shards)
    for name, shard in index["weight_map"].items() if index else ():
        if name not in tensors:
            raise ValueError(f"{folder / INDEX} puts {name} in {shard}, which does not hold it")
    others = sorted(set(_files(folder)) - {CONFIG, *shards, *([INDEX] if index else [])})
    weights = [name for name in others if any(fnmatch(name, each) for each in (*_OTHER_FORMATS, *_UNLISTED_SHARDS))]
    return Source(folder, config, index, shards, tensors, [name for name in others if name not in weights], weights)


def _download(name: str | os.PathLike[str]) -> Path:
    from huggingface_hub import snapshot_download

    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name}")
    try:
        return Path(snapshot_download(name, ignore_patterns=list(_OTHER_FORMATS)))
    except Exception as error:  # those of the hub and of its HTTP client have no common class
        raise OSError(f"there is no folder {name}, and no such model could be downloaded: {error}") from error


def _read_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


def _read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX
    if not path.exists():
        raise FileNotFoundError(f"{folder} has neither {SINGLE_FILE} nor {INDEX}; only safetensors can be converted")
    index = _read_object(path)
    weight_map = index.get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(name, str) for name in weight_map.values())):
        raise ValueError(f"{path} must have a weight_map from tensors to file names")
    # By the names alone: in the hub's cache every file is a link that leaves its folder.
    shards = {shard: os.path.normpath(shard) for shard in set(weight_map.values())}
    for tensor, shard in weight_map.items():
        if os.path.isabs(shard) or shards[shard].split(os.sep)[0] == os.pardir:
            raise ValueError(f"{path} points outside its folder: it puts {tensor} in {shard}")
    return index | {"weight_map": {tensor: shards[shard] for tensor, shard in weight_map.items()}}


def _by_name(shards: dict[str, Shard]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for shard in shards.values():
        for tensor in shard.tensors:
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise ValueError(f"{tensor.name} is stored twice, in {first.path} and in {tensor.path}")
    return tensors


def _files(folder: Path) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if name not in _NOT_THE_MODELS]
        yield from (str(Path(parent, name).relative_to(folder)) for name in files if name not in _NOT_THE_MODELS)
