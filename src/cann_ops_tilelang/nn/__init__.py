"""Trainable layers, and the differentiable functions that they are made of."""

from cann_ops_tilelang.nn import functional, reference
from cann_ops_tilelang.nn.activation import SwiGLU
from cann_ops_tilelang.nn.engram import EngramGate, NgramEmbedding
from cann_ops_tilelang.nn.functional import (
    add_rms_norm,
    engram_gate,
    fake_quantize,
    linear_cross_entropy,
    mhc_apply_mix,
    mhc_expand,
    mhc_head,
    mhc_mixes,
    mhc_post,
    mhc_pre,
    moe_combine,
    moe_dispatch,
    moe_route,
    rms_norm,
    rope,
    sinkhorn,
    sparse_attention,
    swiglu,
)
from cann_ops_tilelang.nn.hyper_connection import HyperConnection, HyperHead
from cann_ops_tilelang.nn.norm import RMSNorm
from cann_ops_tilelang.nn.optim import EngramSinkhorn
from cann_ops_tilelang.nn.quantized.experts import QuantizedExperts
from cann_ops_tilelang.nn.quantized.linear import QuantizedLinear
from cann_ops_tilelang.nn.rotary import RotaryEmbedding

__all__ = [
    "EngramGate",
    "EngramSinkhorn",
    "HyperConnection",
    "HyperHead",
    "NgramEmbedding",
    "QuantizedExperts",
    "QuantizedLinear",
    "RMSNorm",
    "RotaryEmbedding",
    "SwiGLU",
    "add_rms_norm",
    "engram_gate",
    "fake_quantize",
    "functional",
    "linear_cross_entropy",
    "mhc_apply_mix",
    "mhc_expand",
    "mhc_head",
    "mhc_mixes",
    "mhc_post",
    "mhc_pre",
    "moe_combine",
    "moe_dispatch",
    "moe_route",
    "reference",
    "rms_norm",
    "rope",
    "sinkhorn",
    "sparse_attention",
    "swiglu",
]
