"""The mix into a sublayer: a token's streams collapse into one."""

import torch
from torch import Tensor

from cann_ops_tilelang.mhc.ascend import pre_apply_mix as ascend
from cann_ops_tilelang.mhc.cpu import pre_apply_mix as cpu
from cann_ops_tilelang.mhc.cuda import pre_apply_mix as cuda
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator

STREAMS = Limit("stream count", cpu=1024, ascend=ascend.MOST_STREAMS, cuda=cuda.MOST_STREAMS)

launch_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)
launch_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)


def mhc_pre_apply_mix_forward(x: Tensor, mix: Tensor, o: Tensor) -> None:
    """Write `o[t, d] = Σ_m mix[t, m] * x[t, m, d]`, added in fp32 in the order of m and rounded once.

    Args:
        x: `(tokens, streams, hidden)`, bf16 or fp32.
        mix: `(tokens, streams)` fp32.
        o: `(tokens, hidden)` in the dtype of `x`, contiguous.
    """
    _mhc_pre_apply_mix_forward(x, mix, o)


def mhc_pre_apply_mix_backward(o_grad: Tensor, x: Tensor, mix: Tensor, x_grad: Tensor) -> Tensor:
    """Add to the gradient of `x`, and return that of `mix`:

        x_grad[t, m, d] += mix[t, m] * o_grad[t, d]
        mix_grad[t, m]   = Σ_d o_grad[t, d] * x[t, m, d]

    Each gradient is like its tensor in `mhc_pre_apply_mix_forward`. `x_grad` is contiguous and added to, so the caller
    initialises it.
    """
    return _mhc_pre_apply_mix_backward(o_grad, x, mix, x_grad)


@operator("o")
def _mhc_pre_apply_mix_forward(call: Call, x: Tensor, mix: Tensor, o: Tensor) -> None:
    tokens, streams, hidden = _check_inputs(x, mix)
    check.output("o", o, (x.dtype,), (tokens, hidden))
    STREAMS.require(call, streams)
    if tokens:
        launch_forward(call, x=x, mix=mix, o=o)


@operator("x_grad")
def _mhc_pre_apply_mix_backward(call: Call, o_grad: Tensor, x: Tensor, mix: Tensor, x_grad: Tensor) -> Tensor:
    tokens, streams, hidden = shape = _check_inputs(x, mix)
    check.tensor("o_grad", o_grad, (x.dtype,), (tokens, hidden))
    check.output("x_grad", x_grad, (x.dtype,), shape)
    STREAMS.require(call, streams)
    mix_grad = call.empty((tokens, streams), torch.float32)
    if tokens:
        launch_backward(call, o_grad=o_grad, x=x, mix=mix, x_grad=x_grad, mix_grad=mix_grad)
    return mix_grad


def _check_inputs(x: Tensor, mix: Tensor) -> torch.Size:
    shape = check.axes("x", x, check.ACTIVATIONS, "tokens", "streams", "hidden")
    check.not_empty("x", shape, first_axis=1)
    check.tensor("mix", mix, check.FP32, shape[:2])
    return shape
