"""Qwen's layer that adds n-gram embeddings to the streams. It convolves the gated value before it is added."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks

from cann_ops_tilelang.engram.engram_gate import BACKWARD_STREAMS
from cann_ops_tilelang.integrations.transformers.parts.base import Forward, Part, called_like, fits, is_bare
from cann_ops_tilelang.nn.functional import engram_gate


class NgramGate(Part):
    """A subclass names the `modeling` module of its architecture, and the class of its norms."""

    role = "n-gram gate"

    @classmethod
    def forward_for(cls, plain: Forward, **options: Any) -> Forward:
        modeling, norm = options["modeling"], options["norm"]

        @called_like(plain)
        def forward(self: Any, **arguments: Any) -> Tensor:
            is_usual = is_bare(self.norm_key, norm) and is_bare(self.norm_query, norm)
            if not (is_usual and fits(arguments["hidden_states"]) and self.norm_key.eps == self.norm_query.eps):
                return plain(self, **arguments)
            arguments.setdefault("cache", arguments.pop("past_key_values", None))
            return _forward(self, modeling, **arguments)

        return forward

    @classmethod
    def obstacle(cls, module: Any) -> str:
        most = BACKWARD_STREAMS.everywhere
        return f"more than {most} streams" if module.hc_count > most else ""


@force_accelerate_hooks("conv1d")
def _forward(
    layer: Any, modeling: Any, hidden_states: Tensor, input_ids: Tensor, cache: Any, conv_mask: Any, **keywords: Any
) -> Tensor:
    ngrams, streams = layer.ple_embedding(input_ids, cache, **keywords), (layer.hc_count, layer.hidden_size)
    kv = torch.cat([layer.key_proj(ngrams), layer.value_proj(ngrams)], -1)
    weights = [(norm.weight.float() + 1).view(streams) for norm in (layer.norm_query, layer.norm_key)]
    gated = engram_gate(hidden_states.unflatten(-1, streams), kv, *weights, eps=layer.norm_key.eps, residual=False)
    both = [gated.flatten(-2), layer.norm_conv(gated.flatten(-2))]
    if conv_mask is not None:
        both = [modeling.apply_mask_to_padding_states(each, conv_mask) for each in both]
    return both[0] + layer._short_conv(both[1], cache, **keywords)
