"""DeepSeek-V4 of transformers, patched and plain."""

import copy
from functools import partial

import pytest
import torch

from cann_ops_tilelang.evaluation import timing
from cann_ops_tilelang.evaluation.compare import diff
from cann_ops_tilelang.testing import memory_profiles

from ..gradients import assert_all_close

transformers = pytest.importorskip("transformers", minversion="5.8.1")
modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
patch = pytest.importorskip("cann_ops_tilelang.integrations.transformers").patch

each_stream_count = pytest.mark.parametrize("streams", [4, 2])


def configuration(**changes):
    sizes = {"vocab_size": 99, "hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    attention = {"num_attention_heads": 2, "head_dim": 32, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16}
    indexer = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 4, "sliding_window": 8}
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 2, "mlp_layer_types": ["hash_moe", "moe"]}
    layers = {"layer_types": ["sliding_attention", "compressed_sparse_attention"]}
    # Far from the defaults, so that the patch must read each.
    mixes = {"hc_sinkhorn_iters": 3, "hc_eps": 1e-2, "rms_norm_eps": 1e-3, "initializer_range": 0.1}
    return transformers.DeepseekV4Config(**sizes | attention | indexer | experts | layers | mixes | changes)


def scramble_mixes(model):
    """Fresh mixes are nearly symmetric, and would hide a transposed `comb`."""
    for name, parameter in model.named_parameters():
        if "hc" in name:
            torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if name.endswith("fn") else 1)
    return model


def models(streams=4):
    plain = scramble_mixes(transformers.DeepseekV4ForCausalLM(configuration(hc_mult=streams)))
    plain.model.layers[0].mlp.gate.tid2eid.copy_(torch.rand(99, 2).argsort())  # the experts of each token id
    return patch(copy.deepcopy(plain)), plain


def logits_and_gradients(model, ids):
    output = model(ids, labels=ids, use_cache=False)
    output.loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    # Each scale is a sum over all tokens that may cancel to rounding noise, so they are judged together.
    scales = torch.cat([gradients.pop(name) for name in list(gradients) if name.endswith("scale")])
    return {"logits": output.logits.detach(), "scales": scales} | gradients


@each_stream_count
@pytest.mark.level(1)
def test_logits_and_gradients_are_the_same_in_fp32(streams):
    ids = torch.randint(99, (2, 21))
    patched, plain = (logits_and_gradients(model, ids) for model in models(streams))
    assert "model.layers.1.attn_hc.fn" in patched
    assert diff(patched["logits"], plain["logits"]) < 1e-10
    assert_all_close(patched, plain, 1e-8)


@each_stream_count
@pytest.mark.level(1)
def test_in_bf16_the_patched_model_is_as_near_to_fp32_as_the_plain_one(streams, tmp_path):
    models(streams)[1].save_pretrained(tmp_path)
    load = partial(transformers.DeepseekV4ForCausalLM.from_pretrained, tmp_path, dtype=torch.bfloat16)
    ids = torch.randint(99, (2, 16))
    patched, plain, exact = (logits_and_gradients(model, ids) for model in (patch(load()), load(), load().float()))
    assert patched["logits"].dtype == plain["logits"].dtype

    def error(results, names):
        return diff(*(torch.cat([each[name].flatten().float() for name in names]) for each in (results, exact)))

    for names in (["logits"], [name for name in exact if name != "logits"]):
        assert error(patched, names) < min(2 * error(plain, names), 1e-3)


