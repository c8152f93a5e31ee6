"""A tiny model twice, patched and plain, and comparing the two."""

import copy
from collections import Counter

import pytest
import torch

from cann_ops_tilelang.evaluation.compare import diff

from ..gradients import assert_all_close

transformers = pytest.importorskip("transformers", minversion="5.27")

from cann_ops_tilelang.integrations.transformers import patch  # noqa: E402

VOCABULARY = 99
LAYER_TYPES = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]


def v4_config(**changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 3}
    attention = {"num_attention_heads": 2, "head_dim": 32, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16}
    # With few heads, ReLU would leave equal scores, among which transformers chooses at will.
    indexer = {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 4, "sliding_window": 8}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "mlp_layer_types": ["hash_moe", "moe", "moe"]}
    layers = {"layer_types": LAYER_TYPES, "compress_rates": dict(zip(LAYER_TYPES[1:], (4, 7), strict=True))}
    # Far from the defaults, so that the patch must read each.
    odd = {"hc_sinkhorn_iters": 3, "hc_eps": 1e-2, "rms_norm_eps": 1e-3, "initializer_range": 0.1, "swiglu_limit": 0.9}
    return transformers.DeepseekV4Config(**sizes | attention | indexer | experts | layers | odd | changes)


@torch.no_grad()
def scrambled(model):
    """Fresh mixes, norms, sinks and biases are all alike, and would hide one that is transposed or left out."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).argsort()[:, : tensor.shape[1]])
        elif name.endswith("fn"):
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        elif tensor.is_floating_point() and (tensor.ndim == 1 or name.endswith("position_bias")):
            tensor.add_(torch.randn_like(tensor), alpha=0.3)
    return model


def twins(plain=None, **changes):
    plain = scrambled(plain or transformers.DeepseekV4ForCausalLM(v4_config(**changes)))
    return patch(copy.deepcopy(plain)), plain


def tokens(batch=2, length=37):
    return torch.randint(2, VOCABULARY, (batch, length))


def step(model, ids, **options):
    """Return the logits, the loss and every gradient of a training step."""
    model.train().zero_grad()
    output = model(ids, **{"labels": ids, "use_cache": False} | options)
    output.loss.backward()
    gradients = {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}
    # Each is a sum over all tokens that may cancel to rounding noise, so they are judged together.
    small = [gradients.pop(name).flatten() for name in list(gradients) if name.endswith(("scale", "sinks"))]
    results = {"logits": output.logits.detach(), "loss": output.loss.detach()} | gradients
    return results | ({"scalars": torch.cat(small)} if small else {})


def assert_same_step(patched, plain, ids, **options):
    actual, expected = step(patched, ids, **options), step(plain, ids, **options)
    assert diff(actual["logits"], expected["logits"]) < 1e-10
    assert_all_close(actual, expected, 1e-8)


def operator_calls(function):
    """Return how often a function calls each of this library's operators."""
    with torch.profiler.profile() as trace:
        function()
    names = (event.name.partition("::") for event in trace.events())
    return Counter(name for namespace, _, name in names if namespace == "cann_ops_tilelang")
