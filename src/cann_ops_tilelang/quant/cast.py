"""A change of dtype, with no scales."""

import torch
from torch import Tensor

from cann_ops_tilelang.quant.ascend import cast as ascend
from cann_ops_tilelang.quant.cpu import cast as cpu
from cann_ops_tilelang.quant.cuda import cast as cuda
from cann_ops_tilelang.runtime import Call, Launchers, check, gradient_of, operator

_launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)

_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn


def cast(x: Tensor, dtype: torch.dtype, stochastic_rounding: bool = False) -> Tensor:
    """Return a new contiguous tensor with the values of `x` in `dtype`, rounded to nearest with ties to even.

    In `float8_e4m3fn`, large and infinite values saturate at ±448. NaN stays NaN. The gradient passes straight through,
    as that of `Tensor.to` does.

    Args:
        x: Of any shape, in fp32, bf16, fp16 or `float8_e4m3fn`.
        dtype: One of the same four.
        stochastic_rounding: Round each magnitude up with a probability equal to its distance from the value below, in
            steps. It is for fp32 to bf16, and for any wider dtype to e4m3. The random number is a hash of the element's
            position and of the 128 elements around it, so a call repeats, with the same bits on every back end.
    """
    return _cast(x, dtype, stochastic_rounding)


@operator()
def _cast(call: Call, x: Tensor, dtype: torch.dtype, stochastic_rounding: bool) -> Tensor:
    check.dtype("x", x, _DTYPES)
    check.one_of("dtype", dtype, _DTYPES)
    if stochastic_rounding and (dtype.itemsize >= x.itemsize or dtype == torch.float16):
        raise ValueError(
            f"stochastic_rounding is for fp32 to bf16 and for a wider dtype to e4m3, got {x.dtype} to {dtype}"
        )
    result = call.empty(x.shape, dtype)
    if x.numel():
        _launch(call, x=x, result=result, is_stochastic=stochastic_rounding)
    return result


@gradient_of(_cast)
def _gradient(grad: Tensor) -> Tensor:
    return grad  # autograd converts it to the dtype of x
