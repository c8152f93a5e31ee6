"""The kernels that split the logits into mixes, in the layout of `lane_groups`."""

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.mhc.ascend import lane_groups as G
from cann_ops_tilelang.mhc.ascend import mix_tiling
from cann_ops_tilelang.mhc.ascend.lane_groups import Lanes, each, moved
from cann_ops_tilelang.mhc.ascend.mix_tiling import STAGES
from cann_ops_tilelang.mhc.logits import logit_count

PRE, POST, COMB = SEGMENTS = 0, 1, 2
"""The segments of the logits. Each is also the number of its first row."""

PARAMETERS = 2 * A.LANES  # whole registers that hold the logits of the most streams


@T.macro
def load_parameter(parameter: A.Buffer) -> A.Buffer:
    """Return `mhc_scale` or `mhc_base` in UB."""
    parameter_ub = T.alloc_shared((PARAMETERS,), "float32")
    T.copy(parameter, parameter_ub[: parameter.shape[0]])
    return parameter_ub


@T.macro
def coefficients(scale_ub: A.Buffer, base_ub: A.Buffer, row: int, lanes: Lanes) -> tuple[A.Expr, A.Expr]:
    """Return the scale and the base of a row of logits."""
    scale = S.vld(scale_ub[min(row, COMB)], "BRC_B32")
    base = S.vgather2(base_ub[0], moved(lanes.column, row * lanes.streams), lanes.is_column)
    return scale, base


@T.macro
def mix(row: int, logits: A.Expr, scale: A.Expr, base: A.Expr, post_mult: A.Expr, pre_eps: A.Expr) -> A.Expr:
    """Return the mix that a row of logits stands for."""
    z = S.vadd(S.vmul(logits, scale), base)
    if row == PRE:
        return S.vadds(A.sigmoid(z)[0], pre_eps)
    if row == POST:
        return S.vmuls(A.sigmoid(z)[0], post_mult)
    return z


def _place_in_mix(row: int, streams: int) -> tuple[int, int, int]:
    """Return a row's segment, the elements of a token in that segment's tensor, and where the row starts in them."""
    return (row, streams, 0) if row < COMB else (COMB, streams * streams, (row - COMB) * streams)


@T.macro
def _split_row(
    row: int,
    input_ub: A.Buffer,
    mixes_ub: tuple[A.Buffer, ...],
    affine: tuple[A.Expr, A.Expr],
    lanes: Lanes,
    count: A.Expr,
    post_mult: A.Expr,
    pre_eps: A.Expr,
) -> None:
    segment, stride, start = _place_in_mix(row, lanes.streams)
    logits = logit_count(lanes.streams)
    sources, targets = G.places(lanes, logits), G.places(lanes, stride)
    for first in T.serial(0, count, mix_tiling.group_tokens(lanes.streams)):
        x = S.vgather2(input_ub[0, 0], moved(sources, first * logits + row * lanes.streams), lanes.is_column)
        value = mix(row, x, *affine, post_mult, pre_eps)
        S.vscatter(value, mixes_ub[segment][0, 0], moved(targets, first * stride + start), lanes.is_column)


@ascend.kernel
def split_forward(streams: int) -> A.PrimFunc:
    tokens, logits, size = T.dynamic("tokens"), logit_count(streams), streams * streams
    most = mix_tiling.split_tokens(streams)

    @T.prim_func
    def split_forward(
        input_mixes: T.Tensor((tokens, logits), "float32"),
        mhc_scale: T.Tensor((3,), "float32"),
        mhc_base: T.Tensor((logits,), "float32"),
        pre_layer_mix: T.Tensor((tokens, streams), "float32"),
        post_layer_mix: T.Tensor((tokens, streams), "float32"),
        comb_res_mix: T.Tensor((tokens, size), "float32"),
        post_mult: T.float32,
        pre_eps: T.float32,
        tile: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(tile <= most)
            scale_ub, base_ub = load_parameter(mhc_scale), load_parameter(mhc_base)
            input_ub = T.alloc_shared((most, logits), "float32")
            pre_ub = T.alloc_shared((most, streams), "float32")
            post_ub = T.alloc_shared((most, streams), "float32")
            comb_ub = T.alloc_shared((most, size), "float32")
            T.annotate_buffer_versions(dict.fromkeys((input_ub, pre_ub, post_ub, comb_ub), STAGES))

            for task in T.Persistent([T.ceildiv(tokens, tile)], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(pre_layer_mix)
                T.assume_no_conflict(post_layer_mix)
                T.assume_no_conflict(comb_res_mix)
                t = task * tile
                count = T.min(tile, tokens - t)
                T.copy(input_mixes[t : t + count, :], input_ub[:count, :])
                with T.SimdVF():
                    lanes = G.lanes_of(streams)
                    for row in each(streams + 2):
                        affine = coefficients(scale_ub, base_ub, row, lanes)
                        _split_row(row, input_ub, (pre_ub, post_ub, comb_ub), affine, lanes, count, post_mult, pre_eps)
                T.copy(pre_ub[:count, :], pre_layer_mix[t : t + count, :])
                T.copy(post_ub[:count, :], post_layer_mix[t : t + count, :])
                T.copy(comb_ub[:count, :], comb_res_mix[t : t + count, :])

    return split_forward
