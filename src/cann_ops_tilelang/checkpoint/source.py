"""A model folder: finding it, and deciding which file holds each tensor."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from cann_ops_tilelang.checkpoint.configs import CONFIG, Config, read_object
from cann_ops_tilelang.checkpoint.files import Files
from cann_ops_tilelang.checkpoint.shards import Stored, read_header

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
STAGING = ".unfinished"
"""The folder that a target has until it is complete."""

# Further copies of the weights and a trainer's state, which a converted model must not carry along.
_OTHER_FORMATS = (
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "consolidated*"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.tflite", "onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*"),
    *("checkpoint-[0-9]*/*", "global_step[0-9]*/*", "optimizer*.pt", "optimizer*.bin", "*.ckpt"),
)
_OTHER_INDEXES = "model*.safetensors.index*.json"


class Shard(NamedTuple):
    metadata: dict[str, str]
    tensors: list[Stored]
    is_listed: bool = True
    """Whether loaders find it through the index. Another, such as `mtp.safetensors`, they open by its name."""


@dataclass(frozen=True)
class Source:
    """Names of files are relative to `folder`."""

    folder: Path
    configs: dict[str, Config]
    """`config.json`, and the files that it names for other versions of transformers."""
    index_name: str
    index: Config | None
    shards: dict[str, Shard]
    tensors: dict[str, Stored]
    other_files: list[str]
    other_weights: list[str]
    files: Files

    @property
    def config(self) -> Config:
        return self.configs[CONFIG]


def open_source(source: str | os.PathLike[str]) -> Source:
    """Read the headers of a model in a folder, or of one on the Hugging Face hub, which is downloaded first."""
    folder = Path(source).expanduser()
    if is_download := not folder.exists():
        folder = download(source)
    if not folder.is_dir():
        raise ValueError(f"{folder} is a file; give the model's folder, which holds {CONFIG}")
    if (folder / STAGING).exists() and not (folder / CONFIG).exists():
        raise ValueError(f"{folder} is the target of a conversion that has not finished")
    config, files = read_object(folder / CONFIG), Files(folder, is_download)
    versions = [name for name in files.own if name in _listed(config.get("configuration_files"))]
    configs = {name: read_object(folder / name) for name in versions} | {CONFIG: config}

    entry, index = _entry_point(folder, config)
    shards = _listed_shards(folder, entry, index)
    taken = {*configs, *shards, entry}
    files.outside = [name for name in files.outside if name not in taken]
    others = sorted(set(files.own) - taken)
    copies = {name for name in others if any(fnmatch(name, each) for each in (*_OTHER_FORMATS, _OTHER_INDEXES))}
    unlisted, more_copies = _unlisted_shards(folder, [name for name in others if name not in copies], shards)
    shards, copies = shards | unlisted, copies | more_copies
    tensors = {tensor.name: tensor for shard in shards.values() for tensor in shard.tensors}
    other_files = [name for name in others if name not in copies and name not in shards]
    return Source(folder, configs, entry, index, shards, tensors, other_files, sorted(copies), files)


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def download(name: str | os.PathLike[str], subfolder: str = "", **options: Any) -> Path:
    """Return the hub's snapshot of a model, or of one `subfolder` of it. `options` are those of `snapshot_download`."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError

    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name}")
    inside = f"{subfolder}/" if subfolder else ""
    patterns: dict[str, Any] = {
        "allow_patterns": [f"{inside}*"],
        "ignore_patterns": [inside + each for each in _OTHER_FORMATS],
    }
    try:
        return Path(snapshot_download(name, **patterns | options))
    except Exception as error:  # those of the hub and of its HTTP client have no common class
        # Offline, the hub's client refuses a snapshot that lacks any file. transformers fetches only those it needs.
        if isinstance(error, LocalEntryNotFoundError):
            path = try_to_load_from_cache(name, inside + CONFIG, options.get("cache_dir"), options.get("revision"))
            if isinstance(path, str):
                return Path(path).parents[len(Path(inside).parts)]
        raise OSError(f"there is no folder {name}, and no such model could be downloaded: {error}") from error


