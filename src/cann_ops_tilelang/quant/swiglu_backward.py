"""The gradients of SwiGLU: of a plain input, and of a quantized one, fused with the token cast."""

from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.codec import fusion, layout, recipes
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.codec.quantized import Quantized, QuantTensor
from cann_ops_tilelang.quant import swiglu_rows
from cann_ops_tilelang.quant.ascend import swiglu_backward as ascend
from cann_ops_tilelang.quant.cpu import swiglu as cpu
from cann_ops_tilelang.quant.cuda import swiglu as cuda
from cann_ops_tilelang.runtime import Call, Launchers, check, operator

_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)


def swiglu_backward(
    x: Tensor,
    act_x_grad: Tensor,
    fmt: str,
    psum_num_tokens_per_expert: Tensor | None = None,
    topk_weights: Tensor | None = None,
    routed_scaling_factor: float | None = None,
    clamp_value: float | None = None,
    do_recompute: bool = False,
) -> tuple[Tensor, ...]:
    """Return `(x_grad,)` of `swiglu_forward`, then `weight_grad` if there are weights, then `act_out` if asked for.

    With the forward's clamped `gate` and `value`, its weight `w`, and `s = sigmoid(gate)`:

        h                     = act_x_grad[t, d] * w * s
        x_grad[t, d]          = h * value * (1 + gate * (1 - s)), or 0 if the gate was above the clamp
        x_grad[t, hidden + d] = h * gate, or 0 if the value was beyond the clamp
        weight_grad[t]        = routed_scaling_factor * Σ_d act_x_grad[t, d] * gate * s * value

    `x_grad` is `(rows, 2 * hidden)` and `weight_grad` is `(rows,)` in fp32. All results are zero in the rows that no
    expert has, and those are not read.

    Args:
        x: `(rows, 2 * hidden)` or `(batch, tokens, 2 * hidden)`, bf16 or fp32.
        act_x_grad: The gradient of the forward's result, in the dtype of `x`: any shape with `rows * hidden` elements.
        fmt: The dtype of `x_grad` and `act_out`, `"bf16"` or `"fp32"`.
        do_recompute: Also return the forward's result, with its bits.
    """
    rows = psum_num_tokens_per_expert, config.get_token_alignment(), topk_weights, routed_scaling_factor, clamp_value
    x_grad, *others = gradients(swiglu_rows.without_batches(x), act_x_grad, fmt, *rows, do_recompute)
    return x_grad, *_wanted(others, topk_weights, do_recompute)


def swiglu_backward_and_per_token_cast(
    x: QuantTensor,
    act_x_grad: Tensor,
    fmt: str,
    num_per_channels: int,
    psum_num_tokens_per_expert: Tensor | None = None,
    topk_weights: Tensor | None = None,
    routed_scaling_factor: float | None = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    clamp_value: float | None = None,
    do_recompute: bool = False,
) -> tuple[Any, ...]:
    """Return `(x_grad, (data, sf))`, then `weight_grad` and `act_out` as `swiglu_backward` does.

    That runs on the fp32 values of `x`. The pair is `per_token_cast` of the fp32 gradient, byte for byte, and the three
    flags describe its scales. `x_grad` and `act_out` are rounded to bf16.

    Args:
        x: e4m3 codes shaped as in `swiglu_backward`, and the scales of their `(rows, 2 * hidden)` matrix.
        act_x_grad: bf16 or fp32.
        fmt: `"e4m3"`.
        num_per_channels: The group of both `x` and the result. It divides `hidden`.
    """
    codes, scales = layout.split_pair(x)
    rows = psum_num_tokens_per_expert, config.get_token_alignment(), topk_weights, routed_scaling_factor, clamp_value
    cast = num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0, recipes.clamp_for(fmt)
    data, sf, x_grad, *others = _swiglu_backward_and_per_token_cast(
        swiglu_rows.without_batches(codes), scales, act_x_grad, fmt, *rows, do_recompute, *cast
    )
    return x_grad, (data, sf), *_wanted(others, topk_weights, do_recompute)


