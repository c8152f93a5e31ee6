"""From a token's logits to its three mixes: into the sublayer, out of it, and between the streams."""

from torch import Tensor

from cann_ops_tilelang.mhc.ascend import pre_split_mixes as ascend
from cann_ops_tilelang.mhc.cpu import pre_split_mixes as cpu
from cann_ops_tilelang.mhc.cuda import pre_split_mixes as cuda
from cann_ops_tilelang.mhc.logits import logit_count
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator

STREAMS = Limit("stream count", cpu=64, ascend=ascend.MOST_STREAMS, cuda=64)
BACKWARD_STREAMS = Limit("stream count", cpu=64, ascend=ascend.MOST_STREAMS, cuda=cuda.MOST_BACKWARD_STREAMS)

launch_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)
launch_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)


def mhc_pre_split_mixes_forward(
    input_mixes: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    pre_layer_mix: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    mhc_post_mult_value: float,
    mhc_pre_eps: float,
) -> None:
    """Write the three mixes. With M streams, a token's logits are segments of M, M and M², each with its own scale:

        z[t, j]              = input_mixes[t, j] * mhc_scale[segment of j] + mhc_base[j]
        pre_layer_mix[t, m]  = sigmoid(z[t, m]) + mhc_pre_eps
        post_layer_mix[t, m] = sigmoid(z[t, M + m]) * mhc_post_mult_value
        comb_res_mix[t, i]   = z[t, 2M + i]

    Args:
        input_mixes: `(tokens, 2M + M²)`. Every tensor is fp32, and those written are contiguous.
        mhc_scale: `(3,)`.
        mhc_base: `(2M + M²,)`.
        pre_layer_mix: `(tokens, M)`.
        post_layer_mix: `(tokens, M)`.
        comb_res_mix: `(tokens, M²)`, for `mhc_sinkhorn_forward`.
        mhc_post_mult_value: Finite.
        mhc_pre_eps: Finite, zero or more.
    """
    mixes = pre_layer_mix, post_layer_mix, comb_res_mix
    _mhc_pre_split_mixes_forward(input_mixes, mhc_scale, mhc_base, *mixes, mhc_post_mult_value, mhc_pre_eps)


def mhc_pre_split_mixes_backward(
    pre_layer_mix_grad: Tensor,
    post_layer_mix_grad: Tensor,
    comb_res_mix_grad: Tensor,
    input_mixes: Tensor,
    pre_layer_mix: Tensor,
    post_layer_mix: Tensor,
    mhc_scale: Tensor,
    input_mixes_grad: Tensor,
    mhc_scale_grad: Tensor,
    mhc_base_grad: Tensor,
    mhc_post_mult_value: float,
    mhc_pre_eps: float,
) -> None:
    """Write the gradients of `mhc_pre_split_mixes_forward`, whose results give back its sigmoids.

    With s = pre_layer_mix - mhc_pre_eps and u = post_layer_mix / mhc_post_mult_value, the gradient e of z is

        e[t, m]      = pre_layer_mix_grad[t, m] * s * (1 - s)
        e[t, M + m]  = post_layer_mix_grad[t, m] * mhc_post_mult_value * u * (1 - u)
        e[t, 2M + i] = comb_res_mix_grad[t, i]

        input_mixes_grad[t, j] = e[t, j] * mhc_scale[segment of j]
        mhc_scale_grad[c]      = Σ_t Σ_(j in segment c) e[t, j] * input_mixes[t, j]
        mhc_base_grad[j]       = Σ_t e[t, j]

    Each gradient is like its tensor in the forward. These three are contiguous and overwritten, the sums with zeros if
    there is no token. `mhc_post_mult_value` must not be zero.
    """
    mix_grads = pre_layer_mix_grad, post_layer_mix_grad, comb_res_mix_grad
    saved = input_mixes, pre_layer_mix, post_layer_mix, mhc_scale
    gradients = input_mixes_grad, mhc_scale_grad, mhc_base_grad
    _mhc_pre_split_mixes_backward(*mix_grads, *saved, *gradients, mhc_post_mult_value, mhc_pre_eps)


