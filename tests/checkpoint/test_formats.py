"""What a conversion writes."""

import errno
import os
from unittest import mock

import pytest
import torch

from cann_ops_tilelang import checkpoint, nn, quant
from cann_ops_tilelang.checkpoint import steps
from cann_ops_tilelang.quant import reference

from .models import (
    E2M1,
    INDEX,
    SCHEMES,
    contents,
    layers,
    load,
    powers,
    read_json,
    save,
    shard_name,
    spread,
    unpacked,
    weight,
)

FP4, FP8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("block", "dtype"),
    [(None, torch.bfloat16), (32, torch.bfloat16), (None, torch.float32), (None, torch.float16)],
    ids=str,
)
def test_fp8_blocks_both_ways(block, dtype, tmp_path, target, assert_same):
    x, blocks = weight(300, 200, dtype=dtype), (block or 128,) * 2
    report = checkpoint.quantize(save(tmp_path / "source", {"up.weight": x}), target, "fp8-block", block=block)
    codes, scales = reference.per_block_cast(x, "e4m3", blocks)
    assert_same([load(target)[name] for name in ("up.weight", "up.weight_scale_inv")], [codes, scales])
    assert read_json(target / "config.json")["quantization_config"] == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(blocks),
        "modules_to_not_convert": ["lm_head"],
    }
    checkpoint.dequantize(target, tmp_path / "back", dtype)
    expected = (codes.float() * spread(scales, blocks, x.shape)).to(dtype)
    assert_same(load(tmp_path / "back").values(), [expected])
    error = (expected.double() - x.double()).norm() / x.double().norm()
    assert report.errors == {"up.weight": pytest.approx(float(error), 1e-5)}
    assert read_json(tmp_path / "back" / "config.json") == {"model_type": "small", "dtype": str(dtype)[6:]}


@pytest.mark.parametrize("columns", [64, 96])  # an odd number of scales has no padding in a file
@pytest.mark.parametrize(
    ("scheme", "name", "options"),
    [
        ("mxfp8", "up.weight", {"dst_type": FP8, "scale_alg": 1}),
        ("mxfp4", "up.weight_packed", {"dst_type": FP4, "scale_alg": 2, "dst_type_max": 7}),
    ],
)
def test_mx_both_ways(scheme, name, options, columns, tmp_path, target, assert_same):
    x = weight(130, columns)
    x[3], x[4] = 0, 2.0**-126  # both have the byte 0
    checkpoint.quantize(save(tmp_path / "source", {"up.weight": x}), target, scheme)
    codes, pairs = reference.dynamic_mx_quant(x, **options)
    scales = pairs.flatten(1)[:, : columns // 32].contiguous()
    assert load(target).keys() == {name, "up.weight_scale"}
    assert_same([load(target)[name], load(target)["up.weight_scale"]], [codes, scales])
    checkpoint.dequantize(target, tmp_path / "back")
    values = codes.float() if scheme == "mxfp8" else unpacked(codes)
    assert_same(load(tmp_path / "back").values(), [(values * spread(powers(scales), (1, 32), x.shape)).bfloat16()])
    assert torch.equal(load(tmp_path / "back")["up.weight"][3:5], x[3:5])


def test_deepseek_v4_is_read(tmp_path, target, assert_same):
    dense, expert = torch.randn(200, 256).to(FP8), torch.randint(-128, 128, (40, 48), dtype=torch.int8)
    dense_scale = torch.tensor([[0, 127], [120, 130]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    expert_scale = torch.arange(120, dtype=torch.uint8).view(40, 3).view(torch.float8_e8m0fnu)
    others = {"layers.0.attn_hc.scale": torch.rand(3), "layers.0.ffn.gate.tid2eid": torch.arange(6).view(3, 2)}
    tensors = {"layers.0.attn.wkv.weight": dense, "layers.0.attn.wkv.scale": dense_scale} | others
    tensors |= {"layers.0.ffn.experts.0.w1.weight": expert, "layers.0.ffn.experts.0.w1.scale": expert_scale}
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    source = save(tmp_path / "source", tensors, quantization_config=quantization, expert_dtype="fp4")
    checkpoint.dequantize(source, target, "fp32")
    expected = others | {
        "layers.0.attn.wkv.weight": (dense.double() * spread(powers(dense_scale), (128, 128), dense.shape)).float(),
        "layers.0.ffn.experts.0.w1.weight": (
            unpacked(expert) * spread(powers(expert_scale), (1, 32), (40, 96))
        ).float(),
    }
    torch.testing.assert_close(load(target), expected, rtol=0, atol=0)
    assert read_json(target / "config.json") == {"model_type": "small", "dtype": "float32"}


def test_stacked_experts_with_narrow_scales_in_a_nested_config(tmp_path, target, assert_same):
    codes, scales = torch.randn(3, 50, 256).to(FP8), torch.rand(3, 4, 2).bfloat16()
    tensors = {"experts.down_proj": codes, "experts.down_proj_scale_inv": scales}
    text = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 128]}}
    checkpoint.dequantize(save(tmp_path / "source", tensors, text_config=text), target)
    assert_same(load(target).values(), [(codes.float() * spread(scales.float(), (16, 128), codes.shape)).bfloat16()])
    assert read_json(target / "config.json")["text_config"] == {}


