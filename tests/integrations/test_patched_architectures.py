"""Each other architecture computes the same, patched and plain."""

import copy
import inspect
from functools import partial

import pytest
import torch

from cann_ops_tilelang.evaluation.compare import diff

from ..gradients import assert_all_close
from .twins import assert_same_step, operator_calls, step, tokens, transformers, twins

from ..checkpoint import architectures  # isort: skip
from cann_ops_tilelang.integrations.transformers import report, survey  # isort: skip
from cann_ops_tilelang.integrations.transformers.parts import products  # isort: skip

pytestmark = pytest.mark.level(1)

_MIXTURE = {"moe_topk_gate", "grouped_linear", "swiglu_forward"}
_DENSE = {"rope", "norm_forward_without_residual", "swiglu_forward", "cross_entropy_forward"}
_GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "head_dim": 32}
_NGRAMS = {"ple_layer_ids": [2], "ngram_vocab_size_base": 97, "ple_embed_dim": 64, "eos_token_id": 1}

# The options of each model, and operators that its step must call.
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, _DENSE),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}, _DENSE | _MIXTURE),
    "qwen3_moe, not normalized": ("qwen3_moe", {"norm_topk_prob": False}, _DENSE | {"grouped_linear"}),
    "deepseek_v3": ("deepseek_v3", _GROUPS, _DENSE | _MIXTURE),
    "deepseek_v3, halves": ("deepseek_v3", {"rope_interleave": False}, _DENSE | _MIXTURE),
    "glm5_next": ("glm5_next", {}, {"mhc_pre", "mhc_post"} | _MIXTURE),
    "hy_v4": ("hy_v4", {"swiglu_limit": 0.9}, {"mhc_pre", "mhc_post", "mhc_head"} | _MIXTURE),
    "qwen4_exp": ("qwen4_exp_text", _NGRAMS, {"engram_gate_fwd"} | _MIXTURE),
    "qwen4_moe": ("qwen4_moe_text", _NGRAMS, {"engram_gate_fwd"} | _MIXTURE),
}
each_model = pytest.mark.parametrize("name", MODELS)
LEFT_PADDING = (torch.arange(21) >= torch.tensor([[0], [6]])).long()


def twins_of(name, attention=None):
    kind, options, _ = MODELS[name]
    model_class = transformers.Glm5NextForConditionalGeneration if kind == "glm5_next" else None
    plain = architectures.tiny(kind, model_class, **options)
    if attention:
        plain.set_attn_implementation(attention)
    return twins(plain)


def test_every_architecture_is_tested():
    assert {name.partition(",")[0] for name in MODELS} | {"deepseek_v4"} == set(survey.ARCHITECTURES)


@each_model
def test_a_step_is_the_same_and_uses_the_kernels(name):
    (patched, plain), ids = twins_of(name), tokens(2, 21)
    assert_same_step(patched, plain, ids)
    assert_same_step(patched, plain, ids, attention_mask=LEFT_PADDING, labels=ids.where(LEFT_PADDING > 0, -100))
    assert set(operator_calls(partial(step, patched, ids))) >= MODELS[name][2]
    assert list(report(patched).left) == [("routing", "the weights are not normalized")] * name.endswith("normalized")


@each_model
def test_the_same_tokens_are_generated(name):
    options = {"attention_mask": LEFT_PADDING, "min_new_tokens": 6, "max_new_tokens": 6, "num_beams": 2}
    ids = tokens(2, 21)
    patched, plain = (model.eval().generate(ids, do_sample=False, **options) for model in twins_of(name))
    assert torch.equal(patched, plain)


@each_model
def test_names_and_signatures_stay(name):
    def described(module):
        parameters = inspect.signature(module.forward).parameters.values()
        return type(module).__name__, [(each.name, each.kind, each.default) for each in parameters]

    patched, plain = twins_of(name)
    assert list(map(described, patched.modules())) == list(map(described, plain.modules()))


def test_a_setting_that_changes_after_the_patch_is_heeded():
    models = twins_of("qwen3_moe")
    for model in models:
        model.model.layers[2].mlp.gate.norm_topk_prob = False
    assert_same_step(*models, tokens(2, 21))
    assert report(models[0]).left == {("routing", "the weights are not normalized"): ["model.layers.2.mlp.gate"]}


