"""What is quantized in a model that transformers does not have, and in which blocks."""

import re

import pytest
import torch

from cann_ops_tilelang import checkpoint

from .models import layers, load, read_json, save, weight

REMOTE = {"auto_map": {"AutoModel": "code.Model"}}


def quantized(report):
    return {name.removesuffix(".weight") for name in report.errors}


def model(folder, shapes, **config):
    return save(folder / "source", {f"{name}.weight": weight(*shape) for name, shape in shapes.items()}, **config)


KEPT = [
    *("model.embed_tokens", "embed", "transformer.wte", "tok_emb", "shared", "model.layers.0.engram.embed"),
    *("lm_head", "head", "output", "score", "model.layers.61.shared_head.head", "a_row_for_each_token"),
    *("layers.0.q_norm", "layers.0.ln_1", "layers.0.mlp.gate", "layers.0.mlp.router.layer", "layers.0.attn_hc.fn"),
    *("layers.0.attn.compressor.wgate", "layers.0.attn.indexer.weights_proj", "block.0.layer.1.DenseReluDense.wo"),
    *("layers.0.a_row_for_each_word", "layers.0.mixer.dt_proj", "layers.61.eh_proj", "mtp.fc", "mtp.0.h_proj"),
    *("projector", "mlp1.1", "vision_tower.layers.0.fc1", "visual.blocks.0.attn.qkv", "audio_tower.layers.0.fc1"),
]
QUANTIZED = [
    *("layers.0.mlp.gate_proj", "layers.0.attn.wgate", "layers.0.mlp.shared_experts.w1", "layers.0.experts.7.w2"),
    *("layer.0.attention.output.dense", "layers.0.fc1", "layers.0.as_wide_as_the_vocabulary_proj"),
]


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


@pytest.mark.parametrize(
    ("skip", "kept"),
    [
        ("k_proj", ["attn.q_proj", "attn.k_proj", "attn.v_proj"]),
        ("mlp.up_proj", ["mlp.gate_proj", "mlp.up_proj"]),
        ("kv_a_proj_with_mqa", ["attn.q_a_proj", "attn.kv_a_proj_with_mqa"]),
        ("experts.1.w2", ["moe.experts.0.w1", "moe.experts.1.w2"]),
        ("o_proj", ["attn.o_proj"]),
    ],
)
def test_what_loaders_fuse_is_skipped_whole(skip, kept, tmp_path, target):
    names = [f"attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_a_proj", "kv_a_proj_with_mqa")]
    names += ["mlp.gate_proj", "mlp.up_proj", "moe.experts.0.w1", "moe.experts.1.w2"]
    source = model(tmp_path, {f"layers.0.{name}": (8, 32) for name in names})
    report = checkpoint.quantize(source, target, "mxfp8", skip=skip)
    assert quantized(report) == {f"layers.0.{name}" for name in names if name not in kept}


@pytest.mark.parametrize(
    ("shapes", "block", "kept"),
    [
        ([(256, 128), (128, 128)], 128, []),
        ([(256, 128), (96, 128)], 32, []),
        ([(2048, 1024), (96, 128)], 128, [1]),  # a small weight does not decide
        ([(256, 128), (100, 128)], 128, [1]),  # nor one that no block divides
    ],
)
def test_the_default_block_divides_the_weights(shapes, block, kept, tmp_path, target):
    source = model(tmp_path, {f"layers.{number}.up": shape for number, shape in enumerate(shapes)}, **REMOTE)
    report = checkpoint.quantize(source, target, "fp8-block")
    assert read_json(target / "config.json")["quantization_config"]["weight_block_size"] == [block, block]
    assert report.skipped == [*(f"layers.{number}.up" for number in kept), "lm_head"]
    assert any("do not divide them: layers.1.up.weight" in note for note in report.notes) == bool(kept)


def test_a_block_that_leaves_partial_ones_is_refused_with_one_that_does_not(tmp_path, target):
    source = model(tmp_path, {"layers.0.up": (192, 576)}, **REMOTE)
    message = r"128 do not divide layers.0.up.weight \[192, 576\].* converts with --scheme fp8-block --block 64, or"
    with pytest.raises(ValueError, match=message):
        checkpoint.quantize(source, target, "fp8-block", block=128)
    assert not target.exists()


def test_remote_code_is_not_run_and_only_its_projections_are_quantized(tmp_path, target):
    shapes = {f"layers.0.{name}": (32, 32) for name in ("attn.W_pack", "mlp.up_proj", "memory", "mlp.dense_h_to_4h")}
    source = model(tmp_path, shapes, **REMOTE)
    (source / "code.py").write_text("raise SystemExit")
    assert quantized(checkpoint.quantize(source, target, "mxfp8")) == shapes.keys() - {"layers.0.memory"}


def test_without_transformers_a_model_whose_names_mislead_is_refused(tmp_path, target, monkeypatch):
    monkeypatch.setattr("cann_ops_tilelang.checkpoint.selection._has_transformers", lambda: False)
    source = model(tmp_path, {"layers.0.attn.wo_b": (128, 128)}, model_type="deepseek_v4")
    with pytest.raises(ValueError, match=r"pip install 'transformers>=5\.27'.* converts with --scheme fp8-block"):
        checkpoint.quantize(source, target, "mxfp4")
    assert checkpoint.quantize(source, target, "deepseek-v4").converted == 1


def test_a_bias_shows_that_weights_are_transposed(tmp_path, target):
    source = save(tmp_path / "source", {"h.0.c_attn.weight": weight(32, 96), "h.0.c_attn.bias": torch.ones(96)})
    with pytest.raises(ValueError, match="whose weights are transposed"):
        checkpoint.quantize(source, target, "mxfp8")


def test_no_entry_of_the_list_skips_a_quantized_layer(tmp_path, target):
    """transformers skips every module whose name ends with an entry."""
    report = checkpoint.quantize(
        model(tmp_path, {"proj": (128, 128), "layers.0.o_proj": (128, 128)}), target, "fp8-block"
    )
    assert report.skipped == ["^proj$", "lm_head"]


def test_stacks_and_ragged_rows_stay_and_are_reported(tmp_path, target):
    tensors = {"a.weight": weight(8, 128), "b.weight": weight(8, 64 + 16), "mlp.experts.down_proj": weight(3, 8, 16)}
    report = checkpoint.quantize(save(tmp_path / "source", tensors), target, "mxfp4")
    assert quantized(report) == {"a"}
    assert {"b", "mlp.experts", "mlp.experts.0.gate_proj"} < set(report.skipped)
    assert [(note[:5], note.split()[-1]) for note in report.notes[1:]] == [
        ("18.8%", "mlp.experts.down_proj"),
        ("31.2%", "b.weight"),
    ]
