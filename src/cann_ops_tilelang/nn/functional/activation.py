"""SwiGLU."""

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.nn.functional.common import converted, flat, shape_of
from cann_ops_tilelang.quant.swiglu_forward import activation
from cann_ops_tilelang.runtime import check


def swiglu(
    x: Tensor,
    weights: Tensor | None = None,
    *,
    clamp_value: float | None = None,
    psum_num_tokens_per_expert: Tensor | None = None,
    alignment: int | None = None,
) -> Tensor:
    """Return `silu(gate) * value * weights[..., None]`, where `gate, value = x.chunk(2, -1)`, rounded once.

    Args:
        x: `(..., 2 * hidden)`, bf16 or fp32. The result has its dtype.
        weights: `(...)`, one for each row, used in fp32.
        clamp_value: A limit on the gate from above, and on the value's magnitude.
        psum_num_tokens_per_expert: As in `swiglu_forward`: the rows that no expert has give zeros, and get zeros.
        alignment: That of the experts' rows, by default `config.get_token_alignment()`.
    """
    if not shape_of("x", x, check.ACTIVATIONS):
        raise ValueError("x must have shape (..., 2 * hidden), got ()")
    if weights is not None:
        weights = converted("weights", weights, torch.float32, x.shape[:-1]).flatten()
    layout = psum_num_tokens_per_expert, config.get_token_alignment() if alignment is None else alignment
    fmt = "bf16" if x.dtype == torch.bfloat16 else "fp32"
    y, _ = activation(flat(x, 1), fmt, *layout, weights, None, clamp_value, False)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])
