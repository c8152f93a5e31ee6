"""Attention: sparse attention with its indexer and its compression, attention over spans, and the rotary embedding."""

# The rest is written by scripts/generate_exports.py.

from cann_ops_tilelang.attention.compression import compress_backward, compress_forward
from cann_ops_tilelang.attention.lightning_indexer import lightning_indexer
from cann_ops_tilelang.attention.rope import apply_rotary, rotary_embedding
from cann_ops_tilelang.attention.span_attention import span_attention_backward, span_attention_forward
from cann_ops_tilelang.attention.sparse_attention import sparse_attention_backward, sparse_attention_forward

__all__ = [
    "apply_rotary",
    "compress_backward",
    "compress_forward",
    "lightning_indexer",
    "rotary_embedding",
    "span_attention_backward",
    "span_attention_forward",
    "sparse_attention_backward",
    "sparse_attention_forward",
]
