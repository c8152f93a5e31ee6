"""Rewriting a checkpoint in the formats that other programs write."""

import json

import torch
from safetensors.torch import save_file

from ..checkpoint import models

FP8, FP32 = torch.float8_e4m3fn, torch.float32


def rewritten(source, target, change, **config):
    tensors = models.load(source)
    change(tensors)
    target.mkdir()
    save_file(tensors, target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(models.read_json(source / "config.json") | config))
    return target


def as_fp8(rows):
    """One scale for each tensor or row, in bf16, and one for the activations."""

    def convert(weight):
        scale = (weight.abs().amax(1, keepdim=True) if rows else weight.abs().max()) / 400
        return {"weight": (weight / scale).to(FP8), "weight_scale": scale, "input_scale": torch.ones(1)}

    return convert, {"quant_method": "fp8", "weight_block_size": None}


def as_partial_blocks(weight):
    scales = torch.rand([-(-size // 64) for size in weight.shape]) + 0.5
    return {"weight": weight.to(FP8), "weight_scale_inv": scales}


def as_nvfp4(names, account):
    def convert(weight):
        rows, columns = weight.shape
        codes, scales = torch.randint(256, (rows, columns // 2)).byte(), torch.rand(rows, columns // 16).to(FP8)
        second = torch.rand(1) * 0.1 + 0.05
        return dict(zip(names, (codes, scales, second if "weight" in names else 1 / second), strict=True))

    return convert, account


NVFP4_GROUP = {"weights": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}}
FOREIGN = {
    "tensor": as_fp8(rows=False),
    "row": as_fp8(rows=True),
    "partial": (as_partial_blocks, {"quant_method": "fp8", "weight_block_size": [64, 64]}),
    "modelopt": as_nvfp4(
        ("weight", "weight_scale", "weight_scale_2"), {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    ),
    "compressed": as_nvfp4(
        ("weight_packed", "weight_scale", "weight_global_scale"),
        {"quant_method": "compressed-tensors", "config_groups": {"group_0": NVFP4_GROUP}},
    ),
}


def foreign(source, target, name, ending="_proj.weight"):
    convert, account = FOREIGN[name]

    def change(tensors):
        for stem in [name.removesuffix("weight") for name in tensors if name.endswith(ending)]:
            tensors |= {stem + leaf: each for leaf, each in convert(tensors.pop(stem + "weight")).items()}

    return rewritten(source, target, change, quantization_config=account)
