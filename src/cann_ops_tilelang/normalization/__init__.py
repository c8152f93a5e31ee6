"""Normalization: RMSNorm and LayerNorm, fused with the residual sum and the FP8 cast."""

# The rest is written by scripts/generate_exports.py.

from cann_ops_tilelang.normalization.norm import layer_norm_fn, norm_fn
from cann_ops_tilelang.normalization.norm_backward import norm_backward
from cann_ops_tilelang.normalization.norm_forward import norm_forward, norm_forward_and_per_token_cast

__all__ = ["layer_norm_fn", "norm_backward", "norm_fn", "norm_forward", "norm_forward_and_per_token_cast"]