def test_a_scale_may_be_in_another_shard(source, tmp_path, target):
    checkpoint.quantize(source, tmp_path / "fp8", "fp8-block")
    checkpoint.dequantize(tmp_path / "fp8", tmp_path / "expected")
    tensors, config = load(tmp_path / "fp8"), read_json(tmp_path / "fp8" / "config.json")
    shards = [{name: each for name, each in tensors.items() if ("scale" in name) == is_scale} for is_scale in (1, 0)]
    checkpoint.dequantize(save(tmp_path / "apart", shards, **config), target)
    torch.testing.assert_close(load(target), load(tmp_path / "expected"), rtol=0, atol=0)
    assert contents(target).keys() == {"config.json", INDEX, shard_name(1)}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_index_and_the_report_describe_the_shards(scheme, source, target):
    calls = []
    report = checkpoint.quantize(source, target, scheme, progress=lambda *arguments: calls.append(arguments))
    index, tensors = read_json(target / INDEX), load(target)
    assert index["weight_map"] == {name: shard_name(int(name.split(".")[1])) for name in tensors}
    assert index["metadata"]["total_size"] == report.target_bytes == sum(each.nbytes for each in tensors.values())
    assert report.source_bytes == report.read_bytes == sum(each.nbytes for each in load(source).values())
    assert report.converted == len(report.errors) == 3
    assert list(report.errors.values()) == sorted(report.errors.values(), reverse=True)
    assert calls[-1] == (shard_name(2), report.source_bytes, report.source_bytes)


def test_the_mx_rules_lose_less_than_the_ocp_rule(tmp_path):
    x = torch.randn(256, 256).bfloat16()
    source = save(tmp_path / "source", {"up.weight": x})
    for scheme, element in (("mxfp8", FP8), ("mxfp4", FP4)):
        ocp = reference.dynamic_mx_dequant(*reference.dynamic_mx_quant(x, dst_type=element), src_type=element)
        (error,) = checkpoint.quantize(source, tmp_path / scheme, scheme).errors.values()
        assert error < (ocp - x).float().norm() / x.float().norm()


