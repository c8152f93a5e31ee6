"""Llama, and the models that share its classes, such as SmolLM2."""

from transformers.models.llama import modeling_llama as plain

from cann_ops_tilelang.integrations.transformers.parts import attention, feed_forward, norms


class LlamaRMSNorm(norms.Norm, plain.LlamaRMSNorm):
    pass


class LlamaAttention(attention.DenseAttention, plain.LlamaAttention):
    pass


class LlamaMLP(feed_forward.Mlp, plain.LlamaMLP):
    pass
