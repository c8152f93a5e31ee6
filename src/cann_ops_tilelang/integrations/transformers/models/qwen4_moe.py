"""`qwen4_moe`: its n-gram gate, and its feed-forward layers."""

from transformers.models.qwen4_moe import modeling_qwen4_moe as plain

from cann_ops_tilelang.integrations.transformers.parts import feed_forward, ngram_gate, routers


class Qwen4MoeTextPLELayer(
    ngram_gate.NgramGate, plain.Qwen4MoeTextPLELayer, modeling=plain, norm=plain.Qwen4MoeTextRMSNorm
):
    pass


class Qwen4MoeTextMLP(feed_forward.Mlp, plain.Qwen4MoeTextMLP):
    pass


class Qwen4MoeTextTopKRouter(routers.SoftmaxRouter, plain.Qwen4MoeTextTopKRouter):
    pass


class Qwen4MoeTextExperts(feed_forward.Experts, plain.Qwen4MoeTextExperts):
    pass
