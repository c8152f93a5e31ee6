"""Mixture of experts: routing tokens to experts, and moving them to and from the experts' rows."""

# The rest is written by scripts/generate_exports.py.

from cann_ops_tilelang.moe.expansion import expand_to_fused, expand_to_fused_with_sf
from cann_ops_tilelang.moe.mapping import get_fused_mapping
from cann_ops_tilelang.moe.moe_topk_gate import moe_topk_gate, moe_topk_gate_forward
from cann_ops_tilelang.moe.moe_topk_gate_backward import moe_topk_gate_backward
from cann_ops_tilelang.moe.normalize_weight import normalize_weight
from cann_ops_tilelang.moe.reduction import reduce_fused, reduce_fused_backward
from cann_ops_tilelang.moe.topk_gate import topk_gate

__all__ = [
    "expand_to_fused",
    "expand_to_fused_with_sf",
    "get_fused_mapping",
    "moe_topk_gate",
    "moe_topk_gate_backward",
    "moe_topk_gate_forward",
    "normalize_weight",
    "reduce_fused",
    "reduce_fused_backward",
    "topk_gate",
]
