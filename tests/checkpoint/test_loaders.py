"""Our checkpoints in transformers, and those of compressed-tensors in ours."""

import math
from pydoc_data.topics import topics

import pytest
import torch

from cann_ops_tilelang import checkpoint
from cann_ops_tilelang.checkpoint import steps

from .models import SCHEMES, load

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
    checkpoint.quantize(tmp_path / "source", target, scheme, block=32, skip="layers.0.*.o_proj")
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
        *((llava, scheme, "vision_tower") for scheme in SCHEMES),
        *((bert, scheme, ()) for scheme in SCHEMES),
        *((mixtral, "fp8-block", ()), (mixtral, "fp8-block", "experts"), (mixtral, "mxfp4", ())),
    ],
)
@torch.no_grad()
def test_models_whose_modules_are_renamed_tied_or_joined_as_they_load(build, scheme, skip, tmp_path, target):
    model, ids = build().bfloat16(), torch.randint(98, (1, 9))
    model.save_pretrained(tmp_path / "source")
    checkpoint.quantize(tmp_path / "source", target, scheme, block=32, skip=skip)
    checkpoint.dequantize(target, tmp_path / "back")
    quantized, back = (loaded(folder, type(model))(ids).logits for folder in (target, tmp_path / "back"))
    torch.testing.assert_close(quantized, back)


@pytest.mark.parametrize("preset", ["MXFP8A16", "MXFP4A16", "MXFP4"])
def test_we_read_what_compressed_tensors_wrote_to_its_own_values(preset, tmp_path, target):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model, source = small_llama().requires_grad_(False), tmp_path / "source"
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
    for layer in layers.values():
        extremes = layer.weight.unflatten(1, (-1, 32)).aminmax(dim=-1)
        layer.weight_scale.copy_(quantization.utils.calculate_qparams(*extremes, layer.quantization_scheme.weights)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(source)
    compressor.update_config(source)
    compressor.decompress_model(model)

    assert checkpoint.dequantize(source, target).converted == len(layers) == 14
    for name, layer in layers.items():
        assert torch.equal(load(target)[f"{name}.weight"], layer.weight)
    assert not hasattr(loaded(target).config, "quantization_config")


@pytest.mark.sweep
def test_the_perplexity_of_a_real_model(tmp_path, capsys, monkeypatch):
    """SmolLM2-135M-Instruct, by Hugging Face, on the first 8 x 512 tokens of the help that comes with Python."""
    monkeypatch.setattr(steps, "PIECE_BYTES", 1 << 20)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for scheme in SCHEMES:
        checkpoint.quantize(name, tmp_path / scheme, scheme, block=32)
        checkpoint.dequantize(tmp_path / scheme, tmp_path / f"{scheme} back")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "mxfp4")
    ids = tokenizer("".join(topics.values())[:30000], return_tensors="pt").input_ids[0, :4096].view(8, 512)
    losses = {"bf16": loss(name, ids)} | {scheme: loss(tmp_path / scheme, ids) for scheme in SCHEMES}
    with capsys.disabled():
        print("\nPerplexity:", {key: round(math.exp(value), 3) for key, value in losses.items()})
    for scheme in SCHEMES:
        assert loss(tmp_path / f"{scheme} back", ids) == losses[scheme]
        assert losses[scheme] < losses["bf16"] + (0.5 if scheme == "mxfp4" else 0.03)
