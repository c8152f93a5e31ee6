"""DeepSeek-V3."""

from transformers.models.deepseek_v3 import modeling_deepseek_v3 as plain

from cann_ops_tilelang.integrations.transformers.parts import attention, feed_forward, norms, routers


class DeepseekV3RMSNorm(norms.Norm, plain.DeepseekV3RMSNorm):
    pass


class DeepseekV3Attention(attention.DenseAttention, plain.DeepseekV3Attention):
    pass


class DeepseekV3MLP(feed_forward.Mlp, plain.DeepseekV3MLP):
    pass


class DeepseekV3TopkRouter(routers.GroupedRouter, plain.DeepseekV3TopkRouter):
    pass


class DeepseekV3Experts(feed_forward.Experts, plain.DeepseekV3Experts):
    pass
