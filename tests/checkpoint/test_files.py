"""Which files a conversion reads, and which it carries along."""

import json
import os
import stat

import pytest
import torch
from safetensors.torch import load_file, save_file

from cann_ops_tilelang import checkpoint

from .models import INDEX, contents, edit_json, layers, load, read_json, save, shard_name, weight

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def pair(module, value):
    codes = torch.full((128, 128), value).to(torch.float8_e4m3fn)
    return {f"{module}.weight": codes, f"{module}.weight_scale_inv": torch.full((1, 1), 0.5)}


def values(tensors):
    return {name: tensor.unique().tolist() for name, tensor in tensors.items()}


def test_other_files_are_copied_but_other_weights_are_not(source, target, tmp_path):
    copied = ["tokenizer.json", "training_args.bin", "inference/model.py"]
    left = ["pytorch_model.bin", "original/params.json", "model-old.safetensors", ".git/HEAD", "optimizer.pt"]
    for name in [*copied, *left, "checkpoint-500/model.safetensors", "checkpoint-500/config.json"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    before = contents(source)
    named = "checkpoint-500/, model-old.safetensors, optimizer.pt, original/, pytorch_model.bin"
    with pytest.warns(UserWarning, match=f"left out: {named}$"):
        checkpoint.quantize(source, target, "mxfp8")
    assert contents(target).keys() == {*copied, "inference", "config.json", INDEX, *map(shard_name, range(3))}
    assert all((target / name).read_text() == name for name in copied)
    assert contents(source) == before


def test_a_model_of_the_hub_is_read_through_its_links(source, target, tmp_path, monkeypatch):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for path in source.iterdir():
        (snapshot / path.name).symlink_to(path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"owner/model": snapshot}[name])
    checkpoint.quantize("owner/model", target, "mxfp8")
    checkpoint.quantize(source, tmp_path / "expected", "mxfp8")
    assert contents(target) == contents(tmp_path / "expected")
    with pytest.raises(OSError, match="no folder owner/other, and no such model"):
        checkpoint.quantize("owner/other", tmp_path / "other", "mxfp8")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, source, target, tmp_path):
    checkpoint.quantize(source, tmp_path / "expected", "mxfp8")
    edit_json(source / INDEX, lambda index: index["weight_map"].update({"layers.0.up.weight": f"./{shard_name(0)}"}))
    for path in source.glob("*.json"):
        path.write_text(path.read_text() + "\r\n", encoding)
    checkpoint.quantize(source, target, "mxfp8")
    assert contents(target) == contents(tmp_path / "expected")


