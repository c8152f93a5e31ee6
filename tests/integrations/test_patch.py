"""What `patch` keeps, leaves and refuses, and undoing it."""

import copy
import functools
import inspect
import pickle
from functools import partial

import pytest
import torch

from .twins import assert_same_step, operator_calls, patch, step, tokens, transformers, twins

from accelerate import cpu_offload, hooks  # isort: skip
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling  # isort: skip

from cann_ops_tilelang.integrations.transformers import report, survey, unpatch  # isort: skip

LEVEL_1 = pytest.mark.level(1)
LAYER = "model.layers.1."


def classes(model):
    return list(map(type, model.modules()))


def wrap(module):
    """Wrap a forward as users do, around the bound method."""
    inner = module.forward
    module.forward = functools.wraps(inner)(lambda *arguments, **keywords: changed(inner(*arguments, **keywords)))


def changed(output):
    if isinstance(output, tuple):
        return (changed(output[0]), *output[1:])
    return output * 0.5 + 0.1 if output.is_floating_point() else output.clamp(max=1)


def test_the_state_the_config_and_other_models_are_unchanged(tmp_path):
    model = twins()[1]
    other, before, settings = (
        type(model)(model.config),
        model.state_dict(keep_vars=True),
        copy.deepcopy(vars(model.config)),
    )
    expected = classes(other)
    assert patch(patch(model)) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    assert (classes(other), vars(model.config), len(model.model._forward_pre_hooks)) == (expected, settings, 1)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(other).from_pretrained(tmp_path).state_dict(), after, rtol=0, atol=0)


def test_names_and_signatures_stay():
    def described(module):
        parameters = inspect.signature(module.forward).parameters.values()
        return type(module).__name__, [(each.name, each.kind, each.default) for each in parameters]

    patched, plain = twins()
    assert list(map(described, patched.modules())) == list(map(described, plain.modules()))


@pytest.mark.parametrize("keep_logits", [True, False])
def test_unpatch_leaves_no_trace(keep_logits):
    plain, ids = twins()[1], tokens()
    undone = unpatch(patch(copy.deepcopy(plain), keep_logits=keep_logits))
    assert classes(undone) == classes(plain)
    assert [set(vars(each)) for each in undone.modules()] == [set(vars(each)) for each in plain.modules()]
    assert not undone.model._forward_pre_hooks
    assert not operator_calls(partial(step, undone, ids))
    assert not report(undone).replaced


def test_the_report_names_what_is_replaced_and_why_the_rest_is_not():
    model = twins(hidden_act="gelu")[1]
    wrap(model.model.layers[1].self_attn)
    model.loss_function = print
    found = report(patch(model))
    assert found.replaced["routing"] == [f"model.layers.{index}.mlp.gate" for index in range(3)]
    assert set(found.replaced) == {"hyper-connections", "norms", "products", "routing"}
    assert set(found.left) == {
        ("attention", "it is not patched in all layers, or not through their model"),
        ("attention", "it is subclassed or has its own forward"),
        ("experts", "the activation is GELUActivation, not SiLU"),
        ("SwiGLU", "the activation is GELUActivation, not SiLU"),
        ("loss", "it has its own loss function"),
    }
    assert model.loss_function is print
    assert "attention: 1 left plain, such as model.layers.1.self_attn, since it is subclassed" in str(found)


def test_an_older_transformers_gets_only_the_connections_of_v4(monkeypatch):
    monkeypatch.setattr(survey, "TOO_OLD", "it needs a later one")
    found = report(twins()[0])
    assert list(found.replaced) == ["hyper-connections"]
    assert {reason for _, reason in found.left} == {"it needs a later one"}
    with pytest.raises(ValueError, match="for any but deepseek_v4 it needs a later one"):
        patch(transformers.models.llama.modeling_llama.LlamaRMSNorm(8))


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="Linear has no layer to patch; those of deepseek_v3, deepseek_v4"):
        patch(torch.nn.Linear(2, 2))
    for function in (patch, unpatch, report):
        with pytest.raises(TypeError, match="model must be"):
            function("deepseek-ai/DeepSeek-V4")
    with pytest.raises(TypeError, match="keep_logits must be a bool"):
        patch(twins()[1], keep_logits="no")


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("name", [LAYER[:-1], LAYER + "ffn_hc", "model.hc_head"])
def test_a_wrapped_connection_is_refused_and_nothing_is_patched(name, has_hook):
    model = twins()[1]
    before = classes(model)
    wrap(model.get_submodule(name))
    if has_hook:
        hooks.add_hook_to_module(model.get_submodule(name), hooks.ModelHook())
    with pytest.raises(ValueError, match=f"{name} is subclassed or has its own forward"):
        patch(model)
    assert classes(model) == before


def test_a_wrapper_around_a_patched_module_keeps_it_from_being_undone():
    model = twins()[0]
    before = classes(model)
    wrap(model.model.norm)
    with pytest.raises(ValueError, match=r"model\.norm has been subclassed or given its own forward"):
        unpatch(model)
    assert classes(model) == before


REPLACEABLE = [
    *(f"DeepseekV4{name}.forward" for name in ("MLP", "Attention", "UnweightedRMSNorm", "IndexerScorer")),
    *("DeepseekV4Experts._apply_gate", "eager_attention_forward", "apply_rotary_pos_emb", "compress_kv"),
]


