"""GLM's text model: all but its attention."""

from typing import Any

from torch import Tensor
from transformers.models.glm5_next import modeling_glm5_next as plain

from cann_ops_tilelang.integrations.transformers.parts import base, connections, feed_forward, norms, routers
from cann_ops_tilelang.nn.functional import mhc_post


class Glm5NextTextRMSNorm(norms.Norm, plain.Glm5NextTextRMSNorm):
    pass


class Glm5NextTextMLP(feed_forward.Mlp, plain.Glm5NextTextMLP):
    limit_name = "swiglu_limit"


class Glm5NextTextTopkRouter(routers.GroupedRouter, plain.Glm5NextTextTopkRouter):
    pass


class Glm5NextTextExperts(feed_forward.Experts, plain.Glm5NextTextExperts):
    limit_name = "swiglu_limit"


class Glm5NextTextHyperConnection(connections.HyperConnection, plain.Glm5NextTextHyperConnection):
    pass


_ONLY_FOR_FULL_ATTENTION = "position_ids", "use_cache", "position_embeddings", "prev_topk_indices"


class Glm5NextTextDecoderLayer(connections.Connections, plain.Glm5NextTextDecoderLayer):
    @base.called_like(plain.Glm5NextTextDecoderLayer.forward)
    def forward(self, hidden_states: Tensor, **keywords: Any) -> tuple[Tensor, Tensor | None]:
        post, comb, x = self.attn_hc(hidden_states)
        x, chosen = self.input_layernorm(x), None
        if self.block_type == "linear_attention":
            own = {name: value for name, value in keywords.items() if name not in _ONLY_FOR_FULL_ATTENTION}
            x = self.self_attn(hidden_states=x, **own)
        else:
            x, _, chosen = self.self_attn(hidden_states=x, **keywords)
        residual = mhc_post(x, hidden_states, post, comb)
        post, comb, x = self.ffn_hc(residual)
        return mhc_post(self.mlp(self.post_attention_layernorm(x)), residual, post, comb), chosen
