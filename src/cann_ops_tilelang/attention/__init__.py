"""Attention: the rotary embedding of queries and keys."""

# The rest is written by scripts/generate_exports.py.

from cann_ops_tilelang.attention.rope import apply_rotary, rotary_embedding

__all__ = ["apply_rotary", "rotary_embedding"]
