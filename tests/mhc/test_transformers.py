"""The speed of DeepSeek-V4's hyper-connections beside those of transformers."""

import copy
from functools import partial

import pytest
import torch

from cann_ops_tilelang.evaluation import timing
from cann_ops_tilelang.evaluation.compare import diff
from cann_ops_tilelang.testing import memory_profiles

from ..integrations.twins import patch, transformers, v4_config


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
    plain = transformers.models.deepseek_v4.modeling_deepseek_v4.DeepseekV4DecoderLayer(
        v4_config(hidden_size=4096, **defaults), 0
    )
    plain.self_attn, plain.mlp = Passing(is_attention=True), Passing()
    plain.input_layernorm = plain.post_attention_layernorm = Passing()
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 1)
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