def _wanted(others: list[Tensor], topk_weights: Tensor | None, do_recompute: bool) -> list[Tensor]:
    """The operators return an empty tensor for each result that a call does not have."""
    return others[0 if topk_weights is not None else 1 : 2 if do_recompute else 1]


@operator()
def _swiglu_backward(
    call: Call,
    x: Tensor,
    act_x_grad: Tensor,
    fmt: str,
    psum_num_tokens_per_expert: Tensor | None,
    alignment: int,
    topk_weights: Tensor | None,
    routed_scaling_factor: float | None,
    clamp_value: float | None,
    do_recompute: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = swiglu_rows.halves("x", check.axes("x", x, check.ACTIVATIONS, "rows", "2 * hidden"))
    check.dtype("act_x_grad", act_x_grad, (x.dtype,))
    options = psum_num_tokens_per_expert, alignment, topk_weights, routed_scaling_factor, clamp_value
    rows = swiglu_rows.checked(call, shape[0], *options)
    return _differentiate(call, x, act_x_grad, shape, rows, swiglu_rows.float_format(fmt), do_recompute, None)


gradients = _swiglu_backward
"""For the forward's derivative, which gives the forward's alignment."""


@operator()
def _swiglu_backward_and_per_token_cast(
    call: Call,
    data: Tensor,
    sf: Tensor,
    act_x_grad: Tensor,
    fmt: str,
    psum_num_tokens_per_expert: Tensor | None,
    alignment: int,
    topk_weights: Tensor | None,
    routed_scaling_factor: float | None,
    clamp_value: float | None,
    do_recompute: bool,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    clamp: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    check.one_of("fmt", fmt, ("e4m3",))
    check.dtype("data", data, (torch.float8_e4m3fn,))
    check.dtype("act_x_grad", act_x_grad, check.ACTIVATIONS)
    x = layout.pair(data, sf, (1, layout.group_size("num_per_channels", num_per_channels)))
    shape, flags = swiglu_rows.halves("data", x.shape), (use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    if shape[1] % num_per_channels:
        raise ValueError(f"num_per_channels must divide the {shape[1]} columns of a half of x, got {num_per_channels}")
    options = psum_num_tokens_per_expert, alignment, topk_weights, routed_scaling_factor, clamp_value
    rows = swiglu_rows.checked(call, shape[0], *options)
    cast, pair = fusion.token_cast(call, x.shape, E4M3, num_per_channels, *flags, clamp)
    return *pair, *_differentiate(call, x, act_x_grad, shape, rows, torch.bfloat16, do_recompute, cast)


def _differentiate(
    call: Call,
    x: Tensor | Quantized,
    act_x_grad: Tensor,
    shape: tuple[int, int],
    rows: swiglu_rows.Rows,
    dtype: torch.dtype,
    do_recompute: bool,
    cast: fusion.Fusion | None,
) -> tuple[Tensor, Tensor, Tensor]:
    count, hidden = shape
    if act_x_grad.numel() != count * hidden:
        raise ValueError(f"act_x_grad must have shape {shape}, or as many elements, got {tuple(act_x_grad.shape)}")
    x_grad, act_out = call.empty((count, 2 * hidden), dtype), call.empty(shape if do_recompute else (0,), dtype)
    weight_grad = (call.empty if hidden else call.zeros)((0 if rows.topk_weights is None else count,), torch.float32)
    if call.is_real and act_x_grad.numel():
        _backward(
            call,
            x=x,
            act_x_grad=act_x_grad.reshape(shape),
            rows=rows,
            x_grad=x_grad,
            weight_grad=None if rows.topk_weights is None else weight_grad,
            act_out=act_out if do_recompute else None,
            fusion=cast,
        )
    return x_grad, weight_grad, act_out