@operator("pre_layer_mix", "post_layer_mix", "comb_res_mix")
def _mhc_pre_split_mixes_forward(
    call: Call,
    input_mixes: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    pre_layer_mix: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    mhc_post_mult_value: float,
    mhc_pre_eps: float,
) -> None:
    tokens, streams = _check_inputs(input_mixes, pre_layer_mix, mhc_scale, mhc_post_mult_value, mhc_pre_eps)
    check.tensor("mhc_base", mhc_base, check.FP32, (logit_count(streams),))
    check.output("pre_layer_mix", pre_layer_mix, check.FP32, (tokens, streams))
    check.output("post_layer_mix", post_layer_mix, check.FP32, (tokens, streams))
    check.output("comb_res_mix", comb_res_mix, check.FP32, (tokens, streams * streams))
    STREAMS.require(call, streams)
    if tokens:
        launch_forward(
            call,
            input_mixes=input_mixes,
            mhc_scale=mhc_scale,
            mhc_base=mhc_base,
            pre_layer_mix=pre_layer_mix,
            post_layer_mix=post_layer_mix,
            comb_res_mix=comb_res_mix,
            post_mult=mhc_post_mult_value,
            pre_eps=mhc_pre_eps,
        )


@operator("input_mixes_grad", "mhc_scale_grad", "mhc_base_grad")
def _mhc_pre_split_mixes_backward(
    call: Call,
    pre_layer_mix_grad: Tensor,
    post_layer_mix_grad: Tensor,
    comb_res_mix_grad: Tensor,
    input_mixes: Tensor,
    pre_layer_mix: Tensor,
    post_layer_mix: Tensor,
    mhc_scale: Tensor,
    input_mixes_grad: Tensor,
    mhc_scale_grad: Tensor,
    mhc_base_grad: Tensor,
    mhc_post_mult_value: float,
    mhc_pre_eps: float,
) -> None:
    tokens, streams = shape = _check_inputs(input_mixes, pre_layer_mix, mhc_scale, mhc_post_mult_value, mhc_pre_eps)
    if mhc_post_mult_value == 0:
        raise ValueError("mhc_post_mult_value must not be zero in the backward, which divides by it")
    check.tensor("pre_layer_mix", pre_layer_mix, check.FP32, shape)
    check.tensor("post_layer_mix", post_layer_mix, check.FP32, shape)
    check.tensor("pre_layer_mix_grad", pre_layer_mix_grad, check.FP32, shape)
    check.tensor("post_layer_mix_grad", post_layer_mix_grad, check.FP32, shape)
    check.tensor("comb_res_mix_grad", comb_res_mix_grad, check.FP32, (tokens, streams * streams))
    check.output("input_mixes_grad", input_mixes_grad, check.FP32, input_mixes.shape)
    check.output("mhc_scale_grad", mhc_scale_grad, check.FP32, (3,))
    check.output("mhc_base_grad", mhc_base_grad, check.FP32, (logit_count(streams),))
    BACKWARD_STREAMS.require(call, streams)
    if tokens:
        launch_backward(
            call,
            pre_layer_mix_grad=pre_layer_mix_grad,
            post_layer_mix_grad=post_layer_mix_grad,
            comb_res_mix_grad=comb_res_mix_grad,
            input_mixes=input_mixes,
            pre_layer_mix=pre_layer_mix,
            post_layer_mix=post_layer_mix,
            mhc_scale=mhc_scale,
            input_mixes_grad=input_mixes_grad,
            mhc_scale_grad=mhc_scale_grad,
            mhc_base_grad=mhc_base_grad,
            post_mult=mhc_post_mult_value,
            pre_eps=mhc_pre_eps,
        )
    else:
        mhc_scale_grad.detach().zero_()
        mhc_base_grad.detach().zero_()


def _check_inputs(
    input_mixes: Tensor, pre_layer_mix: Tensor, mhc_scale: Tensor, mhc_post_mult_value: float, mhc_pre_eps: float
) -> tuple[int, int]:
    tokens = check.axes("input_mixes", input_mixes, check.FP32, "tokens", "logits")[0]
    streams = check.axes("pre_layer_mix", pre_layer_mix, check.FP32, "tokens", "streams")[1]
    check.not_empty("pre_layer_mix", pre_layer_mix.shape, first_axis=1)
    check.tensor("input_mixes", input_mixes, check.FP32, (tokens, logit_count(streams)))
    check.tensor("mhc_scale", mhc_scale, check.FP32, (3,))
    check.finite("mhc_post_mult_value", mhc_post_mult_value)
    check.not_negative("mhc_pre_eps", mhc_pre_eps)
    return tokens, streams
