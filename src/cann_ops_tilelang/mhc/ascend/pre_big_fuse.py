"""The fused kernel. A task finds the mixes of up to one group of tokens, then streams their rows through UB.

The first rows load while Sinkhorn runs. Tasks are smaller than a group if that spreads the rows over more cores.
"""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.mhc.ascend import lane_groups as G
from cann_ops_tilelang.mhc.ascend import mix_tiling, sinkhorn, split
from cann_ops_tilelang.mhc.ascend.lane_groups import each, moved
from cann_ops_tilelang.mhc.ascend.mix_tiling import FUSED_STAGES, STAGES
from cann_ops_tilelang.mhc.ascend.pre_apply_mix import mix_streams
from cann_ops_tilelang.mhc.ascend.rmsnorm import rstd
from cann_ops_tilelang.mhc.ascend.tiling import even_tiles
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
    inputs = (tensor.contiguous() for tensor in (gemm_out_mul, gemm_out_sqrsum, mhc_scale, mhc_base, residual))
    scalars = rms_eps, pre_eps, sinkhorn_eps, post_mult, repeat, 1 / (streams * hidden)
    row_tiles = even_tiles(hidden, mix_tiling.fused_width(residual.dtype, streams))
    tasks = mix_tiling.spread(tokens, call.cores, mix_tiling.group_tokens(streams))
    big_fuse(residual.dtype, streams)(*inputs, post_mix, comb_mix, layer_input, *scalars, *row_tiles, *tasks)


@ascend.kernel
def big_fuse(dtype: torch.dtype, streams: int) -> A.PrimFunc:
    """`per_element` is 1 / (streams * hidden). A token's row is `tiles` tiles of `columns` columns.

    A macro renames its argument, and launches bind by name, so the macros must not call two epsilons the same.
    """
    tokens, hidden = T.dynamic("tokens"), T.dynamic("hidden")
    element, width = A.element(dtype), mix_tiling.fused_width(dtype, streams)
    logits, size, group = logit_count(streams), streams * streams, mix_tiling.group_tokens(streams)

    @T.prim_func
    def big_fuse(
        gemm_out_mul: T.Tensor((tokens, logits), "float32"),
        gemm_out_sqrsum: T.Tensor((tokens,), "float32"),
        mhc_scale: T.Tensor((3,), "float32"),
        mhc_base: T.Tensor((logits,), "float32"),
        residual: T.Tensor((tokens, streams, hidden), element),
        post_mix: T.Tensor((tokens, streams), "float32"),
        comb_mix: T.Tensor((tokens, size), "float32"),
        layer_input: T.Tensor((tokens, hidden), element),
        rms_eps: T.float32,
        pre_eps: T.float32,
        sinkhorn_eps: T.float32,
        post_mult: T.float32,
        repeat: T.int32,
        per_element: T.float32,
        tiles: T.int32,
        columns: T.int32,
        tile: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(tile <= group)
            T.assume(columns <= width)
            scale_ub, base_ub = split.load_parameter(mhc_scale), split.load_parameter(mhc_base)
            out_mul_ub = T.alloc_shared((group, logits), "float32")
            sqrsum_ub = T.alloc_shared((A.LANES,), "float32")
            pre_ub = T.alloc_shared((A.LANES,), "float32")
            post_ub = T.alloc_shared((group, streams), "float32")
            comb_ub = T.alloc_shared((group, size), "float32")
            residual_ub = T.alloc_shared((streams, width), element)
            layer_input_ub = T.alloc_shared((width,), element)
            T.annotate_buffer_versions(dict.fromkeys((out_mul_ub, sqrsum_ub, pre_ub, post_ub, comb_ub), STAGES))
            T.annotate_buffer_versions({residual_ub: FUSED_STAGES, layer_input_ub: FUSED_STAGES})

            for task in T.Persistent([T.ceildiv(tokens, tile)], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(post_mix)
                T.assume_no_conflict(comb_mix)
                t = task * tile
                count = T.min(tile, tokens - t)
                T.copy(gemm_out_mul[t : t + count, :], out_mul_ub[:count, :])
                T.copy(gemm_out_sqrsum[t : t + count], sqrsum_ub[:count])
                with T.SimdVF():
                    lanes = G.lanes_of(streams)
                    r = rstd(S.vselr(S.vld(sqrsum_ub[0]), lanes.token), per_element, rms_eps)
                    in_logits = G.places(lanes, logits)
                    matrix = S.alloc_local((streams,), "float32")
                    for row in each(streams + 2):
                        x = S.vmul(S.vgather2(out_mul_ub[0, 0], moved(in_logits, row * streams), lanes.is_column), r)
                        mix = split.mix(row, x, *split.coefficients(scale_ub, base_ub, row, lanes), post_mult, pre_eps)
                        if row == split.PRE:
                            S.vsts(pre_ub[0], mix)
                        elif row == split.POST:
                            S.vscatter(mix, post_ub[0, 0], moved(G.places(lanes, streams)), lanes.is_column)
                        else:
                            matrix[row - split.COMB] = mix
                    sinkhorn.normalise(matrix, lanes, sinkhorn.along_rows(lanes), repeat, sinkhorn_eps)
                    G.store_matrix(comb_ub, G.places(lanes, size), 0, lanes, matrix)
                T.copy(post_ub[:count, :], post_mix[t : t + count, :])
                T.copy(comb_ub[:count, :], comb_mix[t : t + count, :])

                for member in T.Pipelined(count, num_stages=FUSED_STAGES):
                    pre = member * mix_tiling.span(streams)
                    for piece in T.Pipelined(tiles, num_stages=FUSED_STAGES):
                        T.assume_no_conflict(layer_input, cross=True)
                        first = piece * columns
                        length = T.min(columns, hidden - first)
                        T.copy(
                            residual[t + member, :, first : first + length],
                            residual_ub[:, :length],
                            l2_cache_ctrl=A.READ_ONCE,
                        )
                        with T.SimdVF():
                            mix_streams(layer_input_ub[0], pre_ub[pre], residual_ub, length)
                        T.copy(layer_input_ub[:length], layer_input[t + member, first : first + length])

    return big_fuse
