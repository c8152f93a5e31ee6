"""Models of transformers whose weights stay quantized."""

import copy
import functools
import json
import pickle
import shutil
import warnings

import pytest
import torch

from cann_ops_tilelang import checkpoint, nn

from ..checkpoint import models
from .other_writers import FOREIGN, foreign, rewritten

transformers = pytest.importorskip("transformers", minversion="5.27")

from cann_ops_tilelang.integrations.transformers import load, loading, patch, quantizer  # noqa: E402

from ..checkpoint import architectures  # noqa: E402

IDS = torch.arange(3, 99, 8)[None]
FP8, FP32 = torch.float8_e4m3fn, torch.float32
Q, EXPERT = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.experts.2.up_proj"
LEVEL_1, LEVEL_2 = pytest.mark.level(1), pytest.mark.level(2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the folder of a tiny model, plain or converted. Tests must not change it."""

    @functools.cache
    def saved(kind, scheme=None):
        folder = tmp_path_factory.mktemp(kind) / "model"
        if scheme:
            checkpoint.quantize(saved(kind), folder, scheme)
        else:
            more = {"tie_word_embeddings": True, "attention_bias": True} if kind == "llama" else {}
            architectures.tiny(kind, **more).bfloat16().save_pretrained(folder, max_shard_size="200KB")
        return folder

    return saved


@pytest.fixture(autouse=True)
def _nothing_is_dequantized():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*held dequantized")
        yield


def dequantized(folder, target, **options):
    checkpoint.dequantize(folder, target, "fp32")
    kind = getattr(transformers, models.read_json(target / "config.json")["architectures"][0])
    return kind.from_pretrained(target, dtype=FP32, experts_implementation="eager", **options)


@torch.no_grad()
def assert_same_logits(model, expected, tolerance=2e-4):
    logits = [each(IDS, use_cache=False).logits.float() for each in (model, expected)]
    assert (logits[0] - logits[1]).norm() / logits[1].norm() <= tolerance


def described(tensors):
    return {
        name: (each.dtype, each.shape, each.flatten().view(torch.uint8).numpy().tobytes())
        for name, each in tensors.items()
    }


def assert_saves_what_it_read(model, folder, target):
    """Plain tensors have the model's dtype."""
    model.save_pretrained(target)
    found, expected = models.load(target), models.load(folder)
    plain = {name: found[name].to(each.dtype) for name, each in expected.items() if each.dtype == torch.bfloat16}
    assert described(found | plain) == described(expected)
    accounts = (models.read_json(each / "config.json")["quantization_config"] for each in (target, folder))
    assert next(accounts) == next(accounts)


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        *(("llama", "nvfp4"), ("qwen3_moe", "fp8-block"), ("deepseek_v4", "fp8-block")),
        # Each further format has its own kernels, which take seconds to build.
        *(pytest.param("llama", scheme, marks=LEVEL_2) for scheme in ("fp8-block", "mxfp8", "mxfp4", "nvfp4-mixed")),
        *(pytest.param("qwen3_moe", scheme, marks=LEVEL_2) for scheme in ("mxfp8", "mxfp4", "nvfp4-mixed")),
        *(pytest.param("deepseek_v4", scheme, marks=LEVEL_2) for scheme in ("deepseek-v4", "mxfp8", "nvfp4")),
    ],
)
def test_a_model_equals_its_dequantized_copy_however_it_is_loaded(kind, scheme, saved, tmp_path):
    folder = saved(kind, scheme)
    model, info = load(folder, dtype=FP32, output_loading_info=True)
    assert not any(info.values())
    kinds = {type(module) for module in model.modules()}
    assert nn.QuantizedLinear in kinds
    assert (nn.QuantizedExperts in kinds) == (kind != "llama")
    expected = dequantized(folder, tmp_path / "plain")
    assert_same_logits(model, expected)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (kind == "llama")
    assert_saves_what_it_read(model, folder, tmp_path / "again")
    assert_saves_what_it_read(load(saved(kind), scheme=scheme), folder, tmp_path / "converted")
    assert_same_logits(patch(copy.deepcopy(model)), expected)
    torch.testing.assert_close(model.dequantize().state_dict(), expected.state_dict())
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("scheme", [pytest.param("fp8-block", marks=LEVEL_1), pytest.param("mxfp4", marks=LEVEL_2)])
def test_a_saved_model_loads_here_and_in_plain_transformers(scheme, saved, tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("compressed_tensors")
    model = pickle.loads(pickle.dumps(load(saved("qwen3_moe"), scheme=scheme)))
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_same_logits(load(tmp_path), model, 0)
    with torch.no_grad():  # one token takes another way through the head
        x = torch.randn(1, 1, 64).bfloat16()
        torch.testing.assert_close(model.lm_head(x), torch.nn.functional.linear(x, model.lm_head.weight))
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert_same_logits(theirs, model.dequantize(), 0.02)


def test_a_padded_batch_generates_what_each_prompt_does(saved, tmp_path):
    folder = saved("qwen3_moe", "fp8-block")
    model, expected = load(folder, dtype=FP32), dequantized(folder, tmp_path)
    ids, mask = torch.tensor([[1, 1, 7, 8], [9, 10, 11, 12]]), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    batch = model.generate(ids, attention_mask=mask, **options)
    assert torch.equal(batch, expected.generate(ids, attention_mask=mask, **options))
    assert torch.equal(batch[:1, 2:], model.generate(ids[:1, 2:], **options))


@pytest.mark.parametrize(
    ("kind", "scheme", "backend"),
    [
        pytest.param("qwen3_moe", "fp8-block", "eager", marks=LEVEL_1),
        pytest.param("qwen3_moe", "nvfp4", "inductor", marks=LEVEL_2),
        pytest.param("deepseek_v4", "deepseek-v4", "aot_eager", marks=LEVEL_2),
    ],
)
def test_it_compiles(kind, scheme, backend, saved):
    model = load(saved(kind, scheme), dtype=FP32)
    assert_same_logits(torch.compile(model, backend=backend, fullgraph=kind != "deepseek_v4"), model)


@LEVEL_1
def test_lora_trains_as_on_the_dequantized_copy_and_merges_only_into_that(saved, tmp_path):
    peft = pytest.importorskip("peft")
    folder = saved("qwen3_moe", "fp8-block")

    def trained(base):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"]))
        optimizer, losses = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(model(IDS, labels=IDS).loss)
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0]
        return model

    model, expected = trained(load(folder, dtype=FP32)), trained(dequantized(folder, tmp_path / "plain"))
    assert_same_logits(model, expected)
    model.save_pretrained(tmp_path / "adapter")
    again = load(folder, dtype=FP32)
    again.load_adapter(str(tmp_path / "adapter"))
    assert_same_logits(again, expected)
    again.save_pretrained(tmp_path / "again")
    assert models.load(tmp_path / "again").keys() == models.load(tmp_path / "adapter").keys()
    for is_safe in (False, True):
        with pytest.raises(RuntimeError, match=r"no adapter can be merged .* dequantize the model first"):
            model.merge_and_unload(safe_merge=is_safe)
    model.dequantize()
    assert_same_logits(model.merge_and_unload(), expected)


