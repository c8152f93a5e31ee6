"""The formats that others publish, with the names and shapes that their writers give them."""

import json

import pytest
import torch

from cann_ops_tilelang import checkpoint

from .models import load, powers, read_json, save, spread, unpacked

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
SHAPE = 160, 256


def exponents(*shape):
    return torch.randint(118, 130, shape, dtype=torch.uint8)


def nibbles(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def assert_reads(tensors, account, expected, folder):
    """Nothing else is left, in the tensors or in the config."""
    checkpoint.dequantize(save(folder / "source", tensors, quantization_config=account), folder / "plain")
    torch.testing.assert_close(
        load(folder / "plain"), {name: each.bfloat16() for name, each in expected.items()}, rtol=0, atol=0
    )
    assert read_json(folder / "plain" / "config.json") == {"model_type": "small", "dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("account", "scale", "shape", "block", "companions"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale", (), SHAPE, ["input_scale"]),
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_scale_inv", (), SHAPE, ["activation_scale"]),
        ({"quant_method": "fp8"}, "qscale_weight", (1,), SHAPE, ["qscale_act"]),
        ({"quant_method": "fbgemm_fp8"}, "weight_scale", (160, 1), (1, 256), ["input_scale_ub"]),
        (compressed(strategy="tensor"), "weight_scale", (1,), SHAPE, ["input_scale", "weight_zero_point"]),
        (compressed(strategy="channel"), "weight_scale", (160, 1), (1, 256), []),
        (compressed(strategy="block", block_structure=[128, 128]), "weight_scale", (2, 2), (128, 128), []),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", (), SHAPE, ["input_scale", "k_scale"]),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "weight_scale", (160,), (1, 256), []),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "weight_scale", (2, 1, 2, 1), (128, 128), []),
    ],
)
def test_fp8(account, scale, shape, block, companions, tmp_path):
    codes, scales = torch.randn(SHAPE).to(FP8), torch.rand(shape)
    tensors = {"attn.k_proj.weight": codes, f"attn.k_proj.{scale}": scales, "attn.v_scale": torch.ones(1)}
    tensors |= {f"attn.k_proj.{name}": torch.zeros(1) for name in companions}
    expected = codes.float() * spread(scales.view(-(-160 // block[0]), -1), block, SHAPE)
    assert_reads(tensors, account, {"attn.k_proj.weight": expected}, tmp_path)


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1), (3, 160, 1)])
def test_stacked_experts_with_a_scale_for_each_matrix_or_row(shape, tmp_path):
    codes, scales = torch.randn(3, *SHAPE).to(FP8), torch.rand(shape)
    tensors = {"experts.up": codes, "experts.up_scale_inv": scales, "experts.up_activation_scale": torch.ones(3)}
    account = {"quant_method": "fp8", "weight_block_size": None}
    assert_reads(tensors, account, {"experts.up": codes.float() * scales.view(3, -1, 1)}, tmp_path)


@pytest.mark.parametrize(
    ("account", "scale"),
    [
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "weight_scale_inv"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "weight_scale"),
    ],
)
def test_mxfp8(account, scale, tmp_path):
    codes, scales = torch.randn(SHAPE).to(FP8), exponents(160, 8)
    expected = codes.double() * spread(powers(scales), (1, 32), SHAPE)
    assert_reads({"up.weight": codes, f"up.{scale}": scales}, account, {"up.weight": expected}, tmp_path)


def test_gpt_oss_has_its_plain_experts_transposed(tmp_path):
    blocks, scales, bias = nibbles(2, 160, 3, 16), exponents(2, 160, 3), torch.rand(2, 160).bfloat16()
    tensors = {"experts.up_blocks": blocks, "experts.up_scales": scales, "experts.up_bias": bias}
    expected = (unpacked(blocks) * powers(scales)[..., None]).flatten(2).mT
    assert_reads(tensors, {"quant_method": "mxfp4"}, {"experts.up": expected, "experts.up_bias": bias}, tmp_path)


def nvfp4(module, is_modelopt):
    codes, scales, second = (
        nibbles(160, 128),
        (torch.rand(160, 16) * 448).to(FP8),
        torch.tensor(3e-4 if is_modelopt else 3e3),
    )
    names = (
        ("weight", "weight_scale_2", "input_scale")
        if is_modelopt
        else ("weight_packed", "weight_global_scale", "input_global_scale")
    )
    tensors = dict(
        zip(
            (*names, "weight_scale"),
            (codes, second if is_modelopt else second[None], torch.ones(1), scales),
            strict=True,
        )
    )
    expected = unpacked(codes) * spread(
        scales.float() * second if is_modelopt else scales.float() / second, (1, 16), SHAPE
    )
    return {f"{module}.{name}": each for name, each in tensors.items()}, {f"{module}.weight": expected}


