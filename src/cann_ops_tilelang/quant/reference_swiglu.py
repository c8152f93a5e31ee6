"""SwiGLU in plain PyTorch. `reference` has these too, and their fused casts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.quant.swiglu_rows import FORMATS
from cann_ops_tilelang.runtime import experts


def swiglu_forward(
    x: Tensor,
    fmt: str,
    psum_num_tokens_per_expert: Tensor | None = None,
    topk_weights: Tensor | None = None,
    routed_scaling_factor: float | None = None,
    clamp_value: float | None = None,
    clamped_count: Tensor | None = None,
    *,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.swiglu_forward`."""
    is_real = _real_rows(len(x), psum_num_tokens_per_expert)
    (gate, value), limit = _masked(x, is_real).to(precision).unflatten(1, (2, -1)).unbind(1), _fp32(clamp_value)
    if clamped_count is not None and limit is not None:
        counted = [gate > limit, value > limit, value < -limit, _masked(torch.ones_like(gate), is_real) > 0]
        clamped_count += torch.stack([each.sum() for each in counted])
    if limit is not None:
        gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
    y = _weighted(F.silu(gate) * value, topk_weights, routed_scaling_factor)
    return _masked(y, is_real).to(FORMATS[fmt])


def swiglu_backward(
    x: Tensor,
    act_x_grad: Tensor,
    fmt: str,
    psum_num_tokens_per_expert: Tensor | None = None,
    topk_weights: Tensor | None = None,
    routed_scaling_factor: float | None = None,
    clamp_value: float | None = None,
    do_recompute: bool = False,
    *,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, ...]:
    """See `cann_ops_tilelang.swiglu_backward`."""
    raw_gate, raw_value = gate, value = x.flatten(0, -2).to(precision).unflatten(1, (2, -1)).unbind(1)
    grad, limit = act_x_grad.reshape(gate.shape).to(precision), _fp32(clamp_value)
    if limit is not None:
        gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
    sigmoid = gate.sigmoid()
    through = _weighted(grad, topk_weights, routed_scaling_factor) * sigmoid
    gate_grad, value_grad = through * value * (1 + gate * (1 - sigmoid)), through * gate
    if limit is not None:
        gate_grad, value_grad = (
            gate_grad.masked_fill(raw_gate > limit, 0),
            value_grad.masked_fill(raw_value.abs() > limit, 0),
        )
    results = [torch.cat([gate_grad.to(FORMATS[fmt]), value_grad.to(FORMATS[fmt])], 1)]
    if topk_weights is not None or do_recompute:
        activation = gate * sigmoid * value
        if topk_weights is not None:
            total = (grad * activation).sum(1)
            results.append((total if routed_scaling_factor is None else total * routed_scaling_factor).float())
        if do_recompute:
            results.append(_weighted(activation, topk_weights, routed_scaling_factor).to(FORMATS[fmt]))
    is_real = _real_rows(len(gate), psum_num_tokens_per_expert)
    return tuple(_masked(result, is_real) for result in results)


def _fp32(number: float | None) -> float | None:
    """A kernel compares with the clamp in fp32, where a value can equal it."""
    return (
        number
        if number is None or torch.compiler.is_compiling()
        else float(torch.tensor(number, dtype=torch.float32, device="cpu"))
    )


def _weighted(values: Tensor, topk_weights: Tensor | None, factor: float | None) -> Tensor:
    if topk_weights is None:
        return values
    return values * (topk_weights if factor is None else topk_weights * factor)[:, None]


def _real_rows(count: int, ends: Tensor | None) -> Tensor | None:
    if ends is None or not len(ends):
        return None
    is_real = torch.zeros(count, dtype=torch.bool, device=ends.device)
    for span in experts.spans(ends, config.get_token_alignment()):
        is_real[span.start : span.stop] = True
    return is_real


def _masked(rows: Tensor, is_real: Tensor | None) -> Tensor:
    return rows if is_real is None else rows.where(is_real if rows.ndim == 1 else is_real[:, None], 0)
