"""Qwen3's mixtures of experts."""

from transformers.models.qwen3_moe import modeling_qwen3_moe as plain

from cann_ops_tilelang.integrations.transformers.parts import attention, feed_forward, norms, routers


class Qwen3MoeRMSNorm(norms.Norm, plain.Qwen3MoeRMSNorm):
    pass


class Qwen3MoeAttention(attention.DenseAttention, plain.Qwen3MoeAttention):
    pass


class Qwen3MoeMLP(feed_forward.Mlp, plain.Qwen3MoeMLP):
    pass


class Qwen3MoeTopKRouter(routers.SoftmaxRouter, plain.Qwen3MoeTopKRouter):
    pass


class Qwen3MoeExperts(feed_forward.Experts, plain.Qwen3MoeExperts):
    pass
