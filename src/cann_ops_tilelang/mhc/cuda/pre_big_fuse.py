"""The kernel from the projection's sums to the mixes and the layer's input."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.mhc.cuda import sinkhorn
from cann_ops_tilelang.mhc.cuda.mixing import collapse, load_row, load_streams
from cann_ops_tilelang.mhc.logits import logit_count
from cann_ops_tilelang.runtime import Call

_THREADS = 128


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
    tensors = gemm_out_mul, gemm_out_sqrsum, mhc_scale, mhc_base, residual, post_mix, comb_mix, layer_input
    big_fuse(residual.dtype, *residual.shape[1:])(*tensors, rms_eps, pre_eps, sinkhorn_eps, post_mult, repeat)


@cuda.kernel
def big_fuse(dtype: torch.dtype, streams: int, hidden: int) -> C.PrimFunc:
    """The first blocks have a thread for each token's Sinkhorn, whose long chain then runs beside the other blocks.

    Each of those takes a token, and each of its threads works out the input mix for itself.
    """
    (tokens,) = C.sizes("tokens")
    row, logits = C.row(dtype, hidden, _THREADS), logit_count(streams)
    first_blocks = C.blocks(tokens, row.threads)

    @T.macro
    def load_logits(tensors: tuple[C.Buffer, ...], t: C.Expr, segment: int, rms_eps: C.Expr) -> C.Buffer:
        gemm_out_mul, gemm_out_sqrsum, scale, base = tensors
        count = streams**2 if segment == 2 else streams
        values, biases = (
            load_row(gemm_out_mul, (t, segment * streams), count),
            load_row(base, (segment * streams,), count),
        )
        rstd = C.rstd(gemm_out_sqrsum[t], streams * hidden, rms_eps)
        for j in T.unroll(count):
            values[j] = C.fma(values[j] * rstd, scale[segment], biases[j])
        return values

    @T.prim_func
    def big_fuse(
        gemm_out_mul: T.Tensor((tokens, logits), "float32"),
        gemm_out_sqrsum: T.Tensor((tokens,), "float32"),
        mhc_scale: T.Tensor((3,), "float32"),
        mhc_base: T.Tensor((logits,), "float32"),
        residual: T.Tensor((tokens, streams, hidden), row.element),
        post_mix: T.Tensor((tokens, streams), "float32"),
        comb_mix: T.Tensor((tokens, streams**2), "float32"),
        layer_input: T.Tensor((tokens, hidden), row.element),
        rms_eps: T.float32,
        pre_eps: T.float32,
        sinkhorn_eps: T.float32,
        post_mult: T.float32,
        repeat: T.int32,
    ) -> None:
        with T.Kernel(first_blocks + C.blocks(tokens, 1), threads=row.threads) as block:
            projection = gemm_out_mul, gemm_out_sqrsum, mhc_scale, mhc_base
            if block < first_blocks:
                token = C.item(block, row.threads)
                if token < tokens:
                    post = load_logits(projection, token, 1, rms_eps)
                    for m in T.unroll(streams):
                        post[m] = C.sigmoid(post[m])[0] * post_mult
                    C.move(post_mix[token, 0], post[0], streams)
                    comb = load_logits(projection, token, 2, rms_eps)
                    sinkhorn.iterate(comb, streams, repeat, sinkhorn_eps)
                    C.move(comb_mix[token, 0], comb[0], streams**2)
            else:
                t = C.wide(block - first_blocks)
                pre = load_logits(projection, t, 0, rms_eps)
                for m in T.unroll(streams):
                    pre[m] = C.sigmoid(pre[m])[0] + pre_eps
                for chunk in T.serial(row.chunks):
                    if row.has(chunk):
                        result = collapse(load_streams(residual, t, row.column(chunk), row.pack), pre)
                        C.move(layer_input[t, row.column(chunk)], result[0], row.pack)

    return big_fuse
