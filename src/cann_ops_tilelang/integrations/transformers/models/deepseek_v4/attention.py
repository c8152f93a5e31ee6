"""DeepSeek-V4's attention, over only the keys that each query sees."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import _global_forward_hooks
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as plain

from cann_ops_tilelang.attention.lightning_indexer import INDEXER_HEAD_SIZE
from cann_ops_tilelang.attention.sparse_attention import HEAD_SIZE
from cann_ops_tilelang.integrations.transformers.models.deepseek_v4 import compression
from cann_ops_tilelang.integrations.transformers.models.deepseek_v4.window import DENSE, INDICES, Masks
from cann_ops_tilelang.integrations.transformers.parts import products
from cann_ops_tilelang.integrations.transformers.parts.base import (
    Part,
    called_like,
    fits,
    has_foreign,
    is_bare,
    is_wrapped,
    reaches_class,
)
from cann_ops_tilelang.integrations.transformers.parts.recomputing import recompute
from cann_ops_tilelang.nn.functional import sparse_attention
from cann_ops_tilelang.nn.functional.common import autocast, needs_gradient


class DeepseekV4Attention(Part, plain.DeepseekV4Attention):
    role = "attention"

    @classmethod
    def obstacle(cls, module: Any) -> str:
        sizes = (module.head_dim, HEAD_SIZE), (module.config.index_head_dim, INDEXER_HEAD_SIZE)
        is_unusual = any(size % 2 or size > limit.everywhere for size, limit in sizes)
        return "the head size is odd or too large" if is_unusual else ""

    def hindrance(self) -> str:
        if is_wrapped(self) or has_foreign([*self._forward_hooks.values(), *_global_forward_hooks.values()]):
            return "a hook or a wrapper may read its weights"
        is_usual = self.compressor is None or compression.is_usual(self.compressor)
        return "" if is_usual else "its compressor or its indexer has a hook or a wrapper"

    @called_like(plain.DeepseekV4Attention.forward)
    def forward(self, hidden_states: Tensor, attention_mask: Any, **keywords: Any) -> tuple[Tensor, Tensor | None]:
        cos, sin = keywords["position_embeddings"][self.rope_layer_type]
        if INDICES not in attention_mask:
            return super().forward(hidden_states, attention_mask=attention_mask, **keywords)
        if DENSE in attention_mask or not self._can_attend(hidden_states, cos, sin):
            return super().forward(hidden_states, attention_mask=Masks(attention_mask), **keywords)
        table = compression.table_of(cos, sin).expand(len(hidden_states), -1, -1)
        return self._attend(hidden_states, table, attention_mask, **keywords), None

    def _can_attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> bool:
        if (self.training and self.attention_dropout) or needs_gradient(cos, sin) or not cos.numel():
            return False
        return not self.hindrance() and fits(autocast(x), self.sinks)

    def _attend(
        self,
        x: Tensor,
        table: Tensor,
        masks: dict[str, Tensor],
        *,
        position_embeddings: object,
        position_ids: Tensor,
        cache: Any = None,
        past_key_values: Any = None,
        **keywords: Any,
    ) -> Tensor:
        cache = past_key_values if cache is None else cache
        q_residual = self.q_a_norm(self.q_a_proj(x))
        q, norm_eps = self.q_b_proj(q_residual).unflatten(-1, (-1, self.head_dim)), None
        if is_bare(self.q_b_norm, plain.DeepseekV4UnweightedRMSNorm):
            norm_eps = self.q_b_norm.variance_epsilon
        else:
            q = self.q_b_norm(q.transpose(1, 2)).transpose(1, 2)

        kv = compression.rotate_end(self.kv_norm(self.kv_proj(x))[:, :, None], table).transpose(1, 2)
        if cache is not None:
            kv = cache.update(kv, kv, self.layer_idx, kwargs=keywords)[0]
        kv, indices = kv[:, 0], masks[INDICES]
        if self.compressor is not None:
            entries, seen = compression.compress(
                self.compressor, x, q_residual, position_ids, masks["compression"], cache, kv.shape[1]
            )
            kv, indices = torch.cat([kv, entries], 1), torch.cat([indices, seen], 2)

        out = sparse_attention(
            q, kv.to(q.dtype), indices, self.sinks, scale=self.scaling, cos_sin=table, norm_eps=norm_eps
        )
        if out.requires_grad:
            # The queries are a layer's largest activation, and come from one of its smallest.
            if norm_eps is not None and is_bare(self.q_b_proj, torch.nn.Linear):
                recipe = partial(products.linear_again, q.shape, q.dtype)
                recompute(out, q, recipe, q_residual, self.q_b_proj.weight, self.q_b_proj.bias)
            if has_foreign(self.o_a_proj._forward_pre_hooks.values()) or not reaches_class(self.o_a_proj):
                out = out.clone()  # the backward needs it, and this is where heads are ablated in place
        return self.o_b_proj(self.o_a_proj(out.view(*x.shape[:2], self.config.o_groups, -1)).flatten(2))
