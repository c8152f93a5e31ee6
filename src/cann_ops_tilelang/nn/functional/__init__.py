"""Differentiable functions. They take any leading dimensions, and have first derivatives only."""

from cann_ops_tilelang.nn.functional.activation import swiglu
from cann_ops_tilelang.nn.functional.attention import sparse_attention
from cann_ops_tilelang.nn.functional.experts import moe_combine, moe_dispatch, moe_route
from cann_ops_tilelang.nn.functional.gate import engram_gate
from cann_ops_tilelang.nn.functional.loss import linear_cross_entropy
from cann_ops_tilelang.nn.functional.mixes import mhc_head, mhc_mixes, mhc_pre, sinkhorn
from cann_ops_tilelang.nn.functional.norm import add_rms_norm, rms_norm
from cann_ops_tilelang.nn.functional.quantization import fake_quantize
from cann_ops_tilelang.nn.functional.rotary import rope
from cann_ops_tilelang.nn.functional.streams import mhc_apply_mix, mhc_expand, mhc_post

__all__ = [
    "add_rms_norm",
    "engram_gate",
    "fake_quantize",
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
    "rms_norm",
    "rope",
    "sinkhorn",
    "sparse_attention",
    "swiglu",
]
