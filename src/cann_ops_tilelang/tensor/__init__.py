"""Tensors: gathering and unbinding rows."""

# The rest is written by scripts/generate_exports.py.

from cann_ops_tilelang.tensor.gather import gather
from cann_ops_tilelang.tensor.unbind import unbind

__all__ = ["gather", "unbind"]
