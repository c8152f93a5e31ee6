"""HY-V4: all but its attention. Its hyper-connections do not mix the streams with each other."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.hy_v4 import modeling_hy_v4 as plain

from cann_ops_tilelang.integrations.transformers.parts import base, connections, feed_forward, norms, routers
from cann_ops_tilelang.nn.functional import mhc_post, mhc_pre


class HYV4RMSNorm(norms.Norm, plain.HYV4RMSNorm):
    pass


class HYV4MLP(feed_forward.Mlp, plain.HYV4MLP):
    pass


class HYV4TopkRouter(routers.GroupedRouter, plain.HYV4TopkRouter):
    pass


class HYV4Experts(feed_forward.Experts, plain.HYV4Experts):
    limit_name = "swiglu_limit"


class HYV4HyperHead(connections.HyperHead, plain.HYV4HyperHead):
    pass


class HYV4HyperConnection(connections.Connections, plain.HYV4HyperConnection):
    def forward(self, hidden_streams: Tensor) -> tuple[Tensor, Tensor]:
        """Zeros stand in for the parameters of `comb`, so that the streams are still read only once."""
        if connections.is_watched(self.input_norm):
            return super().forward(hidden_streams)
        pad, spare = torch.nn.functional.pad, self.hc_mult**2
        parameters = pad(self.fn, (0, 0, 0, spare)), pad(self.scale, (0, 1)), pad(self.base, (0, spare))
        options = {
            "post_mult": self.hc_post_magnitude,
            "eps": self.hc_eps,
            "norm_eps": self.input_norm.variance_epsilon,
        }
        post, _, x = mhc_pre(hidden_streams, *parameters, sinkhorn_iters=1, **options)
        return post + self.hc_eps, x


class HYV4DecoderLayer(connections.Connections, plain.HYV4DecoderLayer):
    @base.called_like(plain.HYV4DecoderLayer.forward)
    def forward(self, hidden_states: Tensor, **keywords: Any) -> tuple[Tensor, Tensor | None]:
        post, x = self.attn_hc(hidden_states)
        identity = torch.eye(post.shape[-1], device=post.device).expand(*post.shape, -1).contiguous()
        x, _, chosen = self.self_attn(hidden_states=self.input_layernorm(x), **keywords)
        residual = mhc_post(x, hidden_states, post, identity)
        post, x = self.ffn_hc(residual)
        return mhc_post(self.mlp(self.post_attention_layernorm(x)), residual, post, identity), chosen