@pytest.mark.parametrize(
    ("account", "is_modelopt"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, True),
        (compressed(num_bits=4, strategy="tensor_group", group_size=16), False),
    ],
)
def test_nvfp4(account, is_modelopt, tmp_path):
    tensors, expected = nvfp4("up", is_modelopt)
    assert_reads(tensors, account, expected, tmp_path)


def test_the_file_of_modelopt_is_read_and_goes_with_its_scheme(tmp_path, target):
    tensors, expected = nvfp4("up", is_modelopt=True)
    source = save(tmp_path / "source", tensors)
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    checkpoint.dequantize(source, target)
    assert torch.equal(load(target)["up.weight"], expected["up.weight"].bfloat16())
    checkpoint.quantize(source, tmp_path / "mx", "mxfp8")
    assert not list(tmp_path.glob("[tm]*/hf_quant_config.json"))


def test_deepseek_v41_mixes_blocks_and_may_have_nvfp4_experts(tmp_path):
    tensors, expected = nvfp4("layers.0.ffn.experts.0.w1", is_modelopt=True)
    for module, codes, block in (
        ("layers.0.attn.wkv", torch.randn(SHAPE).to(FP8), (32, 32)),
        ("layers.0.engram.embed", torch.randn(SHAPE).to(FP8), (1, 32)),
        ("mtp.0.ffn.experts.0.w1", nibbles(160, 128).view(torch.int8), (1, 32)),
    ):
        scales, values = exponents(160 // block[0], 8), codes.float() if codes.dtype == FP8 else unpacked(codes)
        tensors |= {f"{module}.weight": codes, f"{module}.scale": scales.view(E8M0)}
        expected[f"{module}.weight"] = values * spread(powers(scales), block, SHAPE)
    account = {"quant_method": "fp8", "weight_block_size": [32, 32], "expert_dtype": "fp4", "moe_quant_algo": "NVFP4"}
    assert_reads(tensors, account, expected, tmp_path)


def test_a_models_own_scales_stay(tmp_path):
    codes, own = torch.randn(SHAPE).to(FP8), {"attn.q_scale": torch.rand(64).bfloat16()}
    tensors = {"attn.q_proj.weight": codes, "attn.q_proj.weight_scale": torch.ones(())}
    assert_reads(tensors | own, {"quant_method": "fp8"}, {"attn.q_proj.weight": codes} | own, tmp_path)


def test_the_parts_of_a_table_share_one_scale(tmp_path):
    parts = {f"ngram_embedding.shard_{number}.weight": torch.randn(50, 160).to(FP8) for number in range(3)}
    scale = torch.tensor([0.3]).bfloat16()
    expected = {name: codes.float() * scale.float() for name, codes in parts.items()}
    account = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_convert": ["ngram_embedding"]}
    assert_reads(parts | {"ngram_embedding.weight_scale": scale}, account, expected, tmp_path)


@pytest.mark.parametrize(
    ("algorithm", "change", "message"),
    [
        ("NVFP4_AWQ", {}, "the quant_algo 'NVFP4_AWQ'"),
        ("NVFP4", {"up.pre_quant_scale": torch.ones(256)}, "up.pre_quant_scale .* smooths"),
        ("NVFP4", {"up.weight_scale_2": None}, "is NVFP4, but has no scale for the tensor"),
        ("NVFP4", {"up.weight_scale_2": torch.ones(2)}, "one float for each NVFP4 matrix"),
        ("NVFP4", {"up.weight_scale": torch.ones(160, 8).to(FP8)}, r"contradicts.* \[160, 16\] in blocks of 1 x 16"),
        ("NVFP4", {"up.weight_scale": torch.ones(160, 16)}, "F8_E4M3 for NVFP4, got F32"),
    ],
)
def test_what_would_be_misread_is_refused(algorithm, change, message, tmp_path, target):
    tensors = {name: each for name, each in (nvfp4("up", True)[0] | change).items() if each is not None}
    source = save(
        tmp_path / "source", tensors, quantization_config={"quant_method": "modelopt", "quant_algo": algorithm}
    )
    with pytest.raises(ValueError, match=message):
        checkpoint.dequantize(source, target)
    assert not target.exists()
