"""The kernels of the mHC head."""

from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.mhc.cuda.columns import Columns, add_up, total
from cann_ops_tilelang.runtime import Call

MOST_STREAMS = 1024  # the backward has a thread for each


def forward(
    call: Call, *, input_mix: Tensor, mhc_scale: Tensor, mhc_base: Tensor, output_mix: Tensor, pre_eps: float
) -> None:
    head_mix_forward(input_mix.shape[1])(input_mix, mhc_scale, mhc_base, output_mix, pre_eps)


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
    inputs = output_mix_grad, input_mix, mhc_scale, mhc_base
    gradients = input_mix_grad, mhc_scale_grad_partial, mhc_base_grad_partial
    head_mix_backward(input_mix.shape[1])(*inputs, *gradients)


@cuda.kernel
def head_mix_forward(streams: int) -> C.PrimFunc:
    (tokens,) = C.sizes("tokens")

    @T.prim_func
    def head_mix_forward(
        input_mix: T.Tensor((tokens, streams), "float32"),
        mhc_scale: T.Tensor((1,), "float32"),
        mhc_base: T.Tensor((streams,), "float32"),
        output_mix: T.Tensor((tokens, streams), "float32"),
        pre_eps: T.float32,
    ) -> None:
        with T.Kernel(C.blocks(tokens * streams), threads=C.THREADS) as block:
            t, m = C.item(block) // streams, C.item(block) % streams
            if t < tokens:
                output_mix[t, m] = C.sigmoid(C.fma(input_mix[t, m], mhc_scale[0], mhc_base[m]))[0] + pre_eps

    return head_mix_forward


@cuda.kernel
def head_mix_backward(streams: int) -> C.PrimFunc:
    """A block makes one partial."""
    tokens, partials = C.sizes("tokens", "partials")
    columns = Columns(streams)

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
        with T.Kernel(C.blocks(partials, 1), threads=columns.threads) as block:
            m, own = columns.own(), C.floats(2)
            T.clear(own)
            for turn in T.serial(columns.turns(block, partials, tokens)):
                t = columns.token(block, partials, turn)
                x = input_mix[t, m]
                grad_logit = C.sigmoid(C.fma(x, mhc_scale[0], mhc_base[m]))[1] * output_mix_grad[t, m]
                input_mix_grad[t, m] = grad_logit * mhc_scale[0]
                own[0] += grad_logit
                own[1] = C.fma(grad_logit, x, own[1])
            sums = add_up(columns, own)
            if C.thread() < streams:
                mhc_base_grad_partial[block, m] = sums[0, m]
            if C.thread() == 0:
                mhc_scale_grad_partial[block, 0] = total(sums, 1, 0, streams)

    return head_mix_backward
