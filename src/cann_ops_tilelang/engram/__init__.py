"""Engram: the hash that looks n-grams up, the gate that adds their value to each stream, and the tables' optimizer."""

# The rest is written by scripts/generate_exports.py.

from cann_ops_tilelang.engram.engram_fused_weight import engram_fused_weight
from cann_ops_tilelang.engram.engram_gate import engram_gate_bwd, engram_gate_fwd
from cann_ops_tilelang.engram.engram_grad_w_reduce import engram_grad_w_reduce
from cann_ops_tilelang.engram.engram_hash import engram_hash
from cann_ops_tilelang.engram.engram_sinkhorn import (
    engram_sinkhorn_finalize,
    engram_sinkhorn_momentum_update,
    engram_sinkhorn_step,
    engram_sinkhorn_step_reduce,
)

__all__ = [
    "engram_fused_weight",
    "engram_gate_bwd",
    "engram_gate_fwd",
    "engram_grad_w_reduce",
    "engram_hash",
    "engram_sinkhorn_finalize",
    "engram_sinkhorn_momentum_update",
    "engram_sinkhorn_step",
    "engram_sinkhorn_step_reduce",
]
