"""The head of an mHC model: the weights with which its streams collapse into one."""

import torch
from torch import Tensor

from cann_ops_tilelang.mhc.ascend import head_compute_mix as ascend
from cann_ops_tilelang.mhc.cpu import head_compute_mix as cpu
from cann_ops_tilelang.mhc.cuda import head_compute_mix as cuda
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator

STREAMS = Limit("stream count", cpu=1024, ascend=ascend.MOST_STREAMS, cuda=cuda.MOST_STREAMS)
PARTIALS = Limit("partial count", cpu=4096, ascend=4096, cuda=4096)

launch_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)
launch_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)

_TOKEN_BLOCK_SIZES = (0, 1, 2, 4, 8, 16, 32, 64)


def mhc_head_compute_mix_forward(
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    output_mix: Tensor,
    mhc_pre_eps: float,
    token_block_size: int = 0,
) -> None:
    """Write `output_mix[t, m] = sigmoid(input_mix[t, m] * mhc_scale[0] + mhc_base[m]) + mhc_pre_eps`.

    Args:
        input_mix: `(tokens, streams)`. Every tensor is fp32.
        mhc_scale: `(1,)`.
        mhc_base: `(streams,)`.
        output_mix: `(tokens, streams)`, contiguous.
        mhc_pre_eps: Finite, zero or more.
        token_block_size: 0 or a power of two up to 64. It has no effect; CANN's library takes it.
    """
    _mhc_head_compute_mix_forward(input_mix, mhc_scale, mhc_base, output_mix, mhc_pre_eps, token_block_size)


def mhc_head_compute_mix_backward(
    output_mix_grad: Tensor,
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    input_mix_grad: Tensor,
    mhc_scale_grad_partial: Tensor,
    mhc_base_grad_partial: Tensor,
    num_vec_cores: int,
    token_block_size: int = 0,
) -> None:
    """Write the gradients of `mhc_head_compute_mix_forward`. With s its sigmoid and e = s * (1 - s) * output_mix_grad:

        input_mix_grad[t, m]              = e[t, m] * mhc_scale[0]
        Σ_i mhc_scale_grad_partial[i, 0]  = Σ_t Σ_m e[t, m] * input_mix[t, m]
        Σ_i mhc_base_grad_partial[i, m]   = Σ_t e[t, m]

    The three buffers are contiguous and wholly overwritten. The caller sums the partials over axis 0.

    Args:
        output_mix_grad: `(tokens, streams)`. Every tensor is fp32.
        input_mix: As in the forward, and so are `mhc_scale`, `mhc_base` and `token_block_size`.
        input_mix_grad: `(tokens, streams)`.
        mhc_scale_grad_partial: `(num_vec_cores, 1)`.
        mhc_base_grad_partial: `(num_vec_cores, streams)`.
        num_vec_cores: The number of partials, usually `config.get_num_vector_cores()`, which bounds it on Ascend.
    """
    gradients = input_mix_grad, mhc_scale_grad_partial, mhc_base_grad_partial
    _mhc_head_compute_mix_backward(
        output_mix_grad, input_mix, mhc_scale, mhc_base, *gradients, num_vec_cores, token_block_size
    )


@operator("output_mix")
def _mhc_head_compute_mix_forward(
    call: Call,
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    output_mix: Tensor,
    mhc_pre_eps: float,
    token_block_size: int,
) -> None:
    tokens, streams = shape = _check_inputs(input_mix, mhc_scale, mhc_base, token_block_size)
    check.output("output_mix", output_mix, check.FP32, shape)
    check.not_negative("mhc_pre_eps", mhc_pre_eps)
    STREAMS.require(call, streams)
    if tokens:
        launch_forward(
            call,
            input_mix=input_mix,
            mhc_scale=mhc_scale,
            mhc_base=mhc_base,
            output_mix=output_mix,
            pre_eps=mhc_pre_eps,
        )


@operator("input_mix_grad", "mhc_scale_grad_partial", "mhc_base_grad_partial", needs_cores=True)
def _mhc_head_compute_mix_backward(
    call: Call,
    output_mix_grad: Tensor,
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    input_mix_grad: Tensor,
    mhc_scale_grad_partial: Tensor,
    mhc_base_grad_partial: Tensor,
    num_vec_cores: int,
    token_block_size: int,
) -> None:
    tokens, streams = shape = _check_inputs(input_mix, mhc_scale, mhc_base, token_block_size)
    if num_vec_cores < 1:
        raise ValueError(f"num_vec_cores must be positive, got {num_vec_cores}")
    if call.backend == "ascend" and num_vec_cores > call.cores:
        raise ValueError(f"num_vec_cores must not exceed the {call.cores} vector cores in use, got {num_vec_cores}")
    check.tensor("output_mix_grad", output_mix_grad, check.FP32, shape)
    check.output("input_mix_grad", input_mix_grad, check.FP32, shape)
    check.output("mhc_scale_grad_partial", mhc_scale_grad_partial, check.FP32, (num_vec_cores, 1))
    check.output("mhc_base_grad_partial", mhc_base_grad_partial, check.FP32, (num_vec_cores, streams))
    STREAMS.require(call, streams)
    PARTIALS.require(call, num_vec_cores)
    if tokens:
        launch_backward(
            call,
            output_mix_grad=output_mix_grad,
            input_mix=input_mix,
            mhc_scale=mhc_scale,
            mhc_base=mhc_base,
            input_mix_grad=input_mix_grad,
            mhc_scale_grad_partial=mhc_scale_grad_partial,
            mhc_base_grad_partial=mhc_base_grad_partial,
        )
    else:
        mhc_scale_grad_partial.detach().zero_()
        mhc_base_grad_partial.detach().zero_()


def _check_inputs(input_mix: Tensor, mhc_scale: Tensor, mhc_base: Tensor, token_block_size: int) -> torch.Size:
    shape = check.axes("input_mix", input_mix, check.FP32, "tokens", "streams")
    check.not_empty("input_mix", shape, first_axis=1)
    check.tensor("mhc_scale", mhc_scale, check.FP32, (1,))
    check.tensor("mhc_base", mhc_base, check.FP32, (shape[1],))
    check.one_of("token_block_size", token_block_size, _TOKEN_BLOCK_SIZES)
    return shape