@each_stream_count
@pytest.mark.level(1)
def test_the_same_tokens_are_generated(streams):
    ids = torch.randint(2, 99, (2, 5))
    options = {"attention_mask": torch.ones_like(ids), "min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
    patched, plain = (model.eval().generate(ids, **options) for model in models(streams))
    assert torch.equal(patched, plain)


@pytest.mark.level(1)
def test_every_mix_goes_through_the_kernels():
    with torch.profiler.profile() as trace:
        models()[0](torch.randint(99, (1, 3)))
    calls = {event.key: event.count for event in trace.key_averages()}
    assert calls["cann_ops_tilelang::mhc_pre"] == 4
    assert calls["cann_ops_tilelang::mhc_head"] == 1
    assert calls["cann_ops_tilelang::mhc_post"] == 4


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.level(1)
def test_transformers_own_checkpointing_and_recorded_states_still_work():
    ids, (patched, plain) = torch.randint(99, (2, 9)), models()
    states = [model(ids, output_hidden_states=True).hidden_states for model in (patched, plain)]
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-4)
    patched.gradient_checkpointing_enable()
    assert_all_close(logits_and_gradients(patched, ids), logits_and_gradients(plain, ids), 1e-8)


@pytest.mark.level(1)
def test_the_state_and_other_models_are_unchanged(tmp_path):
    model, other = models()[1], models()[1]
    before = model.state_dict(keep_vars=True)
    assert patch(patch(model)) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    assert type(other.model.layers[0]) is modeling.DeepseekV4DecoderLayer
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(other).from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_model_with_nothing_to_patch_is_refused():
    with pytest.raises(ValueError, match="Linear has no DeepseekV4 layer"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model must be"):
        patch("deepseek-ai/DeepSeek-V4")


def test_a_layer_with_its_own_forward_is_refused_and_nothing_is_patched():
    model = models()[1]
    model.model.layers[1].forward = print
    with pytest.raises(ValueError, match=r"model\.layers\.1 is subclassed or has its own forward"):
        patch(model)
    assert type(model.model.layers[0]) is modeling.DeepseekV4DecoderLayer


class Passing(torch.nn.Module):
    """Stands in for a sublayer."""

    def __init__(self, is_attention=False):
        super().__init__()
        self.is_attention = is_attention

    def forward(self, hidden_states, **_):
        return (hidden_states, None) if self.is_attention else hidden_states


@pytest.mark.benchmark
@pytest.mark.parametrize("backward", [False, True])
def test_speed_beside_transformers(backward, benchmark_record):
    """A decoder layer of which only the two hyper-connections are left."""
    defaults = {"hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "rms_norm_eps": 1e-6}
    plain = scramble_mixes(modeling.DeepseekV4DecoderLayer(configuration(hidden_size=4096, **defaults), 0))
    plain.self_attn, plain.mlp = Passing(is_attention=True), Passing()
    plain.input_layernorm = plain.post_attention_layernorm = Passing()
    residual, grad = torch.randn(2, 1, 2048, 4, 4096, dtype=torch.bfloat16)

    @torch.set_grad_enabled(backward)
    def step(layer):
        output = layer(residual.requires_grad_(backward))
        return torch.autograd.grad(output, [residual, *layer.parameters()], grad)[0] if backward else output

    def peak(call):
        measure = memory_profiles.start_measuring("cpu")
        call()
        return measure()

    layers = {"ours": patch(copy.deepcopy(plain)), "eager": plain, "compiled": torch.compile(plain, fullgraph=True)}
    calls = {name: partial(step, layer) for name, layer in layers.items()}
    assert diff(calls["ours"](), calls["eager"]()) < 1e-4
    traffic = (4 if backward else 2) * residual.nbytes
    seconds = timing.time_in_turns(calls | {"copy": timing.copy_of(traffic, residual.device)}, timing.ROUNDS)
    benchmark_record(
        kernel="mhc_layer",
        operation="beside transformers",
        params={"shape": tuple(residual.shape), "backward": backward},
        time_us=seconds["ours"] * 1e6,
        share_of_copy=seconds["copy"] / seconds["ours"],
        extras={
            "speedup": round(seconds["eager"] / seconds["ours"], 1),
            "over_compiled": round(seconds["compiled"] / seconds["ours"], 2),
            **{f"{name}_peak_mb": peak(calls[name]) for name in ("ours", "eager")},
        },
    )