@LEVEL_1
@pytest.mark.parametrize("path", REPLACEABLE)
@pytest.mark.parametrize("is_first", [True, False])
def test_a_function_that_is_replaced_in_transformers_is_heeded(path, is_first, monkeypatch):
    patched, plain = twins()
    owner, _, name = path.rpartition(".")
    owner = getattr(modeling, owner) if owner else modeling
    inner, change = getattr(owner, name), torch.neg if "Scorer" in path else changed
    monkeypatch.setattr(owner, name, functools.wraps(inner)(lambda *each, **named: change(inner(*each, **named))))
    assert_same_step(patch(copy.deepcopy(plain)) if is_first else patched, plain, tokens())


@LEVEL_1
def test_a_hook_on_all_modules_is_heeded():
    def hook(module, _, output):
        return changed(output) if type(module).__name__.endswith(("UnweightedRMSNorm", "Activation")) else None

    with torch.nn.modules.module.register_module_forward_hook(hook):
        assert_same_step(*twins(), tokens())


@LEVEL_1
def test_a_hook_on_attention_gets_its_weights_and_only_that_layer_is_plain():
    (patched, plain), ids, seen = twins(), tokens(), []
    patched(ids, output_hidden_states=True)  # this leaves hooks of transformers' own
    for model in (patched, plain):
        model.get_submodule(LAYER + "self_attn").register_forward_hook(lambda _, __, output: seen.append(output[1]))
        model(ids)
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    assert operator_calls(partial(patched, ids))["sparse_attention_forward"] == 2
    assert report(patched).left == {("attention", "a hook or a wrapper may read its weights"): [LAYER + "self_attn"]}


@LEVEL_1
@pytest.mark.parametrize("kind", ["hook", "subclass"])
def test_the_base_model_gets_the_mask_that_was_given(kind):
    def flipped(keywords):
        return keywords | {"attention_mask": keywords["attention_mask"].flip(1)}

    class Flipping(modeling.DeepseekV4Model):
        def forward(self, **keywords):
            return super().forward(**flipped(keywords))

    models = twins()
    for model in models:
        if kind == "hook":
            model.model.register_forward_pre_hook(lambda _, each, named: (each, flipped(named)), with_kwargs=True)
        else:
            model.model.__class__ = Flipping
    assert_same_step(*models, tokens(), attention_mask=(torch.arange(37) > 4).expand(2, -1))
    assert list(report(models[0]).left) == [("attention", "a hook or a wrapper on the base model may use the masks")]


@LEVEL_1
def test_heads_may_be_ablated_in_place():
    models = twins()
    for model in models:
        model.get_submodule(LAYER + "self_attn.o_a_proj").register_forward_pre_hook(lambda _, each: each[0].mul_(0.5))
    assert_same_step(*models, tokens())


# Those whose work their parent does, and one of each other kind.
CHILDREN = [
    *("self_attn", "self_attn.q_b_norm", "self_attn.kv_norm", "self_attn.o_a_proj", "self_attn.compressor"),
    *(f"self_attn.compressor.{name}" for name in ("kv_norm", "rotary_emb", "indexer", "indexer.scorer")),
    *("mlp.gate", "mlp.gate.score_fn", "mlp.experts", "mlp.experts.act_fn", "mlp.shared_experts.act_fn"),
    *("mlp.shared_experts.up_proj", "input_layernorm", "attn_hc.input_norm"),
]


@LEVEL_1
@pytest.mark.parametrize("name", CHILDREN)
@pytest.mark.parametrize("kind", ["hook", "wrapper"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_hook_or_a_wrapper_on_any_child_is_heeded(name, kind, is_first):
    plain = twins()[1]
    other = copy.deepcopy(plain) if is_first else patch(copy.deepcopy(plain))
    for module in (model.get_submodule(LAYER + name) for model in (plain, other)):
        if kind == "hook":
            module.register_forward_hook(lambda _, __, output: changed(output))
        else:
            wrap(module)
    assert_same_step(patch(other), plain, tokens())


@LEVEL_1
def test_a_hook_may_edit_the_mask():
    def hide_a_token(module, arguments, keywords):
        dict(keywords["attention_mask"])["sliding_attention"][..., 5] = -torch.inf

    models = twins()
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_a_token, with_kwargs=True)
    assert_same_step(*models, tokens())


@LEVEL_1
@pytest.mark.parametrize("is_removed", [False, True])
@torch.no_grad()
def test_accelerates_hooks_stay_and_reach_the_kernels(is_removed):
    plain, ids = twins()[1].eval(), tokens()
    model = cpu_offload(copy.deepcopy(plain), execution_device="cpu")
    if is_removed:
        hooks.remove_hook_from_module(model, recurse=True)
    calls = operator_calls(partial(patch(model), ids))
    assert (calls["mhc_post"], calls["grouped_linear"]) == (6, 6)
    assert calls["sparse_attention_forward"] == (3 if is_removed else 1)  # a compressor with a hook must be called
    torch.testing.assert_close(model(ids).logits, plain(ids).logits, rtol=1e-4, atol=1e-4)
    assert not operator_calls(partial(unpatch(model), ids))


@LEVEL_1
def test_a_patched_model_can_be_copied_and_pickled():
    patched, plain = twins()
    for other in (copy.deepcopy(patch(patched, keep_logits=False)), pickle.loads(pickle.dumps(patched))):
        assert classes(other) == classes(patched)
        assert operator_calls(partial(step, other, tokens()))["sparse_attention_forward"] == 3
    assert type(plain) is transformers.DeepseekV4ForCausalLM


@LEVEL_1
@torch.no_grad()
def test_the_base_model_takes_its_arguments_by_position():
    ids, mask = tokens(), (torch.arange(37) > 4).expand(2, -1)
    patched, plain = (model.model(ids, mask, None, None).last_hidden_state for model in twins())
    torch.testing.assert_close(patched, plain, rtol=1e-4, atol=1e-4)