@pytest.mark.parametrize(("padding", "is_direct"), [(0, True), (0, False), (1, True)])
def test_large_pieces_of_any_alignment_on_any_file_system(padding, is_direct, tmp_path, target, monkeypatch):
    """Old writers did not pad the header."""
    tensors = {"up.weight": weight(700, 1056), "embed.weight": weight(333, 1001)}
    source = save(tmp_path / "source", tensors)
    checkpoint.quantize(source, tmp_path / "expected", "mxfp8")

    data = (source / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = (length + padding).to_bytes(8, "little") + data[8 : 8 + length] + b" " * padding
    (source / "model.safetensors").write_bytes(header + data[8 + length :])
    monkeypatch.setattr(steps, "PIECE_BYTES", 600000)
    if not is_direct:
        monkeypatch.setattr(os, "preadv", mock.Mock(side_effect=OSError(errno.EINVAL, "Invalid argument")))
    checkpoint.quantize(source, target, "mxfp8")
    assert contents(target) == contents(tmp_path / "expected")


def test_scales_that_are_powers_of_two(tmp_path, target, assert_same):
    x = weight(256, 128)
    checkpoint.quantize(save(tmp_path / "source", {"up.weight": x}), target, "fp8-block", scale_fmt="ue8m0")
    scales = (x.float().abs().view(2, -1).amax(1, keepdim=True) / 448).log2().ceil().exp2()
    codes = (x.float() / spread(scales, (128, 128), x.shape)).to(FP8)
    assert_same([load(target)["up.weight"], load(target)["up.weight_scale_inv"]], [codes, scales])
    assert read_json(target / "config.json")["quantization_config"]["scale_fmt"] == "ue8m0"


V4_DENSE, V4_EXPERT = "layers.0.attn.wo_b", "layers.0.ffn.experts.0.w1"


@pytest.mark.parametrize(
    ("scheme", "option", "experts", "scale", "types"),
    [
        ("deepseek-v4", None, "fp4", "scale", [FP8, torch.float8_e8m0fnu, torch.int8, torch.float8_e8m0fnu]),
        ("deepseek-v4", "fp8", "fp8", "scale", [FP8, torch.float32, FP8, torch.float32]),
        ("fp8-block", None, "fp8", "weight_scale_inv", [FP8, torch.float32, FP8, torch.float32]),
    ],
)
def test_deepseek_v4_is_written(scheme, option, experts, scale, types, tmp_path, target):
    tensors = {f"{name}.weight": weight(128, 256) for name in (V4_DENSE, V4_EXPERT, "mtp.0.e_proj")}
    source = save(tmp_path / "source", tensors, model_type="deepseek_v41", expert_dtype="fp4", num_hidden_layers=1)
    report = checkpoint.quantize(source, target, scheme, expert_dtype=option)
    stored, config = load(target), read_json(target / "config.json")
    assert [stored[f"{name}.{leaf}"].dtype for name in (V4_DENSE, V4_EXPERT) for leaf in ("weight", scale)] == types
    assert stored[f"{V4_EXPERT}.{scale}"].shape == ((128, 8) if experts == "fp4" else (1, 2))
    assert config["expert_dtype"] == config["quantization_config"]["expert_dtype"] == experts
    assert report.skipped == ["lm_head", "model.layers.1.e_proj", "mtp.0.e_proj"]
    checkpoint.dequantize(target, tmp_path / "back")
    for name, error in report.errors.items():
        x = tensors[name].double()
        assert (load(tmp_path / "back")[name] - x).norm() / x.norm() == pytest.approx(error, 1e-4)
        assert error < (0.14 if "experts" in name and experts == "fp4" else 0.03)


@pytest.mark.parametrize(("first", "second"), [("fp8-block", "mxfp4"), ("mxfp4", "fp8-block"), ("mxfp8", "mxfp8")])
def test_a_quantized_source_gives_the_bytes_of_its_dequantized_copy(first, second, tmp_path, target):
    checkpoint.quantize(save(tmp_path / "source", layers(2, (384, 256))), tmp_path / "first", first)
    checkpoint.dequantize(tmp_path / "first", tmp_path / "plain")
    checkpoint.quantize(tmp_path / "plain", tmp_path / "expected", second, skip="layers.0")
    report = checkpoint.quantize(tmp_path / "first", target, second, skip="layers.0")
    assert contents(target) == contents(tmp_path / "expected")
    assert report.converted == 1


def test_nvfp4_has_nearly_the_best_scales_and_fused_layers_share_that_of_the_tensor(tmp_path, target):
    sizes = {"q_proj": 1, "k_proj": 8, "o_proj": 1}
    tensors = {
        f"layers.0.{name}.weight": torch.randn(100, 128).clamp(-3, 3).bfloat16() * size for name, size in sizes.items()
    }
    checkpoint.quantize(save(tmp_path / "source", [{name: x} for name, x in tensors.items()]), target, "nvfp4")
    checkpoint.dequantize(target, tmp_path / "back")
    stored, every_scale = load(target), torch.arange(1, 127, dtype=torch.uint8).view(FP8).float()
    assert [stored[f"{name}_global_scale"].tolist() for name in tensors] == [[64], [64], [512]]
    for name, x in tensors.items():
        scales = stored[f"{name}_scale"].float() / stored[f"{name}_global_scale"]
        values = unpacked(stored[f"{name}_packed"]) * spread(scales, (1, 16), x.shape)
        assert torch.equal(load(tmp_path / "back")[name].float(), values)
        assert torch.equal(nn.fake_quantize(x, "nvfp4").float(), values)
        grids = every_scale[:, None] * E2M1[:8] / stored[f"{name}_global_scale"]
        importance = quant.nvfp4_importance(x).expand_as(x)
        errors = (x.abs().view(-1, 16, 1, 1) - grids).square().amin(-1) * importance.reshape(-1, 16, 1)
        assert ((values - x).square() * importance).sum() <= 1.03 * errors.sum(1).amin(-1).sum()


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(each, marks=pytest.mark.level(2)) for each in (torch.float16, torch.float32))],
)
def test_nvfp4_weighs_the_columns_as_fake_quantize_does(dtype, tmp_path, target, monkeypatch):
    """Some columns have outliers, a third of the weights are zero, and the pieces have more than one task each."""
    monkeypatch.setattr(steps, "PIECE_BYTES", 1100 * 48 * dtype.itemsize)
    x = (torch.randn(2500, 48) * (torch.randn(2500, 48) * torch.rand(48)).exp() * (torch.rand(2500, 48) > 0.3)).to(
        dtype
    )
    checkpoint.quantize(save(tmp_path / "source", {"layers.0.up.weight": x}), target, "nvfp4")
    checkpoint.dequantize(target, tmp_path / "back", dtype)
    assert torch.equal(load(tmp_path / "back")["layers.0.up.weight"], nn.fake_quantize(x, "nvfp4"))


