"""The kernel from the projection's sums to the mixes and the layer's input."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.cpu.mixing import apply_mix
from cann_ops_tilelang.mhc.cpu.sinkhorn import normalize
from cann_ops_tilelang.mhc.cpu.token_groups import reciprocal_rms, scales_of, tokens_of, write_gates
from cann_ops_tilelang.mhc.logits import logit_count
from cann_ops_tilelang.runtime import Call


def forward(
    call: Call,
    *,
    gemm_out_mul: Tensor,
    gemm_out_sqrsum: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    comb_mix: Tensor,
    layer_input: Tensor,
    rms_eps: float,
    pre_eps: float,
    sinkhorn_eps: float,
    post_mult: float,
    repeat: int,
) -> None:
    tokens, streams, hidden = residual.shape
    traffic = residual.nbytes + layer_input.nbytes
    size = min(isa.current().lanes, -(-tokens // cpu.threads_for(tokens, traffic)))
    bypasses_cache = cpu.should_stream(layer_input, hidden * residual.itemsize)
    tensors = gemm_out_mul, gemm_out_sqrsum, mhc_scale, mhc_base, residual, post_mix, comb_mix, layer_input
    scalars = rms_eps, pre_eps, sinkhorn_eps, post_mult, repeat
    big_fuse(residual.dtype, streams)(-(-tokens // size), traffic, *tensors, *scalars, size, bypasses_cache)


@cpu.kernel
def big_fuse(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    """A task has `size` tokens: fewer than the lanes, if a thread would otherwise have none."""
    (tokens, hidden), logits = V.sizes("tokens", "hidden"), logit_count(streams)

    @T.prim_func
    def big_fuse(
        task: T.int64,
        gemm_out_mul: T.Tensor((tokens, logits), "float32"),
        gemm_out_sqrsum: T.Tensor((tokens,), "float32"),
        mhc_scale: T.Tensor((3,), "float32"),
        mhc_base: T.Tensor((logits,), "float32"),
        residual: T.Tensor((tokens, streams, hidden), V.storage(dtype)),
        post_mix: T.Tensor((tokens, streams), "float32"),
        comb_mix: T.Tensor((tokens, streams * streams), "float32"),
        layer_input: T.Tensor((tokens, hidden), V.storage(dtype)),
        rms_eps: T.float32,
        pre_eps: T.float32,
        sinkhorn_eps: T.float32,
        post_mult: T.float32,
        repeat: T.int64,
        size: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            first, count = tokens_of(task, size, tokens)
            scales, z = scales_of(mhc_scale, streams), T.alloc_local((V.lanes(), logits), "float32")
            for token in T.serial(count):
                rstd = V.keep(reciprocal_rms(gemm_out_sqrsum[first + token], streams * hidden, rms_eps))
                for j in T.serial(logits):
                    z[token, j] = V.keep(gemm_out_mul[first + token, j] * rstd) * scales[j] + mhc_base[j]
            pre = T.alloc_local((V.lanes(), streams), "float32")
            write_gates(pre, 0, z, count, 0, 1.0, pre_eps)
            write_gates(post_mix, first, z, count, streams, post_mult, 0.0)
            normalize(comb_mix[first, 0], z[0, 2 * streams], count, streams, repeat, sinkhorn_eps)
            for token in T.serial(count):
                apply_mix(residual, first + token, pre, token, layer_input, bypasses_cache)

    return big_fuse
