"""The kernels of the mHC head. A task is one tile of tokens, and a register holds one stream of 64 of them."""

from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.mhc.ascend.tiling import HEAD_TOKENS, MAX_STREAMS
from cann_ops_tilelang.runtime import Call

_STAGES = 2
_BLOCK = 8  # fp32 elements in a block of UB, the least that a buffer takes

MOST_STREAMS = MAX_STREAMS


def forward(
    call: Call, *, input_mix: Tensor, mhc_scale: Tensor, mhc_base: Tensor, output_mix: Tensor, pre_eps: float
) -> None:
    tokens, streams = input_mix.shape
    inputs = (tensor.contiguous() for tensor in (input_mix, mhc_scale, mhc_base))
    head_mix_forward(streams)(*inputs, output_mix, pre_eps, min(call.cores, -(-tokens // HEAD_TOKENS)))


def backward(
    call: Call,
    *,
    output_mix_grad: Tensor,
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    input_mix_grad: Tensor,
    mhc_scale_grad_partial: Tensor,
    mhc_base_grad_partial: Tensor,
) -> None:
    inputs = (tensor.contiguous() for tensor in (output_mix_grad, input_mix, mhc_scale, mhc_base))
    head_mix_backward(input_mix.shape[1])(*inputs, input_mix_grad, mhc_scale_grad_partial, mhc_base_grad_partial)


@T.macro
def _lanes(first: A.Expr, m: A.Expr, count: A.Expr, streams: int) -> tuple[A.Expr, A.Expr]:
    """Return where stream `m` of the tokens from `first` lies in a tile, and which of them are among its `count`."""
    token = S.vci(first, "int32")
    places = T.reinterpret(S.vadds(S.vmuls(token, streams), m), "uint32x64")
    is_token = S.vcmps(token, count, op="lt")
    return places, is_token


@T.macro
def _sigmoid(x: A.Expr, scale: A.Expr, base: A.Expr) -> tuple[A.Expr, A.Expr]:
    return A.sigmoid(S.vadd(S.vmul(x, scale), base))


@ascend.kernel
def head_mix_forward(streams: int) -> A.PrimFunc:
    tokens = T.dynamic("tokens")

    @T.prim_func
    def head_mix_forward(
        input_mix: T.Tensor((tokens, streams), "float32"),
        mhc_scale: T.Tensor((1,), "float32"),
        mhc_base: T.Tensor((streams,), "float32"),
        output_mix: T.Tensor((tokens, streams), "float32"),
        eps: T.float32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            scale_ub = T.alloc_shared((_BLOCK,), "float32")
            base_ub = T.alloc_shared((MAX_STREAMS,), "float32")
            input_ub = T.alloc_shared((HEAD_TOKENS, streams), "float32")
            output_ub = T.alloc_shared((HEAD_TOKENS, streams), "float32")
            T.annotate_buffer_versions({input_ub: _STAGES, output_ub: _STAGES})
            T.copy(mhc_scale, scale_ub[:1])
            T.copy(mhc_base, base_ub[:streams])

            for tile in T.Persistent([T.ceildiv(tokens, HEAD_TOKENS)], cores, core, group_size=1, num_stages=_STAGES):
                T.assume_no_conflict(output_mix)
                T.copy(input_mix[tile * HEAD_TOKENS, 0], input_ub)
                with T.SimdVF():
                    scale = S.vld(scale_ub[0], "BRC_B32")
                    for m in T.serial(streams):
                        base = S.vld(base_ub[m], "BRC_B32")
                        for first in T.serial(0, HEAD_TOKENS, A.LANES):
                            places, is_token = _lanes(first, m, tokens - tile * HEAD_TOKENS, streams)
                            mix = _sigmoid(S.vgather2(input_ub[0, 0], places, is_token), scale, base)[0]
                            S.vscatter(S.vadds(mix, eps), output_ub[0, 0], places, is_token)
                T.copy(output_ub, output_mix[tile * HEAD_TOKENS, 0])

    return head_mix_forward


@ascend.kernel
def head_mix_backward(streams: int) -> A.PrimFunc:
    """Each partial has a core, which writes zeros if it gets no tile."""
    tokens, partials = T.dynamic("tokens"), T.dynamic("partials")

    @T.prim_func
    def head_mix_backward(
        output_mix_grad: T.Tensor((tokens, streams), "float32"),
        input_mix: T.Tensor((tokens, streams), "float32"),
        mhc_scale: T.Tensor((1,), "float32"),
        mhc_base: T.Tensor((streams,), "float32"),
        input_mix_grad: T.Tensor((tokens, streams), "float32"),
        mhc_scale_grad_partial: T.Tensor((partials, 1), "float32"),
        mhc_base_grad_partial: T.Tensor((partials, streams), "float32"),
    ) -> None:
        with T.Kernel(partials) as core:
            scale_ub = T.alloc_shared((_BLOCK,), "float32")
            base_ub = T.alloc_shared((MAX_STREAMS,), "float32")
            output_grad_ub = T.alloc_shared((HEAD_TOKENS, streams), "float32")
            input_ub = T.alloc_shared((HEAD_TOKENS, streams), "float32")
            input_grad_ub = T.alloc_shared((HEAD_TOKENS, streams), "float32")
            # The sums are kept by lane until the last tile.
            scale_sums_ub = T.alloc_shared((A.LANES,), "float32")
            base_sums_ub = T.alloc_shared((streams, A.LANES), "float32")
            scale_grad_ub = T.alloc_shared((_BLOCK,), "float32")
            base_grad_ub = T.alloc_shared((MAX_STREAMS,), "float32")
            staged = dict.fromkeys((output_grad_ub, input_ub, input_grad_ub), _STAGES)
            T.annotate_buffer_versions({**staged, scale_sums_ub: 1, base_sums_ub: 1})
            T.copy(mhc_scale, scale_ub[:1])
            T.copy(mhc_base, base_ub[:streams])
            with T.SimdVF():
                zero = S.vdup(0.0, "float32")
                S.vsts(scale_sums_ub[0], zero)
                for m in T.serial(streams):
                    S.vsts(base_sums_ub[m, 0], zero)

            tiles = T.ceildiv(tokens, HEAD_TOKENS)
            for tile in T.Persistent([tiles], partials, core, group_size=1, num_stages=_STAGES):
                T.assume_no_conflict(input_mix_grad)
                T.copy(output_mix_grad[tile * HEAD_TOKENS, 0], output_grad_ub)
                T.copy(input_mix[tile * HEAD_TOKENS, 0], input_ub)
                with T.SimdVF():
                    scale = S.vld(scale_ub[0], "BRC_B32")
                    scale_sum, base_sum = S.alloc_local((1,), "float32"), S.alloc_local((1,), "float32")
                    scale_sum[0] = S.vld(scale_sums_ub[0])
                    for m in T.serial(streams):
                        base = S.vld(base_ub[m], "BRC_B32")
                        base_sum[0] = S.vld(base_sums_ub[m, 0])
                        for first in T.serial(0, HEAD_TOKENS, A.LANES):
                            places, is_token = _lanes(first, m, tokens - tile * HEAD_TOKENS, streams)
                            x = S.vgather2(input_ub[0, 0], places, is_token)
                            mix, complement = _sigmoid(x, scale, base)
                            grad = S.vgather2(output_grad_ub[0, 0], places, is_token)
                            grad_logit = S.vmul(S.vmul(mix, complement), grad, is_token)
                            S.vscatter(S.vmul(grad_logit, scale), input_grad_ub[0, 0], places, is_token)
                            S.vmula(scale_sum[0], grad_logit, x)
                            base_sum[0] = S.vadd(base_sum[0], grad_logit)
                        S.vsts(base_sums_ub[m, 0], base_sum[0])
                    S.vsts(scale_sums_ub[0], scale_sum[0])
                T.copy(input_grad_ub, input_mix_grad[tile * HEAD_TOKENS, 0])

            with T.SimdVF():
                S.vsts(scale_grad_ub[0], S.vcadd(S.vld(scale_sums_ub[0])), dist="ONEPT_B32")
                for m in T.serial(streams):
                    S.vsts(base_grad_ub[m], S.vcadd(S.vld(base_sums_ub[m, 0])), dist="ONEPT_B32")
            T.copy(scale_grad_ub[:1], mhc_scale_grad_partial[core, :])
            T.copy(base_grad_ub[:streams], mhc_base_grad_partial[core, :])

    return head_mix_backward