def test_nothing_hidden_and_nothing_from_elsewhere_is_copied(source, target, tmp_path):
    for name in ("source/.env", "source/a/.ssh/key", "source/a/notes.txt", "elsewhere/train.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    links = {"data": "../elsewhere", "train": "../elsewhere/train.jsonl", "up": "..", "env": ".env", "b": "a"}
    for name, place in links.items():
        (source / name).symlink_to(place)
    with pytest.warns(UserWarning, match="links out of the folder are left out: data, train, up$"):
        report = checkpoint.quantize(source, target, "mxfp8")
    assert {name for name in contents(target) if "model" not in name} == {
        "config.json",
        "a",
        "b",
        "a/notes.txt",
        "b/notes.txt",
    }
    assert "hidden files are left out: .env, a/.ssh, b/.ssh, env" in report.notes


def test_what_is_private_stays_so(source, target):
    (source / "logs").mkdir()
    modes = {
        "config.json": 0o640,
        shard_name(0): 0o600,
        shard_name(1): 0o644,
        "logs/a": 0o600,
        "logs": 0o700,
        "": 0o750,
    }
    (source / "logs/a").touch()
    for name, mode in modes.items():
        (source / name).chmod(mode)
    previous = os.umask(0o022)
    try:
        checkpoint.quantize(source, target, "mxfp8")
    finally:
        os.umask(previous)
    assert {name: stat.S_IMODE((target / name).stat().st_mode) for name in modes} == modes


@pytest.mark.parametrize("is_by_name", [False, True])
def test_a_model_in_the_cache_of_the_hub_converts_offline(is_by_name, source, target, tmp_path, monkeypatch):
    """The cache lists a README that transformers never fetched."""
    repository, commit = tmp_path / "hub" / "models--owner--model", "a" * 40
    snapshot = repository / "snapshots" / commit
    for folder in (snapshot, *(repository / name for name in ("blobs", "refs", "trees"))):
        folder.mkdir(parents=True)
    (source / "tokenizer.json").write_text("{}")
    for number, path in enumerate(source.iterdir()):
        (repository / "blobs" / str(number)).write_bytes(path.read_bytes())
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    files = {name: {"size": 1, "blob_id": commit} for name in (*os.listdir(source), "README.md")}
    (repository / "trees" / f"{commit}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    checkpoint.quantize("owner/model" if is_by_name else snapshot, target, "mxfp8")
    checkpoint.quantize(source, tmp_path / "expected", "mxfp8")
    assert contents(target) == contents(tmp_path / "expected")


def test_the_index_decides_between_two_copies(tmp_path, target):
    """The overlay has one weight in FP8 again, and one plain, whose old scale the index no longer lists."""
    overlay = pair("a", 4.0) | {"b.weight": torch.full((128, 128), 5.0)}
    source = save(
        tmp_path / "source", [pair("a", 2.0) | pair("b", 2.0) | pair("c", 2.0), overlay], quantization_config=FP8
    )
    edit_json(source / INDEX, lambda index: index["weight_map"].pop("b.weight_scale_inv"))
    checkpoint.dequantize(source, target)
    assert values(load_file(target / shard_name(0))) == {"c.weight": [1]}
    assert values(load_file(target / shard_name(1))) == {"a.weight": [2], "b.weight": [5]}

    edit_json(source / INDEX, lambda index: index["weight_map"].pop("a.weight"))
    with pytest.raises(ValueError, match=r"a\.weight is stored twice.* names neither"):
        checkpoint.dequantize(source, tmp_path / "undecided")


@pytest.mark.parametrize("name", ["mtp.safetensors", "model-00007.safetensors", "mtp/weights.safetensors"])
def test_an_unlisted_file_is_converted_with_the_model(name, tmp_path, target):
    source = save(tmp_path / "source", [pair("layers.0.up", 2.0)], quantization_config=FP8)
    (source / name).parent.mkdir(exist_ok=True)
    save_file(pair("mtp.0.up", 4.0) | pair("layers.0.up", 8.0), source / name)
    checkpoint.dequantize(source, target)
    assert values(load_file(target / name)) == {"mtp.0.up.weight": [2]}
    assert values(load_file(target / shard_name(0))) == {"layers.0.up.weight": [1]}
    assert read_json(target / INDEX)["weight_map"] == {"layers.0.up.weight": shard_name(0)}
    checkpoint.quantize(target, tmp_path / "again", "mxfp8")
    assert load_file(tmp_path / "again" / name).keys() == {"mtp.0.up.weight", "mtp.0.up.weight_scale"}


def test_other_models_in_the_folder_are_not_quantized(source, target):
    save(source / "codec", layers(1)[0])
    others = {
        "adapter_model.safetensors": "layers.0.up.lora_A",
        "a.safetensors": "net.0.up",
        "b.safetensors": "net.0.up",
    }
    for name, module in others.items():
        save_file({f"{module}.weight": weight(32, 32)}, source / name)
    assert checkpoint.quantize(source, target, "mxfp8").converted == 3
    for name in (*others, "codec/model.safetensors"):
        torch.testing.assert_close(load_file(target / name), load_file(source / name), rtol=0, atol=0)


def test_an_index_may_list_the_single_file_and_may_be_stale(tmp_path, target):
    first, second = layers(2)
    source = save(tmp_path / "source", [first, second])
    (source / shard_name(0)).rename(source / "model.safetensors")
    with pytest.warns(UserWarning, match=f"left out: {INDEX}$"):
        checkpoint.quantize(source, tmp_path / "stale", "mxfp8")
    edit_json(source / INDEX, lambda index: index["weight_map"].update(dict.fromkeys(first, "model.safetensors")))
    checkpoint.quantize(source, target, "mxfp8")
    assert read_json(target / INDEX)["weight_map"].keys() == load(target).keys() == load(tmp_path / "stale").keys()
    assert len(load(target)) == 6


@pytest.mark.parametrize("path", [["decoder"], ["generator"], ["thinker_config", "text_config"]])
def test_nested_and_versioned_configs_are_read_and_rewritten(path, tmp_path, target):
    def nested(section):
        for key in reversed(path):
            section = {key: section}
        return section | {"configuration_files": ["config.4.0.0.json"]}

    config = nested({"quantization_config": FP8, "torch_dtype": "bfloat16"})
    source = save(tmp_path / "source", pair("up", 2.0), **config)
    (source / "config.4.0.0.json").write_text(json.dumps(config))
    checkpoint.dequantize(source, target, "fp32")
    assert read_json(target / "config.4.0.0.json") == nested({"torch_dtype": "float32"})
    assert read_json(target / "config.json")[path[0]] == nested({"torch_dtype": "float32"})[path[0]]
    checkpoint.quantize(source, tmp_path / "mx", "mxfp8")
    for name in ("config.json", "config.4.0.0.json"):
        text = (tmp_path / "mx" / name).read_text()
        assert (text.count("quantization_config"), text.count("compressed-tensors")) == (1, 1)


def test_a_shard_larger_than_memory_opens(tmp_path, target):
    """The file is sparse, and nothing but its header is read."""
    rows = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16384
    fields = {"dtype": "BF16", "shape": [rows, 8192], "data_offsets": [0, rows * 16384]}
    header, source = json.dumps({"up.weight": fields}).encode(), save(tmp_path / "source", {})
    (source / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(source / "model.safetensors", 8 + len(header) + rows * 16384)
    with pytest.raises(ValueError, match=r"no weight of a linear layer left.* up\.weight"):
        checkpoint.quantize(source, target, "mxfp8", skip="up")