@pytest.mark.parametrize(
    "name", ["modelopt", "compressed", *(pytest.param(name, marks=LEVEL_2) for name in ("tensor", "row", "partial"))]
)
def test_the_formats_of_other_writers(name, saved, tmp_path):
    folder = foreign(saved("qwen3_moe"), tmp_path / "source", name)
    model = load(folder, dtype=FP32)
    assert_same_logits(model, dequantized(folder, tmp_path / "plain"))
    assert_saves_what_it_read(model, folder, tmp_path / "again")


@LEVEL_2
def test_gpt_oss_keeps_its_interleaved_gate_and_its_biases(saved, tmp_path):
    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
            experts, columns, rows = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16)).byte()
            tensors[f"{name}_scales"] = torch.randint(122, 127, (experts, rows, columns // 32)).byte()

    folder = rewritten(saved("gpt_oss"), tmp_path / "source", change, quantization_config={"quant_method": "mxfp4"})
    model, expected = load(folder, dtype=FP32), dequantized(folder, tmp_path / "plain")
    assert_same_logits(pickle.loads(pickle.dumps(model)), expected)
    assert_saves_what_it_read(model, folder, tmp_path / "again")
    # Those values are exact in MXFP4, so they can be quantized again.
    for layer in expected.model.layers:
        layer.mlp.experts = nn.QuantizedExperts.from_experts(layer.mlp.experts, "mxfp4")
    assert_same_logits(model, expected)


@LEVEL_2
def test_a_weight_that_is_used_without_calling_its_layer(saved, tmp_path):
    folder = foreign(saved("mamba"), tmp_path / "source", "row")
    model = load(folder, dtype=FP32)
    assert isinstance(model.backbone.layers[0].mixer.dt_proj, nn.QuantizedLinear)
    assert_same_logits(model, dequantized(folder, tmp_path / "plain"))


def test_what_cannot_stay_quantized_is_named_and_saved_while_it_is_unchanged(saved, tmp_path):
    folder = foreign(saved("llama"), tmp_path / "source", "compressed", ("q_proj.weight", "embed_tokens.weight"))
    with pytest.warns(UserWarning, match=r"model\.embed_tokens\.weight is held dequantized, since"):
        model = load(folder, dtype=FP32)
    assert_same_logits(model, dequantized(folder, tmp_path / "plain"))
    assert_saves_what_it_read(model, folder, tmp_path / "again")
    model.lm_head.weight.data += 1
    with pytest.raises(ValueError, match=r"embed_tokens\.weight is held dequantized and no longer equals"):
        model.save_pretrained(tmp_path / "changed")


def replacing(**tensors):
    return lambda stored: stored.update(tensors)


def removing(start):
    return lambda stored: [stored.pop(name) for name in list(stored) if name.startswith(start)]


def shortened(stem):
    return lambda stored: stored.update(
        {name: each[: len(each) * 2 // 3 or 1].clone() for name, each in stored.items() if name.startswith(stem)}
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (shortened(EXPERT), rf"{EXPERT}.weight in .* shape \[64, 64\], but .* needs \[96, 64\]"),
        (shortened("model.norm"), r"model.norm.weight in .* shape \[42\], but .* needs \[64\]"),
        (replacing(**{f"{Q}.weight_scale_inv": torch.ones(1, 2)}), f"{Q}.weight_scale_inv in .* contradicts"),
        (replacing(**{f"{Q}.weight_scale_inv": torch.ones(2, 2) / 0}), f"{Q}.weight_scale_inv in .* not finite"),
        (removing(f"{Q}.weight_scale_inv"), f"{Q}.weight in .* has no scale"),
        (removing(Q), f"missing the model's {Q}.weight"),
        (removing(EXPERT), f"{EXPERT}.weight is missing"),
        (removing("model.norm"), "missing the model's model.norm.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(change, message, saved, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(rewritten(saved("qwen3_moe", "fp8-block"), tmp_path / "source", change))


def test_a_truncated_shard_is_named_with_its_tensor(saved, tmp_path):
    shard = max(shutil.copytree(saved("llama", "nvfp4"), tmp_path / "source").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=rf"{shard.name} is truncated.* ends inside model\.layers"):
        load(shard.parent)


def test_the_keywords_of_from_pretrained(saved, tmp_path, monkeypatch):
    folder = shutil.copytree(saved("llama"), tmp_path / "inner")
    transformers.GenerationConfig(max_new_tokens=17).save_pretrained(folder)
    asked = {}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **options: asked.update(options) or tmp_path)
    options = {"revision": "v2", "subfolder": "inner", "attn_implementation": "eager", "device_map": "cpu"}
    with torch.inference_mode():
        model = load("owner/model", scheme="mxfp4", skip="o_proj", dtype="float16", rms_norm_eps=0.5, **options)
    assert (asked["revision"], asked["allow_patterns"]) == ("v2", ["inner/*"])
    assert (model.name_or_path, model.dtype, model.training) == ("owner/model", torch.float16, False)
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)
    assert model.generation_config.max_new_tokens == 17
    attention = model.float().model.layers[0].self_attn
    assert (type(attention.q_proj), type(attention.o_proj)) == (nn.QuantizedLinear, torch.nn.Linear)
    assert_same_logits(load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder), 0)


@pytest.mark.parametrize(
    ("device_map", "accelerator", "expected"),
    [
        *((None, "cuda", "cpu"), ("auto", "cuda", "cuda"), ("auto", "mps", "cpu"), ("auto", None, "cpu")),
        *(("cpu", "cuda", "cpu"), ({"": "cuda:1"}, "cuda", "cuda:1"), (torch.device("cuda"), "cuda", "cuda")),
        *(("cuda", None, None), ("mps", "mps", None), ({"model": "cuda:0", "lm_head": "cuda:1"}, "cuda", None)),
    ],
)
def test_a_device_map_names_one_device_that_has_kernels(device_map, accelerator, expected, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator and torch.device(accelerator))
    if expected:
        assert loading._chosen_device(device_map) == torch.device(expected)
    else:
        with pytest.raises(ValueError, match="runs on one device"):
            loading._chosen_device(device_map)


def test_each_quantized_weight_leaves_the_host_before_the_next_is_read(saved, monkeypatch):
    """The meta device stands in for a GPU."""
    filled, fill = [], quantizer._Job._fill

    def watched(job, module, weight, advance):
        assert all(each.codes.is_meta for each in filled)
        fill(job, module, weight, advance)
        filled.append(weight)

    monkeypatch.setattr(quantizer._Job, "_fill", watched)
    monkeypatch.setattr(loading, "_chosen_device", torch.device)
    model = load(saved("qwen3_moe", "fp8-block"), device_map="meta")
    assert len(filled) > 8
    assert all(each.is_meta for each in (*model.parameters(), *model.buffers()))


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class Own(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    folder = rewritten(saved("llama", "nvfp4"), tmp_path / "source", len, model_type="own", auto_map=classes)
    (folder / "own.py").write_text(REMOTE_CODE)
    with pytest.raises(ValueError, match="trust_remote_code"):
        load(folder)
    model = load(folder, trust_remote_code=True, dtype=FP32)
    assert type(model).__name__ == "Own"
    assert_same_logits(model, load(saved("llama", "nvfp4"), dtype=FP32), 0)


def test_modelopts_own_file_a_config_object_and_a_key_mapping(saved, tmp_path):
    def rename(tensors):
        tensors |= {name.replace(".mlp.", ".ffn."): tensors.pop(name) for name in list(tensors)}

    source = foreign(saved("llama"), tmp_path / "source", "modelopt")
    folder = rewritten(source, tmp_path / "renamed", rename, quantization_config=None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    options = {"key_mapping": {r"\.ffn\.": ".mlp."}, "dtype": FP32}
    load(folder, config=transformers.AutoConfig.from_pretrained(source), **options).save_pretrained(tmp_path / "again")
    assert_same_logits(load(tmp_path / "again", **options), load(source, dtype=FP32), 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device_map": "mps"}, ValueError, "cannot honour device_map"),
        ({"device_map": "balanced"}, ValueError, "runs on one device"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, ValueError, "runs on one device"),
        ({"variant": "fp16"}, ValueError, "cannot honour variant"),
        ({"quantization_config": {"quant_method": "fp8"}}, ValueError, "cannot honour quantization_config"),
        ({"block": 64}, ValueError, "options of a scheme"),
        ({"dtype": torch.int8}, ValueError, "dtype must be"),
        ({"shceme": "mxfp4"}, TypeError, "shceme"),
    ],
)
def test_a_keyword_that_cannot_be_honoured_is_refused(options, error, message, saved):
    with pytest.raises(error, match=message):
        load(saved("llama"), **options)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", sorted(architectures.CAUSAL))
def test_no_architecture_loads_wrongly(kind, tmp_path):
    """Other writers quantize more than the converter does, so here every matrix of every layer is FP8."""
    warnings.simplefilter("ignore")
    if kind == "gemma3n":
        pytest.importorskip("timm")  # for its vision tower
    model = architectures.tiny(kind)
    model.save_pretrained(tmp_path / "source")
    convert, account = FOREIGN["row"]

    def change(tensors):
        for name, weight in list(tensors.items()):
            if name.endswith(".weight") and weight.ndim == 2 and any(map(str.isdigit, name.split("."))):
                tensors |= {name.removesuffix("weight") + key: each for key, each in convert(weight).items()}
            elif name.endswith("_proj") and weight.ndim == 3:
                scales = weight.abs().amax(2, keepdim=True) / 400
                tensors |= {name: (weight / scales).to(FP8), f"{name}_scale": scales}

    folder = rewritten(tmp_path / "source", tmp_path / "fp8", change, quantization_config=account)
    checkpoint.dequantize(folder, tmp_path / "plain", "fp32")
    ours = type("Loader", (), {"from_pretrained": load})
    if kind == "rwkv":  # its forward divides some weights in place
        with pytest.raises(RuntimeError, match="a quantized weight cannot be changed"):
            architectures.run(ours, folder)
        return
    (_, complaints, expected), (_, own, logits) = (
        architectures.run(*each) for each in ((type(model), tmp_path / "plain"), (ours, folder))
    )
    assert own == complaints
    assert (logits - expected).nan_to_num(0).norm() <= 1e-3 * expected.nan_to_num(0, 0, 0).norm() > 0
