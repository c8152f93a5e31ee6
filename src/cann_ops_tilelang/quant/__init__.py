"""Quantization: casts to and from FP8, FP4, NVFP4 and the MX formats, and SwiGLU."""

# The rest is written by scripts/generate_exports.py.

from cann_ops_tilelang.quant.batched_transpose_weight_sf import batched_transpose_weight_sf
from cann_ops_tilelang.quant.cast import cast
from cann_ops_tilelang.quant.cast_back import cast_back, per_token_cast_back
from cann_ops_tilelang.quant.common import nvfp4_importance, nvfp4_tensor_scale, unpack_from_e2m1fn_x2
from cann_ops_tilelang.quant.dynamic_mx_quant import dynamic_mx_dequant, dynamic_mx_quant
from cann_ops_tilelang.quant.nvfp4_cast import nvfp4_cast, nvfp4_cast_back
from cann_ops_tilelang.quant.per_block_cast import (
    per_block_cast,
    per_block_cast_with_precomputed_sf,
    per_block_cast_with_sf_only,
)
from cann_ops_tilelang.quant.per_block_cast_lossless import per_block_cast_lossless
from cann_ops_tilelang.quant.per_channel_cast import per_channel_cast
from cann_ops_tilelang.quant.per_token_cast import (
    per_token_cast,
    per_token_cast_with_precomputed_sf,
    per_token_cast_with_sf_only,
)
from cann_ops_tilelang.quant.per_token_cast_and_cast_back import per_token_cast_and_cast_back
from cann_ops_tilelang.quant.swiglu_backward import swiglu_backward, swiglu_backward_and_per_token_cast
from cann_ops_tilelang.quant.swiglu_forward import swiglu_forward, swiglu_forward_and_per_token_cast
from cann_ops_tilelang.quant.types import QuantTensor

__all__ = [
    "QuantTensor",
    "batched_transpose_weight_sf",
    "cast",
    "cast_back",
    "dynamic_mx_dequant",
    "dynamic_mx_quant",
    "nvfp4_cast",
    "nvfp4_cast_back",
    "nvfp4_importance",
    "nvfp4_tensor_scale",
    "per_block_cast",
    "per_block_cast_lossless",
    "per_block_cast_with_precomputed_sf",
    "per_block_cast_with_sf_only",
    "per_channel_cast",
    "per_token_cast",
    "per_token_cast_and_cast_back",
    "per_token_cast_back",
    "per_token_cast_with_precomputed_sf",
    "per_token_cast_with_sf_only",
    "swiglu_backward",
    "swiglu_backward_and_per_token_cast",
    "swiglu_forward",
    "swiglu_forward_and_per_token_cast",
    "unpack_from_e2m1fn_x2",
]