def _entry_point(folder: Path, config: Config) -> tuple[str, Config | None]:
    """Return the file from which a loader starts, and its contents if it is an index."""
    if isinstance(name := config.get("transformers_weights"), str):
        if _leaves_its_folder(name):
            raise ValueError(f"{folder / CONFIG} points outside its folder: its transformers_weights is {name}")
        return os.path.normpath(name), _read_index(folder / name) if name.endswith(".json") else None
    has_index, has_single_file = (folder / INDEX).exists(), (folder / SINGLE_FILE).exists()
    if not (has_index or has_single_file):
        raise FileNotFoundError(f"{folder} has neither {SINGLE_FILE} nor {INDEX}; only safetensors can be converted")
    index = _read_index(folder / INDEX) if has_index else None
    # An index that does not know the single file is left from an earlier save.
    if index and (not has_single_file or SINGLE_FILE in index["weight_map"].values()):
        return INDEX, index
    return SINGLE_FILE, None


def _read_index(path: Path) -> Config:
    index = read_object(path)
    weight_map = index.get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(name, str) for name in weight_map.values())):
        raise ValueError(f"{path} must have a weight_map from tensors to file names")
    for tensor, shard in weight_map.items():
        if _leaves_its_folder(shard):
            raise ValueError(f"{path} points outside its folder: it puts {tensor} in {shard}")
    return index | {"weight_map": {tensor: os.path.normpath(shard) for tensor, shard in weight_map.items()}}


def _leaves_its_folder(name: str) -> bool:
    """By the name alone: in the hub's cache every file is a link that does."""
    return os.path.isabs(name) or os.path.normpath(name).split(os.sep)[0] == os.pardir


def _listed_shards(folder: Path, entry: str, index: Config | None) -> dict[str, Shard]:
    """Read the headers. Of a tensor that several shards hold, only the copy that the index names counts."""
    places = index["weight_map"] if index else {}
    names = sorted(set(places.values())) or [entry]
    if missing := [name for name in names if not (folder / name).is_file()]:
        more = f", as are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise FileNotFoundError(f"the shard {folder / missing[0]} is missing{more}")
    headers = {name: read_header(folder / name) for name in names}
    holders = defaultdict(list)
    for name, (_, tensors) in headers.items():
        for tensor in tensors:
            holders[tensor.name].append(name)
    for tensor_name, name in places.items():
        if name not in holders[tensor_name] and len(holders[tensor_name]) != 1:
            raise ValueError(f"{folder / entry} puts {tensor_name} in {name}, which does not hold it")

    shards, seen = {}, dict[str, Stored]()
    for name, (metadata, tensors) in headers.items():
        replaced = {
            each.name for each in tensors if len(holders[each.name]) > 1 and places.get(each.name, name) != name
        }
        own = _without(tensors, replaced, places)
        for tensor in own:
            if (first := seen.setdefault(tensor.name, tensor)) is not tensor:
                raise ValueError(
                    f"{tensor.name} is stored twice, in {first.path} and in {tensor.path}, and {entry} names neither"
                )
        shards[name] = Shard(metadata, own)
    return shards


def _without(tensors: list[Stored], replaced: set[str], listed: Iterable[str]) -> list[Stored]:
    """Leave out the tensors that another file replaces, and with such a weight its unlisted scales."""
    modules = {name.rpartition(".")[0] for name in replaced if name.endswith((".weight", ".weight_packed"))}

    def is_stale(name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        return name in replaced or (module in modules and "scale" in leaf and name not in listed)

    return [tensor for tensor in tensors if not is_stale(tensor.name)]


def _unlisted_shards(folder: Path, others: list[str], listed: dict[str, Shard]) -> tuple[dict[str, Shard], set[str]]:
    """Return the further files that add tensors to the model, and those that only repeat it.

    A folder with a config of its own is another model, and is copied like any file.
    """
    known = {tensor.name for shard in listed.values() for tensor in shard.tensors}
    models = {Path(name).parent for name in others if Path(name).name == CONFIG}
    shards, copies, added = {}, set(), set[str]()
    for name in others:
        if not name.endswith(".safetensors") or models.intersection(Path(name).parents):
            continue
        try:
            metadata, tensors = read_header(folder / name)
        except ValueError:  # no loader could read it either
            copies.add(name)
            continue
        new = _without(tensors, {tensor.name for tensor in tensors} & known, ())
        if not new:
            copies.add(name)
        elif added.isdisjoint(tensor.name for tensor in new):
            shards[name] = Shard(metadata, new, is_listed=False)
            added.update(tensor.name for tensor in new)
        elif any(tensor.is_quantized for tensor in new):
            raise ValueError(f"{folder / name} is quantized, and repeats another unlisted file's tensors; remove one")
    return shards, copies
