"""What a conversion writes."""

import errno
import os
import re
from unittest import mock

import pytest
import torch

from cann_ops_tilelang import checkpoint
from cann_ops_tilelang.checkpoint import steps
from cann_ops_tilelang.quant import reference

from .models import INDEX, SCHEMES, contents, edit_json, layers, load, read_json, save, shard_name, weight

FP4, FP8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def spread(scales, block, shape):
    return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def unpacked(codes):
    codes = codes.view(torch.uint8).long()
    return E2M1[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]


def powers(scales):
    return 2 ** (scales.view(torch.uint8).double() - 127)


@pytest.mark.filterwarnings("ignore:weights have partial blocks")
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


KEPT = [
    *("model.embed_tokens", "embed", "transformer.wte", "tok_emb", "shared", "model.layers.0.engram.embed"),
    *("lm_head", "head", "output", "score", "model.layers.61.shared_head.head", "a_row_for_each_token"),
    *("layers.0.q_norm", "layers.0.ln_1", "layers.0.mlp.gate", "layers.0.mlp.router.layer", "layers.0.attn_hc.fn"),
    *("layers.0.attn.compressor.wgate", "layers.0.attn.indexer.weights_proj", "block.0.layer.1.DenseReluDense.wo"),
]
QUANTIZED = [
    *("layers.0.mlp.gate_proj", "layers.0.attn.wgate", "layers.0.mlp.shared_experts.w1", "layers.0.experts.7.w2"),
    *("layer.0.attention.output.dense", "layers.0.fc1", "layers.0.as_wide_as_the_vocabulary", "projector"),
]


@pytest.mark.filterwarnings("ignore:transformers may not load")
def test_only_linear_layers_are_quantized(tmp_path, target):
    tensors = {
        f"{name}.weight": weight(9 if "_each_" in name or "_as_" in name else 8, 32) for name in KEPT + QUANTIZED
    }
    others = {"layers.0.hc_attn_fn": weight(24, 32), "norm.weight": torch.ones(32), "conv.weight": weight(2, 4, 32)}
    unlisted = {"layers.0.fc1.bias": torch.ones(8), "steps": torch.tensor(3), "none": torch.ones(0)}
    unlisted |= {"odd": torch.ones(3, dtype=torch.bool), "wide": torch.ones(1, dtype=torch.float64)}
    report = checkpoint.quantize(save(tmp_path / "source", tensors | others | unlisted, vocab_size=9), target, "mxfp8")
    assert report.errors.keys() == {f"{name}.weight" for name in QUANTIZED}
    ignored = read_json(target / "config.json")["quantization_config"]["ignore"]
    names, patterns = ignored[: len(report.skipped)], [each[3:] for each in ignored if each.startswith("re:")]
    assert names == report.skipped == sorted([*KEPT, "layers.0.hc_attn_fn", "norm", "conv"])
    assert [name for name in KEPT + QUANTIZED if any(re.match(each, f"moved.{name}") for each in patterns)] == KEPT
    kept = {name: each for name, each in (tensors | others | unlisted).items() if name not in report.errors}
    torch.testing.assert_close({name: load(target)[name] for name in kept}, kept, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("skip", "kept"),
    [("layers.1", [1]), (["layers.1*.up"], [1, 10]), (["*.0.*", "2.up.weight"], [0, 2]), (["lm_head"], [])],
)
def test_skip_matches_whole_parts_of_a_name(skip, kept, tmp_path, target):
    report = checkpoint.quantize(save(tmp_path / "source", layers(11, (8, 32))), target, "mxfp8", skip=skip)
    assert [layer for layer in range(11) if f"layers.{layer}.up" in report.skipped] == kept
    assert len(report.errors) == 11 - len(kept)


def test_what_a_loader_cannot_take_is_pointed_out(tmp_path):
    tensors = {"a.weight": weight(128, 128), "b.weight": weight(128, 80), "mlp.experts.down_proj": weight(2, 8, 32)}
    source = save(tmp_path / "source", tensors)
    stacked = pytest.warns(UserWarning, match="experts that are stacked .* mlp.experts.down_proj")
    with stacked, pytest.warns(UserWarning, match=r"partial blocks of 128 x 128.* b.weight \[128, 80\]") as caught:
        checkpoint.quantize(source, tmp_path / "fp8", "fp8-block")
    assert caught[0].filename == __file__
    experts = pytest.warns(UserWarning, match="expects all routed experts .* mlp.experts.down_proj")
    with experts, pytest.warns(UserWarning, match="no multiple of 32 .* b.weight"):
        report = checkpoint.quantize(source, tmp_path / "mx", "mxfp4", skip="experts")
    assert report.skipped == ["b", "lm_head", "mlp.experts"]
    with pytest.warns(UserWarning, match=r"with dtype=torch.bfloat16: a.weight"):
        checkpoint.quantize(save(tmp_path / "wide", {"a.weight": torch.ones(8, 32)}), tmp_path / "wide mx", "mxfp8")


def test_the_mx_rules_lose_less_than_the_ocp_rule(tmp_path):
    x = torch.randn(256, 256).bfloat16()
    source = save(tmp_path / "source", {"up.weight": x})
    for scheme, element in (("mxfp8", FP8), ("mxfp4", FP4)):
        ocp = reference.dynamic_mx_dequant(*reference.dynamic_mx_quant(x, dst_type=element), src_type=element)
        (error,) = checkpoint.quantize(source, tmp_path / scheme, scheme).errors.values()
        assert error < (ocp - x).float().norm() / x.float().norm()


def test_other_files_are_copied_but_other_weights_are_not(source, target, tmp_path):
    copied = ["tokenizer.json", ".gitattributes", "training_args.bin", "inference/model.py"]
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