@pytest.mark.parametrize("name", ["eager_attention_forward", "rotate_half"])
def test_a_function_that_is_replaced_in_transformers_is_heeded(name, monkeypatch):
    def replacement(*arguments, **keywords):
        result = inner(*arguments, **keywords)
        return (result[0] / 2, None) if isinstance(result, tuple) else result / 2

    models, modeling = twins_of("llama", "eager"), transformers.models.llama.modeling_llama
    inner = getattr(modeling, name)
    monkeypatch.setattr(modeling, name, replacement)
    assert_same_step(*models, tokens(2, 21))


@pytest.mark.parametrize(("name", "role"), [("llama", "RoPE and dense attention"), ("qwen4_exp", "n-gram gate")])
def test_a_patched_class_may_be_subclassed(name, role):
    model = twins_of(name)[0]
    patched = type(model.get_submodule(report(model).replaced[role][0]))
    assert type("Own", (patched,), {"forward": print}).forward is print


SDPA_CALLS = {
    "causal": {},
    "not causal": {"is_causal": False},
    "left padding": {"attention_mask": LEFT_PADDING},
    "right padding": {"attention_mask": LEFT_PADDING.flip(1)},
    "packed": {"position_ids": torch.stack([torch.arange(21) % 8, torch.arange(21) % 15])},
    "holes": {"attention_mask": LEFT_PADDING.roll(5, 1)},
    "any mask": {"attention_mask": torch.randn(2, 1, 21, 21, generator=torch.Generator().manual_seed(0))},
}


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("call", SDPA_CALLS)
def test_sdpa_takes_our_kernel_where_each_query_sees_a_span(name, call, monkeypatch):
    monkeypatch.setattr(products, "_TAKES_FP32", True)
    (patched, plain), ids = twins_of(name, "sdpa"), tokens(2, 21)
    assert_same_step(patched, plain, ids, **SDPA_CALLS[call])
    calls = operator_calls(partial(step, patched, ids, **SDPA_CALLS[call]))
    assert calls["span_attention_backward"] == (0 if call in ("holes", "any mask") else 4)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@torch.no_grad()
def test_a_prompt_may_come_in_pieces(kind, monkeypatch):
    monkeypatch.setattr(products, "_TAKES_FP32", True)
    ids = tokens(2, 41)

    def logits(model):
        cache = transformers.StaticCache(model.config, 50) if kind == "static" else transformers.DynamicCache()
        return torch.cat([model.eval()(piece, cache=cache).logits for piece in ids.split([17, 1, 23], 1)], 1)

    assert diff(*map(logits, twins_of("llama", "sdpa"))) < 1e-10


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
@torch.no_grad()
def test_either_model_can_go_on_from_the_others_cache(name):
    (patched, plain), ids = twins_of(name), tokens(2, 21)
    logits = patched.eval()(ids[:, 15:], cache=plain.eval()(ids[:, :15], use_cache=True).cache).logits
    assert diff(logits, plain(ids).logits[:, 15:]) < 1e-10


@pytest.mark.parametrize("uses_autocast", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_in_bf16_a_patched_llama_is_as_near_to_fp32_as_the_plain_one(uses_autocast, attention):
    models, ids = twins_of("llama", attention), tokens(2, 21)
    exact = step(copy.deepcopy(models[1]) if uses_autocast else copy.deepcopy(models[1]).bfloat16().float(), ids)
    for model in models:
        model.forward = torch.autocast("cpu", enabled=uses_autocast)(model.forward)
    patched, plain = (step(model if uses_autocast else model.bfloat16(), ids) for model in models)
    assert {name: each.dtype for name, each in patched.items()} == {name: each.dtype for name, each in plain.items()}
    errors = [sum(diff(each[name], exact[name]) for name in exact) for each in (patched, plain)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_dtypes_run_the_plain_way(dtype):
    patched, plain = (model.to(dtype) for model in twins_of("qwen3_moe"))
    for model in (patched, plain):
        model.set_experts_implementation("eager")
    ids = tokens(2, 21)
    assert_all_close(step(patched, ids), step(plain, ids), 1e-6 if dtype == torch.float16 else 1e-12)
    assert ("experts", f"it has no kernel for {dtype}") in report(patched).left


def test_a_patched_llama_compiles_as_one_graph():
    patched, plain = twins_of("llama", "sdpa")
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(patched, plain, tokens(2, 21))
    assert operator_calls(partial(step, patched, tokens(2, 21)))["rope"] == 16
