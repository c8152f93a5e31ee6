"""A patched DeepSeek-V4 computes what the plain one does, however it is called."""

import contextlib
import copy
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cann_ops_tilelang import cross_entropy_forward
from cann_ops_tilelang.evaluation.compare import diff

from ..gradients import assert_all_close
from .twins import assert_same_step, operator_calls, patch, step, tokens, transformers, twins

from cann_ops_tilelang.integrations.transformers.models.deepseek_v4 import attention  # isort: skip
from cann_ops_tilelang.integrations.transformers.parts import feed_forward  # isort: skip

pytestmark = pytest.mark.level(1)

close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def padding(side, length=37):
    mask = (torch.arange(length) >= torch.tensor([[0], [10]])).long()
    return {"left": mask, "right": mask.flip(1), "holes": mask.roll(9, 1)}[side]


@pytest.mark.parametrize("length", [1, 3, 16, 37])
def test_a_step_is_the_same(length):
    """Up to 16 tokens the indexer has no choice."""
    assert_same_step(*twins(), tokens(2, length), shift_labels=tokens(2, length))


@pytest.mark.level(2)
def test_a_step_is_the_same_with_two_streams():
    assert_same_step(*twins(hc_mult=2), tokens())


@pytest.mark.parametrize("side", ["left", "right", "holes"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_padding(side, use_cache):
    ids, mask = tokens(), padding(side)
    assert_same_step(*twins(), ids, attention_mask=mask, labels=ids.where(mask > 0, -100), use_cache=use_cache)


@pytest.mark.parametrize("use_cache", [False, True, None])
def test_packed_sequences(use_cache):
    """transformers heeds them only without a cache."""
    positions = torch.stack([torch.arange(37) % 13, torch.arange(37) % 30])
    assert_same_step(*twins(), tokens(), position_ids=positions, use_cache=use_cache)


def test_a_fresh_hash_table_names_one_expert_twice():
    models = twins()
    for model in models:
        model.model.layers[0].mlp.gate.tid2eid.zero_()
    actual, expected = (step(model, tokens().fill_(5).cumsum(1) % 99) for model in models)
    for results in (actual, expected):
        assert results.pop("model.layers.0.mlp.gate.weight").abs().max() < 1e-6  # the weights are always equal
    assert_all_close(actual, expected, 1e-8)


def test_every_part_goes_through_the_kernels():
    calls = operator_calls(partial(step, twins()[0], tokens()))
    expected = {"mhc_pre": 6, "mhc_post": 6, "mhc_head": 1, "lightning_indexer": 1, "cross_entropy_forward": 1}
    expected |= dict.fromkeys(["sparse_attention_forward", "sparse_attention_backward", "moe_topk_gate"], 3)
    # The experts' activations are computed again in the backward.
    expected |= {"grouped_linear": 6, "swiglu_forward": 9, "compress_forward": 3, "norm_forward_without_residual": 16}
    assert {name: calls[name] for name in expected} == expected


@pytest.mark.parametrize("side", [None, "left", "holes"])
@pytest.mark.parametrize(("kind", "prompt"), [("dynamic", 3), ("dynamic", 14), ("dynamic", 16), ("static", 3)])
@torch.no_grad()
def test_decoding_with_a_cache(side, kind, prompt):
    """The pieces end before, at and after the end of a group, and the window slides."""
    ids, mask = tokens(), padding(side) if side else None

    def logits(model):
        is_static = kind == "static"
        cache = (
            transformers.StaticCache(model.config, 40) if is_static else transformers.DynamicCache(config=model.config)
        )
        ends = [*range(prompt, 24), 29, *range(30, 38)]
        for start, end in zip([0, *ends], ends, strict=False):
            yield model.eval()(ids[:, start:end], None if mask is None else mask[:, :end], cache=cache).logits

    patched, plain = twins()
    close(list(logits(patched)), list(logits(plain)))
    assert operator_calls(lambda: next(logits(patched)))["sparse_attention_forward"] == 3


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_the_same_tokens_are_generated(options):
    batch = 1 if "prompt_lookup_num_tokens" in options else 2
    ids = tokens(batch, 7).repeat(1, 2)
    options |= {"attention_mask": padding("left", 14)[:batch], "min_new_tokens": 14, "max_new_tokens": 14}
    patched, plain = (model.eval().generate(ids, do_sample=False, **options) for model in twins())
    assert torch.equal(patched, plain)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_gradient_checkpointing(is_reentrant):
    patched, plain = twins()
    patched.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_same_step(patched, plain, tokens(), attention_mask=padding("left"))


@torch.no_grad()
def test_recorded_outputs_are_the_same():
    ids, models, options = tokens(), twins(), {"output_hidden_states": True, "output_router_logits": True}
    for more in ({}, {"output_attentions": True}):
        outputs = [model.eval()(ids, labels=ids, use_cache=False, **options, **more) for model in models]
        assert list(outputs[0]) == list(outputs[1])
        close(*(each.to_tuple() for each in outputs))
    assert len(outputs[0].attentions) == 3


def test_an_arbitrary_mask_is_heeded():
    mask = torch.zeros(2, 1, 37, 37).masked_fill(torch.rand(2, 1, 37, 37) < 0.5, -torch.inf)
    masks = {"sliding_attention": mask, "compression": torch.arange(38).expand(2, -1)}
    assert_same_step(*twins(), tokens(), attention_mask=masks)
    assert_same_step(*twins(layer_types=["sliding_attention"] * 3), tokens(), attention_mask=mask)


def test_attention_that_is_not_causal_is_heeded():
    assert_same_step(*twins(), tokens(), is_causal=False)


def test_dropout_is_heeded():
    ids, results = tokens(), []
    for model in twins(attention_dropout=0.5):
        torch.manual_seed(1)
        results.append(step(model, ids, attention_mask=padding("left")))
    assert_all_close(*results, 1e-8)


def test_embeddings_may_stand_for_the_tokens():
    embeddings, options = torch.randn(2, 37, 64), {"mlp_layer_types": ["moe"] * 3}
    assert_same_step(*twins(**options), None, inputs_embeds=embeddings, labels=tokens(), num_items_in_batch=50)


@pytest.mark.parametrize("uses_autocast", [False, True])
def test_in_bf16_the_patched_model_is_as_near_to_fp32_as_the_plain_one(uses_autocast, tmp_path):
    """Every expert and every entry is chosen, since a choice that rounding flips would outweigh all else."""
    twins(num_experts_per_tok=4, index_topk=16)[1].save_pretrained(tmp_path)
    dtype = torch.float32 if uses_autocast else torch.bfloat16
    load = partial(transformers.DeepseekV4ForCausalLM.from_pretrained, tmp_path, dtype=dtype)
    ids, models = tokens(), (patch(load()), load(experts_implementation="eager"))
    for model in models:
        model.forward = torch.autocast("cpu", enabled=uses_autocast)(model.forward)
    patched, plain, exact = (step(model, ids) for model in (*models, load().float()))
    assert {name: each.dtype for name, each in patched.items()} == {name: each.dtype for name, each in plain.items()}

    def error(results, names):
        return diff(*(torch.cat([each[name].flatten().float() for name in names]) for each in (results, exact)))

    for names in (["logits"], [name for name in exact if name not in ("logits", "loss")]):
        assert error(patched, names) < min(1.5 * error(plain, names), 1e-2)


def test_the_largest_activations_are_not_kept(monkeypatch):
    kept = {}

    def watch(module, name):
        def watched(first, *others, **options):
            kept.setdefault(name, []).append(StorageWeakRef(first.untyped_storage()))
            return function(first, *others, **options)

        function = getattr(module, name)
        monkeypatch.setattr(module, name, watched)

    watch(attention, "sparse_attention")
    watch(feed_forward, "grouped_linear")
    model, ids = twins()[0], tokens()
    loss = model(ids, labels=ids).loss
    assert {name: [each.expired() for each in own] for name, own in kept.items()} == {
        "sparse_attention": [True] * 3,
        "grouped_linear": [True] * 6,
    }
    model.model.layers[2].self_attn.q_b_proj.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_recomputed_queries_have_their_bias():
    models = twins()
    for model in models:
        model.model.layers[0].self_attn.q_b_proj.bias = torch.nn.Parameter(torch.linspace(-1, 1, 64))
    assert_same_step(*models, tokens())


@pytest.mark.parametrize("call", ["usual", "with a hook on the head", "with hooks on saved tensors"])
def test_the_logits_may_be_edited_before_the_backward(call):
    ids, gradients = tokens(), []
    for model in twins():
        if "head" in call:
            model.lm_head.register_forward_hook(lambda _, __, logits: logits.mul_(3))
        with torch.autograd.graph.save_on_cpu() if "saved" in call else contextlib.nullcontext():
            output = model(ids, labels=ids)
        output.logits.div_(2)
        gradients += torch.autograd.grad(output.loss, model.model.embed_tokens.weight)
    assert diff(*gradients) < 1e-8


def test_the_loss_makes_no_copy_of_the_logits(monkeypatch):
    def watched(rows, *others, **options):
        addresses.append(rows.data_ptr())
        return cross_entropy_forward(rows, *others, **options)

    addresses, ids = [], tokens()
    monkeypatch.setattr("cann_ops_tilelang.integrations.transformers.parts.loss.cross_entropy_forward", watched)
    logits = twins()[0](ids, labels=ids).logits
    assert (addresses, vars(logits)) == ([logits.data_ptr()], {})


def test_torch_func_gives_the_same_gradients():
    def gradient(model):
        def loss(weight):
            return torch.func.functional_call(model, {"model.embed_tokens.weight": weight}, ids, {"labels": ids}).loss

        return torch.func.grad(loss)(model.model.embed_tokens.weight.detach())

    ids = tokens()
    assert diff(*map(gradient, twins())) < 1e-8


@torch.no_grad()
def test_a_cache_from_inference_mode_serves_outside_it():
    ids, logits = tokens(), []
    for model in twins():
        with torch.inference_mode():
            cache = model.eval()(ids[:, :28], use_cache=True).cache
        logits.append([model(each, cache=cache).logits for each in ids[:, 28:31].split(1, 1)])
    close(*logits)


def test_a_mask_of_the_wrong_length_is_refused():
    with pytest.raises(RuntimeError, match="must match"):
        twins()[0](tokens(), torch.ones(2, 40), use_cache=False)


def test_a_graph_may_be_kept_for_a_second_backward():
    model, ids = twins()[0], tokens()
    loss, parameters = model(ids, labels=ids).loss, [model.model.embed_tokens.weight]
    close(*(torch.autograd.grad(loss, parameters, retain_graph=keeps) for keeps in (True, False)), rtol=0, atol=0)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.size = max([self.size, *(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))])
        return result


def test_no_tensor_has_an_element_for_each_pair_of_tokens():
    model = twins(compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 128})[0]
    with Largest() as largest:
        step(model, tokens(1, 4096), attention_mask=torch.ones(1, 4096))
    assert largest.size == 4096 * 24 * 16  # the indexer's queries


def test_without_logits_the_loss_and_the_gradients_are_the_same():
    (patched, plain), ids = twins(), tokens()
    patch(patched, keep_logits=False)
    actual, expected = (step(model, ids, labels=ids.where(ids > 30, -100)) for model in (patched, plain))
    assert (actual.pop("logits").shape, expected.pop("logits").shape) == ((2, 37, 0), (2, 37, 99))
    assert_all_close(actual, expected, 1e-8)
    close(patched.eval()(ids).logits, plain.eval()(ids).logits)
    assert_same_step(patch(patched), plain, ids)


@pytest.mark.parametrize("keep_logits", [True, False])
def test_it_compiles_as_one_graph(keep_logits):
    patched, ids = patch(twins()[1], keep_logits=keep_logits), tokens()
    compiled = copy.deepcopy(patched)
    compiled.compile(fullgraph=True, backend="aot_eager")
    options = {"attention_mask": padding("left")}
    assert_all_close(step(compiled, ids, **options), step(patched, ids, **options), 1e-10)
    assert operator_calls(partial(step, compiled, ids, **options))["sparse_attention_forward"] == 3
