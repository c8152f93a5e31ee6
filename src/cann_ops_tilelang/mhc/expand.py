"""The entry of an mHC model: one embedding becomes several equal streams."""

from torch import Tensor

from cann_ops_tilelang.mhc.ascend import expand as ascend
from cann_ops_tilelang.mhc.cpu import expand as cpu
from cann_ops_tilelang.mhc.cuda import expand as cuda
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator

STREAMS = Limit("stream count", cpu=1024, ascend=1024, cuda=1024)
BACKWARD_STREAMS = Limit("stream count", cpu=1024, ascend=ascend.MOST_BACKWARD_STREAMS, cuda=1024)

launch_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)
launch_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)


def expand_to_mhc_forward(x: Tensor, output: Tensor) -> None:
    """Write `output[t, m, d] = x[t, d]`, bit for bit.

    Args:
        x: `(tokens, hidden)`, bf16 or fp32.
        output: `(tokens, streams, hidden)` in the same dtype, contiguous.
    """
    _expand_to_mhc_forward(x, output)


def expand_to_mhc_backward(output_grad: Tensor, x_grad: Tensor) -> None:
    """Write `x_grad[t, d] = Σ_m output_grad[t, m, d]`, added in fp32 in the order of m and rounded once.

    Args:
        output_grad: `(tokens, streams, hidden)`, bf16 or fp32.
        x_grad: `(tokens, hidden)` in the same dtype, contiguous. It is overwritten, not added to.
    """
    _expand_to_mhc_backward(output_grad, x_grad)


@operator("output")
def _expand_to_mhc_forward(call: Call, x: Tensor, output: Tensor) -> None:
    tokens, hidden = check.axes("x", x, check.ACTIVATIONS, "tokens", "hidden")
    streams = check.axes("output", output, (x.dtype,), "tokens", "streams", "hidden")[1]
    check.output("output", output, (x.dtype,), (tokens, streams, hidden))
    check.not_empty("output", output.shape, first_axis=1)
    STREAMS.require(call, streams)
    if tokens:
        launch_forward(call, x=x, output=output)


@operator("x_grad")
def _expand_to_mhc_backward(call: Call, output_grad: Tensor, x_grad: Tensor) -> None:
    tokens, streams, hidden = shape = check.axes(
        "output_grad", output_grad, check.ACTIVATIONS, "tokens", "streams", "hidden"
    )
    check.not_empty("output_grad", shape, first_axis=1)
    check.output("x_grad", x_grad, (output_grad.dtype,), (tokens, hidden))
    BACKWARD_STREAMS.require(call, streams)
    if tokens:
        launch_backward(call, output_grad=output_grad, x_grad=x_grad)
