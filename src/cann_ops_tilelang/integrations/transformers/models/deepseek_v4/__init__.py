"""DeepSeek-V4."""

from typing import Any

from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as plain

from cann_ops_tilelang.integrations.transformers.models.deepseek_v4 import window
from cann_ops_tilelang.integrations.transformers.models.deepseek_v4.attention import DeepseekV4Attention  # noqa: F401
from cann_ops_tilelang.integrations.transformers.parts import base, connections, feed_forward, norms, products, routers
from cann_ops_tilelang.nn.functional import mhc_post, moe_route

PRE_HOOKS = {plain.DeepseekV4Model: base.PreHook(window.replace_mask, plain.DeepseekV4Attention, window.hindrance)}

_SCORES = {"Sigmoid": "sigmoid", "SqrtSoftplusActivation": "sqrtsoftplus"}


class DeepseekV4RMSNorm(norms.Norm, plain.DeepseekV4RMSNorm):
    promotes = False


class DeepseekV4GroupedLinear(products.BlockDiagonal, plain.DeepseekV4GroupedLinear):
    pass


class DeepseekV4MLP(feed_forward.Mlp, plain.DeepseekV4MLP):
    limit_name = "limit"


class DeepseekV4Experts(feed_forward.Experts, plain.DeepseekV4Experts):
    limit_name = "limit"


class _Router(routers.Router):
    @classmethod
    def obstacle(cls, module: Any) -> str:
        kind = type(module.score_fn).__name__
        return super().obstacle(module) if kind in _SCORES else f"the scores are {kind}"

    def _can_route(self, x: Tensor) -> bool:
        return super()._can_route(x) and base.is_bare(self.score_fn, type(self.score_fn))

    def _route(self, x: Tensor, **choice: Any) -> routers.Routes:
        logits, scores = products.linear(x.reshape(-1, self.hidden_dim), self.weight), type(self.score_fn).__name__
        factor = self.routed_scaling_factor
        experts, weights = moe_route(
            logits, self.top_k, scoring_func=_SCORES[scores], routed_scaling_factor=factor, **choice
        )
        return logits, weights, experts


class DeepseekV4TopKRouter(_Router, plain.DeepseekV4TopKRouter):
    def forward(self, hidden_states: Tensor) -> routers.Routes:
        if not self._can_route(hidden_states):
            return super().forward(hidden_states)
        return self._route(hidden_states, bias=self.e_score_correction_bias)


class DeepseekV4HashRouter(_Router, plain.DeepseekV4HashRouter):
    def forward(self, hidden_states: Tensor, input_ids: Tensor) -> routers.Routes:
        if not self._can_route(hidden_states):
            return super().forward(hidden_states, input_ids)
        return self._route(hidden_states, experts=self.tid2eid[input_ids.reshape(-1)].long())


class DeepseekV4HyperConnection(connections.HyperConnection, plain.DeepseekV4HyperConnection):
    pass


class DeepseekV4HyperHead(connections.HyperHead, plain.DeepseekV4HyperHead):
    pass


class DeepseekV4DecoderLayer(connections.Connections, plain.DeepseekV4DecoderLayer):
    @base.called_like(plain.DeepseekV4DecoderLayer.forward)
    def forward(self, hidden_states: Tensor, input_ids: Tensor | None, **keywords: Any) -> Tensor:
        post, comb, x = self.attn_hc(hidden_states)
        x = self.self_attn(hidden_states=self.input_layernorm(x), **keywords)[0]
        residual = mhc_post(x, hidden_states, post, comb)
        post, comb, x = self.ffn_hc(residual)
        return mhc_post(self.mlp(self.post_attention_layernorm(x), input_ids=input_ids), residual, post, comb)
