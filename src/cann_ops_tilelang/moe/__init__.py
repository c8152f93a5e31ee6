"""Mixture of experts: routing tokens to experts, and moving them to and from the experts' rows."""

# The rest is written by scripts/generate_exports.py.

from cann_ops_tilelang.moe.expansion import expand_to_fused, expand_to_fused_with_sf
from cann_ops_tilelang.moe.mapping import get_fused_mapping
from cann_ops_tilelang.moe.reduction import reduce_fused

__all__ = ["expand_to_fused", "expand_to_fused_with_sf", "get_fused_mapping", "reduce_fused"]
