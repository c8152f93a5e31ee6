"""Small checkpoints, written and read by the safetensors library."""

import json

import torch
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"
SCHEMES = ["fp8-block", "mxfp8", "mxfp4", "nvfp4"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def spread(scales, block, shape):
    return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def unpacked(codes):
    codes = codes.view(torch.uint8).long()
    return E2M1[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]


def powers(scales):
    return 2 ** (scales.view(torch.uint8).double() - 127)


def weight(*shape, dtype=torch.bfloat16):
    """Its rows and columns differ in size, so that a misplaced scale shows."""
    rows, columns = shape[-2:]
    return (torch.randn(shape) * torch.logspace(-2, 0, rows)[:, None] * torch.logspace(0, -1, columns)).to(dtype)


def layers(count=3, shape=(128, 256)):
    """Return a shard for each of `count` layers."""
    return [
        {f"layers.{layer}.up.weight": weight(*shape), f"layers.{layer}.norm.weight": torch.rand(7)}
        for layer in range(count)
    ]


def shard_name(number):
    return f"model-{number:05}.safetensors"


def save(folder, shards, **config):
    """Write a model of a list of shards, or from one dictionary a model with no index."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "small", "dtype": "bfloat16"} | config))
    if isinstance(shards, dict):
        save_file(shards, folder / "model.safetensors")
        return folder
    for number, shard in enumerate(shards):
        save_file(shard, folder / shard_name(number))
    places = {name: shard_name(number) for number, shard in enumerate(shards) for name in shard}
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": places}))
    return folder


def load(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def read_json(path):
    return json.loads(path.read_bytes())


def edit_json(path, change):
    value = read_json(path)
    change(value)
    path.write_text(json.dumps(value))


def contents(folder):
    """Return every file's bytes, and `None` for each folder."""
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}