def test_the_mixed_recipe_spends_its_bits_on_the_sensitive_layers(tmp_path, target):
    shapes = {"attn.q_proj": 32, "attn.v_proj": 32, "attn.o_proj": 32, "mlp.up_proj": 256, "mlp.down_proj": 128}
    tensors = {
        f"layers.{layer}.{name}.weight": weight(rows, 128) for layer in range(20) for name, rows in shapes.items()
    }
    report = checkpoint.quantize(save(tmp_path / "source", tensors), target, "nvfp4-mixed")
    stored = load(target)
    in_fp8 = {name: [layer for layer in range(20) if f"layers.{layer}.{name}.weight" in stored] for name in shapes}
    assert in_fp8["attn.q_proj"] == in_fp8["attn.v_proj"] == list(range(20))
    assert (in_fp8["mlp.up_proj"], in_fp8["mlp.down_proj"]) == ([0, 19], [0, 1, 2, 18, 19])
    assert 5.45 < report.bits == 8 * report.target_bytes / sum(x.numel() for x in tensors.values()) <= 5.5
    assert all((error < 0.05) == (name in stored) for name, error in report.errors.items())
    targets = read_json(target / "config.json")["quantization_config"]["config_groups"]["group_1"]["targets"]
    assert "layers.7.attn.qkv_proj" in targets  # or vLLM would take it for any Linear
