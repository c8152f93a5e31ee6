"""For inference: all that lies between the projection and the sublayer, in one pass."""

from torch import Tensor

from cann_ops_tilelang.mhc.ascend import pre_big_fuse as ascend
from cann_ops_tilelang.mhc.cpu import pre_big_fuse as cpu
from cann_ops_tilelang.mhc.cuda import pre_big_fuse as cuda
from cann_ops_tilelang.mhc.logits import logit_count
from cann_ops_tilelang.mhc.sinkhorn import ROUNDS, STREAMS
from cann_ops_tilelang.runtime import Call, Launchers, check, operator

launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)


def mhc_pre_big_fuse(
    gemm_out_mul: Tensor,
    gemm_out_sqrsum: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    comb_mix: Tensor,
    layer_input: Tensor,
    rms_eps: float,
    mhc_pre_eps: float,
    mhc_sinkhorn_eps: float,
    mhc_post_mult_value: float,
    sinkhorn_repeat: int,
    n_splits: int = 16,
) -> None:
    """Write a sublayer's input and the two mixes that follow it, from the results of `mhc_gemm_with_sqrsum_forward`.

    It does the work of `mhc_reduce_partials_and_rmsnorm_forward` with groups of streams * hidden,
    `mhc_pre_split_mixes_forward`, `mhc_sinkhorn_forward` and `mhc_pre_apply_mix_forward`, whose docstrings have the
    formulas and the scalars. The last bits may differ from theirs.

    Args:
        gemm_out_mul: `(1, tokens, 2M + M²)` fp32, for M streams.
        gemm_out_sqrsum: `(1, tokens)` fp32.
        mhc_scale: `(3,)` fp32.
        mhc_base: `(2M + M²,)` fp32.
        residual: `(tokens, M, hidden)`, bf16 or fp32.
        post_mix: `(tokens, M)` fp32. The three that are written are contiguous.
        comb_mix: `(tokens, M²)` fp32: the matrix after Sinkhorn, row by row.
        layer_input: `(tokens, hidden)` in the dtype of `residual`.
        n_splits: Positive. It has no effect; CANN's library takes it.
    """
    inputs = gemm_out_mul, gemm_out_sqrsum, mhc_scale, mhc_base, residual
    constants = rms_eps, mhc_pre_eps, mhc_sinkhorn_eps, mhc_post_mult_value, sinkhorn_repeat
    _mhc_pre_big_fuse(*inputs, post_mix, comb_mix, layer_input, *constants, n_splits)


@operator("post_mix", "comb_mix", "layer_input")
def _mhc_pre_big_fuse(
    call: Call,
    gemm_out_mul: Tensor,
    gemm_out_sqrsum: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    comb_mix: Tensor,
    layer_input: Tensor,
    rms_eps: float,
    mhc_pre_eps: float,
    mhc_sinkhorn_eps: float,
    mhc_post_mult_value: float,
    sinkhorn_repeat: int,
    n_splits: int,
) -> None:
    shape = check.axes("residual", residual, check.ACTIVATIONS, "tokens", "streams", "hidden")
    check.not_empty("residual", shape, first_axis=1)
    tokens, streams, hidden = shape
    check.tensor("gemm_out_mul", gemm_out_mul, check.FP32, (1, tokens, logit_count(streams)))
    check.tensor("gemm_out_sqrsum", gemm_out_sqrsum, check.FP32, (1, tokens))
    check.tensor("mhc_scale", mhc_scale, check.FP32, (3,))
    check.tensor("mhc_base", mhc_base, check.FP32, (logit_count(streams),))
    check.output("post_mix", post_mix, check.FP32, (tokens, streams))
    check.output("comb_mix", comb_mix, check.FP32, (tokens, streams * streams))
    check.output("layer_input", layer_input, (residual.dtype,), (tokens, hidden))
    check.not_negative("rms_eps", rms_eps)
    check.not_negative("mhc_pre_eps", mhc_pre_eps)
    check.not_negative("mhc_sinkhorn_eps", mhc_sinkhorn_eps)
    check.finite("mhc_post_mult_value", mhc_post_mult_value)
    check.count("sinkhorn_repeat", sinkhorn_repeat)
    check.count("n_splits", n_splits)
    STREAMS.require(call, streams)
    ROUNDS.require(call, sinkhorn_repeat)
    if call.is_real and tokens:
        launch(
            call,
            gemm_out_mul=gemm_out_mul[0],
            gemm_out_sqrsum=gemm_out_sqrsum[0],
            mhc_scale=mhc_scale,
            mhc_base=mhc_base,
            residual=residual,
            post_mix=post_mix,
            comb_mix=comb_mix,
            layer_input=layer_input,
            rms_eps=rms_eps,
            pre_eps=mhc_pre_eps,
            sinkhorn_eps=mhc_sinkhorn_eps,
            post_mult=mhc_post_mult_value,
            repeat=sinkhorn_repeat,
        )
