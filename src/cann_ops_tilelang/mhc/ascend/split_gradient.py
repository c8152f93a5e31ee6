"""The split's gradients. Each core sums over its own tokens, and a second launch adds the cores' sums in order."""

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.mhc.ascend import lane_groups as G
from cann_ops_tilelang.mhc.ascend import mix_tiling, split
from cann_ops_tilelang.mhc.ascend.lane_groups import each, moved
from cann_ops_tilelang.mhc.ascend.mix_tiling import MAX_PARTIALS, STAGES
from cann_ops_tilelang.mhc.ascend.split import COMB, PARAMETERS, PRE, SEGMENTS
from cann_ops_tilelang.mhc.logits import logit_count


@T.macro
def _through_sigmoid(row: int, grad: A.Expr, mix: A.Expr, post_mult: A.Expr, pre_eps: A.Expr) -> A.Expr:
    """Return the gradient of the pre or post mix's argument, from the mix itself."""
    one = S.vdup(1.0, "float32")
    if row == PRE:
        sigmoid = S.vsub(mix, S.vdup(pre_eps, "float32"))
        return S.vmul(S.vmul(grad, sigmoid), S.vsub(one, sigmoid))
    return S.vmul(S.vmul(grad, mix), S.vsub(one, A.divide(mix, S.vdup(post_mult, "float32"))))


@T.macro
def _reduce_lanes(scale_grad_ub: A.Buffer, base_grad_ub: A.Buffer, sums_ub: A.Buffer, streams: int) -> None:
    lanes = G.lanes_of(streams)
    over_tokens = G.partners(lanes, mix_tiling.span(streams), A.LANES)
    is_first_token = S.vcmps(lanes.index, streams, op="lt")
    for segment in SEGMENTS:
        S.vsts(scale_grad_ub[segment], S.vcadd(S.vld(sums_ub[segment, 0])), dist="ONEPT_B32")
    for row in T.serial(streams + 2):
        by_lane = S.vld(sums_ub[len(SEGMENTS) + row, 0])
        total = G.fold(S.vadd, by_lane, over_tokens)
        S.vscatter(total, base_grad_ub[0], moved(lanes.index, row * streams), is_first_token)


