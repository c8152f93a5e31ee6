"""The entry of an mHC model: one embedding becomes several equal streams."""

from torch import Tensor

from cann_ops_tilelang.runtime import Call, check, operator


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
    call.launch("expand_forward", x, output)


@operator("x_grad")
def _expand_to_mhc_backward(call: Call, output_grad: Tensor, x_grad: Tensor) -> None:
    shape = check.axes("output_grad", output_grad, check.ACTIVATIONS, "tokens", "streams", "hidden")
    check.not_empty("output_grad", shape, first_axis=1)
    check.output("x_grad", x_grad, (output_grad.dtype,), (shape[0], shape[2]))
    call.launch("expand_backward", output_grad, x_grad)
