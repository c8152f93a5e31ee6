"""Loss: the cross entropy of logits."""

# The rest is written by scripts/generate_exports.py.

from cann_ops_tilelang.loss.cross_entropy import cross_entropy_forward

__all__ = ["cross_entropy_forward"]
