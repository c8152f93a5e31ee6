"""SwiGLU, by itself and fused with the token cast."""

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.codec import fusion, layout, recipes
from cann_ops_tilelang.codec.quantized import QuantTensor
from cann_ops_tilelang.quant import swiglu_rows
from cann_ops_tilelang.quant.ascend import swiglu_forward as ascend
from cann_ops_tilelang.quant.cpu import swiglu as cpu
from cann_ops_tilelang.quant.cuda import swiglu as cuda
from cann_ops_tilelang.quant.swiglu_backward import gradients
from cann_ops_tilelang.runtime import Call, Launchers, check, gradient_of, operator

_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)


def swiglu_forward(
    x: Tensor,
    fmt: str,
    psum_num_tokens_per_expert: Tensor | None = None,
    topk_weights: Tensor | None = None,
    routed_scaling_factor: float | None = None,
    clamp_value: float | None = None,
    clamped_count: Tensor | None = None,
) -> Tensor:
    """Return `(rows, hidden)` gated values, computed in fp32 and rounded once.

        gate    = min(x[t, d], clamp_value)
        value   = min(max(x[t, hidden + d], -clamp_value), clamp_value)
        y[t, d] = gate / (1 + exp(-gate)) * value * (topk_weights[t] * routed_scaling_factor)

    Args:
        x: `(rows, 2 * hidden)`, bf16 or fp32: the gates, then the values.
        fmt: The result's dtype, `"bf16"` or `"fp32"`.
        psum_num_tokens_per_expert: `(experts,)` int32, the row after each expert's last. An expert starts where the
            one before it ends, rounded up to `config.get_token_alignment()`. Rows that no expert has are not read, and
            their results are zero. If it is `None` or empty, every row counts.
        topk_weights: `(rows,)` fp32.
        routed_scaling_factor: It needs `topk_weights`.
        clamp_value: Positive. Without it nothing is clamped.
        clamped_count: `(4,)` int64, which needs `clamp_value`. Added to it are the numbers of gates above the clamp,
            of values above it, of values below its negative, and of all gates, in the rows that count.
    """
    _check_count(clamped_count, x)
    rows = psum_num_tokens_per_expert, config.get_token_alignment(), topk_weights, routed_scaling_factor, clamp_value
    y, counts = activation(x, fmt, *rows, clamped_count is not None)
    if clamped_count is not None:
        clamped_count.add_(counts)
    return y


def swiglu_forward_and_per_token_cast(
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    psum_num_tokens_per_expert: Tensor | None = None,
    topk_weights: Tensor | None = None,
    routed_scaling_factor: float | None = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    clamp_value: float | None = None,
    clamped_count: Tensor | None = None,
) -> QuantTensor:
    """Return `per_token_cast` of `swiglu_forward(x, "fp32", ...)`, byte for byte, from one kernel.

    A row that no expert has is cast as a row of zeros. Codes and scales carry no gradient.

    Args:
        fmt: `"e4m3"` or `"e2m1"`.
    """
    _check_count(clamped_count, x)
    rows = psum_num_tokens_per_expert, config.get_token_alignment(), topk_weights, routed_scaling_factor, clamp_value
    cast = num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0, recipes.clamp_for(fmt)
    data, sf, counts = _swiglu_forward_and_per_token_cast(x, fmt, *rows, clamped_count is not None, *cast)
    if clamped_count is not None:
        clamped_count.add_(counts)
    return data, sf


def _check_count(clamped_count: object, x: object) -> None:
    """The operators return their counts, since one that wrote an argument could have no gradient."""
    if clamped_count is None:
        return
    if not isinstance(clamped_count, Tensor):
        raise TypeError(f"clamped_count must be a tensor or None, got {type(clamped_count).__name__}")
    check.output("clamped_count", clamped_count, (torch.int64,), (4,))
    if isinstance(x, Tensor) and clamped_count.device != x.device:
        raise ValueError(f"clamped_count must be on the device of x, {x.device}, got {clamped_count.device}")


@operator()
def _swiglu_forward(
    call: Call,
    x: Tensor,
    fmt: str,
    psum_num_tokens_per_expert: Tensor | None,
    alignment: int,
    topk_weights: Tensor | None,
    routed_scaling_factor: float | None,
    clamp_value: float | None,
    is_counted: bool,
) -> tuple[Tensor, Tensor]:
    shape = _result_shape(x)
    y = call.empty(shape, swiglu_rows.float_format(fmt))
    options = psum_num_tokens_per_expert, alignment, topk_weights, routed_scaling_factor, clamp_value
    rows, counts = swiglu_rows.checked(call, shape[0], *options), _new_counts(call, is_counted, clamp_value)
    if x.numel():
        _forward(call, x=x, rows=rows, y=y, fusion=None, counts=counts if is_counted else None)
    return y, counts


activation = _swiglu_forward
"""For `nn`, which gives its own alignment."""


@operator()
def _swiglu_forward_and_per_token_cast(
    call: Call,
    x: Tensor,
    fmt: str,
    psum_num_tokens_per_expert: Tensor | None,
    alignment: int,
    topk_weights: Tensor | None,
    routed_scaling_factor: float | None,
    clamp_value: float | None,
    is_counted: bool,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    clamp: float,
) -> tuple[Tensor, Tensor, Tensor]:
    shape, flags = _result_shape(x), (use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    options = psum_num_tokens_per_expert, alignment, topk_weights, routed_scaling_factor, clamp_value
    rows, counts = swiglu_rows.checked(call, shape[0], *options), _new_counts(call, is_counted, clamp_value)
    cast, pair = fusion.token_cast(call, shape, layout.element_format(fmt), num_per_channels, *flags, clamp)
    if x.numel():
        _forward(call, x=x, rows=rows, y=None, fusion=cast, counts=counts if is_counted else None)
    return *pair, counts


def _result_shape(x: Tensor) -> tuple[int, int]:
    return swiglu_rows.halves("x", check.axes("x", x, check.ACTIVATIONS, "rows", "2 * hidden"))


def _new_counts(call: Call, is_counted: bool, clamp_value: float | None) -> Tensor:
    if is_counted and clamp_value is None:
        raise ValueError("clamped_count counts what is beyond clamp_value, so it needs one")
    return call.zeros((4,), torch.int64) if is_counted else call.empty((0,), torch.int64)


@gradient_of(_swiglu_forward)
def _gradient(
    grad_y: Tensor,
    *,
    x: Tensor,
    psum_num_tokens_per_expert: Tensor | None,
    alignment: int,
    topk_weights: Tensor | None,
    routed_scaling_factor: float | None,
    clamp_value: float | None,
) -> tuple[Tensor, None, Tensor | None]:
    fmt, wider = "bf16" if x.dtype == torch.bfloat16 else "fp32", torch.promote_types(x.dtype, grad_y.dtype)
    rows = psum_num_tokens_per_expert, alignment, topk_weights, routed_scaling_factor, clamp_value
    x_grad, weight_grad, _ = gradients(x.to(wider), grad_y.to(wider), fmt, *rows, False)
    return x_grad, None, None if topk_weights is None else weight_grad
