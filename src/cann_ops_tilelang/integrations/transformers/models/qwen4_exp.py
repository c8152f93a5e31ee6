"""`qwen4_exp`: its n-gram gate, and its feed-forward layers."""

from transformers.models.qwen4_exp import modeling_qwen4_exp as plain

from cann_ops_tilelang.integrations.transformers.parts import feed_forward, ngram_gate, routers


class Qwen4ExpTextPLELayer(
    ngram_gate.NgramGate, plain.Qwen4ExpTextPLELayer, modeling=plain, norm=plain.Qwen4ExpTextRMSNorm
):
    pass


class Qwen4ExpTextMLP(feed_forward.Mlp, plain.Qwen4ExpTextMLP):
    pass


class Qwen4ExpTextTopKRouter(routers.SoftmaxRouter, plain.Qwen4ExpTextTopKRouter):
    pass


class Qwen4ExpTextExperts(feed_forward.Experts, plain.Qwen4ExpTextExperts):
    pass
