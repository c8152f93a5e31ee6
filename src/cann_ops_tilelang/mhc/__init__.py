"""Hyper-connections: the steps of mHC, which widens the residual into several mixed streams."""

# The rest is written by scripts/generate_exports.py.

from cann_ops_tilelang.mhc.expand import expand_to_mhc_backward, expand_to_mhc_forward
from cann_ops_tilelang.mhc.head_compute_mix import mhc_head_compute_mix_backward, mhc_head_compute_mix_forward
from cann_ops_tilelang.mhc.multilayer_recompute import mhc_multilayer_recompute
from cann_ops_tilelang.mhc.norm_fn import (
    mhc_fn_normw_merge_backward,
    mhc_fn_normw_merge_forward,
    mhc_gemm_with_sqrsum_backward,
    mhc_gemm_with_sqrsum_forward,
    mhc_reduce_partials_and_rmsnorm_backward,
    mhc_reduce_partials_and_rmsnorm_forward,
)
from cann_ops_tilelang.mhc.post import mhc_post_backward, mhc_post_forward
from cann_ops_tilelang.mhc.pre_apply_mix import mhc_pre_apply_mix_backward, mhc_pre_apply_mix_forward
from cann_ops_tilelang.mhc.pre_big_fuse import mhc_pre_big_fuse
from cann_ops_tilelang.mhc.pre_split_mixes import mhc_pre_split_mixes_backward, mhc_pre_split_mixes_forward
from cann_ops_tilelang.mhc.sinkhorn import mhc_sinkhorn_backward, mhc_sinkhorn_forward

__all__ = [
    "expand_to_mhc_backward",
    "expand_to_mhc_forward",
    "mhc_fn_normw_merge_backward",
    "mhc_fn_normw_merge_forward",
    "mhc_gemm_with_sqrsum_backward",
    "mhc_gemm_with_sqrsum_forward",
    "mhc_head_compute_mix_backward",
    "mhc_head_compute_mix_forward",
    "mhc_multilayer_recompute",
    "mhc_post_backward",
    "mhc_post_forward",
    "mhc_pre_apply_mix_backward",
    "mhc_pre_apply_mix_forward",
    "mhc_pre_big_fuse",
    "mhc_pre_split_mixes_backward",
    "mhc_pre_split_mixes_forward",
    "mhc_reduce_partials_and_rmsnorm_backward",
    "mhc_reduce_partials_and_rmsnorm_forward",
    "mhc_sinkhorn_backward",
    "mhc_sinkhorn_forward",
]