@ascend.kernel
def split_backward(streams: int) -> A.PrimFunc:
    """Each partial has a core."""
    tokens, partials = T.dynamic("tokens"), T.dynamic("partials")
    logits, size, group = logit_count(streams), streams * streams, mix_tiling.group_tokens(streams)
    most = mix_tiling.split_tokens(streams)

    @T.prim_func
    def split_backward(
        pre_layer_mix_grad: T.Tensor((tokens, streams), "float32"),
        post_layer_mix_grad: T.Tensor((tokens, streams), "float32"),
        comb_res_mix_grad: T.Tensor((tokens, size), "float32"),
        input_mixes: T.Tensor((tokens, logits), "float32"),
        pre_layer_mix: T.Tensor((tokens, streams), "float32"),
        post_layer_mix: T.Tensor((tokens, streams), "float32"),
        mhc_scale: T.Tensor((3,), "float32"),
        input_mixes_grad: T.Tensor((tokens, logits), "float32"),
        scale_partials: T.Tensor((partials, 3), "float32"),
        base_partials: T.Tensor((partials, logits), "float32"),
        post_mult: T.float32,
        pre_eps: T.float32,
        tile: T.int32,
    ) -> None:
        with T.Kernel(partials) as core:
            T.assume(tile <= most)
            scale_ub = split.load_parameter(mhc_scale)
            pre_grad_ub = T.alloc_shared((most, streams), "float32")
            post_grad_ub = T.alloc_shared((most, streams), "float32")
            comb_grad_ub = T.alloc_shared((most, size), "float32")
            input_ub = T.alloc_shared((most, logits), "float32")
            pre_ub = T.alloc_shared((most, streams), "float32")
            post_ub = T.alloc_shared((most, streams), "float32")
            input_grad_ub = T.alloc_shared((most, logits), "float32")
            # The sums of each scale, then of each row of the base, are kept by lane until the last tile.
            sums_ub = T.alloc_shared((len(SEGMENTS) + streams + 2, A.LANES), "float32")
            scale_grad_ub = T.alloc_shared((PARAMETERS,), "float32")
            base_grad_ub = T.alloc_shared((PARAMETERS,), "float32")
            grads_ub, mixes_ub = (pre_grad_ub, post_grad_ub, comb_grad_ub), (pre_ub, post_ub)
            staged = dict.fromkeys((*grads_ub, *mixes_ub, input_ub, input_grad_ub), STAGES)
            T.annotate_buffer_versions({**staged, sums_ub: 1})
            with T.SimdVF():
                zero = S.vdup(0.0, "float32")
                for index in T.serial(sums_ub.shape[0]):
                    S.vsts(sums_ub[index, 0], zero)

            for task in T.Persistent([T.ceildiv(tokens, tile)], partials, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(input_mixes_grad)
                t = task * tile
                count = T.min(tile, tokens - t)
                T.copy(pre_layer_mix_grad[t : t + count, :], pre_grad_ub[:count, :])
                T.copy(post_layer_mix_grad[t : t + count, :], post_grad_ub[:count, :])
                T.copy(comb_res_mix_grad[t : t + count, :], comb_grad_ub[:count, :])
                T.copy(input_mixes[t : t + count, :], input_ub[:count, :])
                T.copy(pre_layer_mix[t : t + count, :], pre_ub[:count, :])
                T.copy(post_layer_mix[t : t + count, :], post_ub[:count, :])
                with T.SimdVF():
                    lanes = G.lanes_of(streams)
                    in_logits = G.places(lanes, logits)
                    in_vector, in_matrix = G.places(lanes, streams), G.places(lanes, size)
                    scales = S.alloc_local((len(SEGMENTS),), "float32")
                    for segment in SEGMENTS:
                        scales[segment] = S.vld(scale_ub[segment], "BRC_B32")
                    sums = S.alloc_local((sums_ub.shape[0],), "float32")
                    for index in T.unroll(sums_ub.shape[0], explicit=True):
                        sums[index] = S.vld(sums_ub[index, 0])
                    for first in T.serial(0, count, group):
                        # A gather gives zeros elsewhere, which add nothing to the sums.
                        is_real = S.vcmps(lanes.token, count - first, lanes.is_column, op="lt")
                        in_mix = moved(in_vector, first * streams)
                        for row in each(streams + 2):
                            if row < COMB:
                                mix_grad = S.vgather2(grads_ub[row][0, 0], in_mix, is_real)
                                mix = S.vgather2(mixes_ub[row][0, 0], in_mix, is_real)
                                grad = _through_sigmoid(row, mix_grad, mix, post_mult, pre_eps)
                            else:
                                in_comb = moved(in_matrix, first * size + (row - COMB) * streams)
                                grad = S.vgather2(comb_grad_ub[0, 0], in_comb, is_real)
                            places = moved(in_logits, first * logits + row * streams)
                            S.vscatter(S.vmul(grad, scales[min(row, COMB)]), input_grad_ub[0, 0], places, is_real)
                            S.vmula(sums[min(row, COMB)], grad, S.vgather2(input_ub[0, 0], places, is_real))
                            sums[len(SEGMENTS) + row] = S.vadd(sums[len(SEGMENTS) + row], grad)
                    for index in T.unroll(sums_ub.shape[0], explicit=True):
                        S.vsts(sums_ub[index, 0], sums[index])
                T.copy(input_grad_ub[:count, :], input_mixes_grad[t : t + count, :])

            with T.SimdVF():
                _reduce_lanes(scale_grad_ub, base_grad_ub, sums_ub, streams)
            T.copy(scale_grad_ub[:3], scale_partials[core, :])
            T.copy(base_grad_ub[:logits], base_partials[core, :])

    return split_backward


@T.macro
def _add_rows(partials: A.Buffer, result: A.Buffer) -> None:
    count, width = partials.shape
    partials_ub = T.alloc_shared((MAX_PARTIALS, PARAMETERS), "float32")
    result_ub = T.alloc_shared((PARAMETERS,), "float32")
    T.copy(partials, partials_ub[:count, :width])
    with T.SimdVF():
        total = S.alloc_local((1,), "float32")
        for start in T.serial(0, width, A.LANES):
            total[0] = S.vld(partials_ub[0, start])
            for index in T.serial(count - 1):
                total[0] = S.vadd(total[0], S.vld(partials_ub[index + 1, start]))
            S.vsts(result_ub[start], total[0])
    T.copy(result_ub[:width], result)


@ascend.kernel
def add_partials() -> A.PrimFunc:
    partials, logits = T.dynamic("partials"), T.dynamic("logits")

    @T.prim_func
    def add_partials(
        scale_partials: T.Tensor((partials, 3), "float32"),
        base_partials: T.Tensor((partials, logits), "float32"),
        mhc_scale_grad: T.Tensor((3,), "float32"),
        mhc_base_grad: T.Tensor((logits,), "float32"),
    ) -> None:
        with T.Kernel(1):
            T.assume(partials <= MAX_PARTIALS)
            T.assume(logits <= PARAMETERS)
            _add_rows(scale_partials, mhc_scale_grad)
            _add_rows(base_partials, mhc_base_grad)

    return add_partials
