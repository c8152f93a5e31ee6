"""Our checkpoints in transformers, and those of compressed-tensors in ours."""

import math
from pathlib import Path

import pytest
import torch

from cann_ops_tilelang import checkpoint

from .models import SCHEMES, load, save

transformers = pytest.importorskip("transformers", minversion="5.8.1")
pytest.importorskip("accelerate")
pytest.importorskip("compressed_tensors")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}


def small_llama():
    config = transformers.LlamaConfig(vocab_size=99, tie_word_embeddings=True, initializer_range=0.2, **SIZES)
    return transformers.LlamaForCausalLM(config).bfloat16()


def loaded(folder, kind=transformers.AutoModelForCausalLM):
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


@torch.no_grad()
def loss(folder, ids):
    model = loaded(folder)
    return sum(float(model(row[None], labels=row[None]).loss) for row in ids) / len(ids)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_loads_each_scheme_to_the_values_that_we_dequantize(scheme, tmp_path, target):
    small_llama().save_pretrained(tmp_path / "source", max_shard_size="50KB")
    checkpoint.quantize(tmp_path / "source", target, scheme, skip="layers.0.*.o_proj")
    checkpoint.dequantize(target, tmp_path / "back")
    ids = torch.randint(99, (1, 30))
    plain, quantized, back = (loss(folder, ids) for folder in (tmp_path / "source", target, tmp_path / "back"))
    assert quantized == back != plain
    assert quantized == pytest.approx(plain, 0.1)


def llava():
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SIZES)
    config = transformers.LlavaConfig(vision_config=vision, text_config=small_llama().config, image_token_index=98)
    return transformers.LlavaForConditionalGeneration(config)


def mixtral():
    config = transformers.MixtralConfig(vocab_size=99, num_key_value_heads=2, num_local_experts=2, **SIZES)
    return transformers.MixtralForCausalLM(config)


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=99, **SIZES))


@pytest.mark.level(1)
@pytest.mark.parametrize(
    ("build", "scheme", "skip"),
    [
        *((llava, scheme, ()) for scheme in SCHEMES),
        *((bert, scheme, ()) for scheme in SCHEMES),
        *((mixtral, "fp8-block", ()), (mixtral, "fp8-block", "experts"), (mixtral, "mxfp4", ())),
    ],
)
@torch.no_grad()
def test_models_whose_modules_are_renamed_tied_or_joined_as_they_load(build, scheme, skip, tmp_path, target):
    model, ids = build().bfloat16(), torch.randint(98, (1, 9))
    model.save_pretrained(tmp_path / "source")
    report = checkpoint.quantize(tmp_path / "source", target, scheme, skip=skip)
    assert not [name for name in report.errors if "vision" in name or "projector" in name]
    checkpoint.dequantize(target, tmp_path / "back")
    quantized, back = (loaded(folder, type(model))(ids).logits for folder in (target, tmp_path / "back"))
    torch.testing.assert_close(quantized, back)


@pytest.mark.parametrize("preset", ["MXFP8A16", "MXFP4A16", "MXFP4", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4"])
def test_we_read_what_compressed_tensors_wrote_to_its_own_values(preset, tmp_path, target):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model, source = small_llama().requires_grad_(False), tmp_path / "source"
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
    for layer in layers.values():
        extremes = layer.weight.view(*layer.weight_scale.shape, -1).aminmax(dim=-1)  # a block is all of such a weight
        if (second := getattr(layer, "weight_global_scale", None)) is not None:
            second.copy_(quantization.utils.generate_gparam(*layer.weight.aminmax()))
        scales, _ = quantization.utils.calculate_qparams(*extremes, layer.quantization_scheme.weights, second)
        layer.weight_scale.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(source)
    compressor.update_config(source)
    compressor.decompress_model(model)

    assert checkpoint.dequantize(source, target).converted == len(layers) == 14
    assert not [name for name in load(target) if not name.endswith(".weight")]
    for name, layer in layers.items():
        assert torch.equal(load(target)[f"{name}.weight"], layer.weight)
    assert not hasattr(loaded(target).config, "quantization_config")


@pytest.mark.level(1)
def test_we_read_gpt_oss_as_transformers_does(tmp_path, target):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = torch.randint(256, (2, 64, 3, 16)).byte(), torch.randint(118, 130, (2, 64, 3)).byte()
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    checkpoint.dequantize(save(tmp_path / "source", tensors, quantization_config={"quant_method": "mxfp4"}), target)
    assert torch.equal(load(target)["experts.down_proj"], convert_moe_packed_tensors(blocks, scales))


@pytest.mark.sweep
def test_the_perplexity_of_a_real_model(python, capsys):
    pytest.importorskip("torchao")
    result = python(Path(__file__).parents[2] / "benchmarks" / "checkpoint_quality.py")
    with capsys.disabled():
        print(f"\n{result.stdout}")
    assert result.returncode == 0, result.stderr
    rises = {
        line.split()[0]: [float(word[:-1]) for word in line.split() if word[-1] == "%"]
        for line in result.stdout.splitlines()
    }
    for scheme, limit in {"fp8-block": 3, "mxfp8": 3, "nvfp4-mixed": 8, "mxfp4": 50}.items():
        assert max(rises[scheme]) <= limit
    for own, peer in zip(rises["nvfp4"], rises["torchao's"], strict=True):
        assert math.log1p(own / 100) <= 0.85 * math.log1p(peer / 100)
