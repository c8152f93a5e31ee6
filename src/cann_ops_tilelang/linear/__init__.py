"""Products: linear layers whose weights stay quantized, and the grouped product of a layer's experts."""
# The rest is written by scripts/generate_exports.py.

from cann_ops_tilelang.linear.grouped_linear import (
    grouped_linear,
    grouped_linear_backward,
    grouped_linear_weight_backward,
)
from cann_ops_tilelang.linear.quantized_linear import quantized_linear, quantized_linear_backward

__all__ = [
    "grouped_linear",
    "grouped_linear_backward",
    "grouped_linear_weight_backward",
    "quantized_linear",
    "quantized_linear_backward",
]
