"""Manifold hyper-connections (mHC), which widen a model's residual into several mixed streams."""

from cann_ops_tilelang.mhc.expand import expand_to_mhc_backward, expand_to_mhc_forward
from cann_ops_tilelang.mhc.head_compute_mix import mhc_head_compute_mix_backward, mhc_head_compute_mix_forward

__all__ = [
    "expand_to_mhc_backward",
    "expand_to_mhc_forward",
    "mhc_head_compute_mix_backward",
    "mhc_head_compute_mix_forward",
]
