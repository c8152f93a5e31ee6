"""Attention: sparse attention, its indexer, and the rotary embedding."""

# The rest is written by scripts/generate_exports.py.

from cann_ops_tilelang.attention.lightning_indexer import lightning_indexer
from cann_ops_tilelang.attention.rope import apply_rotary, rotary_embedding
from cann_ops_tilelang.attention.sparse_attention import sparse_attention_backward, sparse_attention_forward

__all__ = [
    "apply_rotary",
    "lightning_indexer",
    "rotary_embedding",
    "sparse_attention_backward",
    "sparse_attention_forward",
]
