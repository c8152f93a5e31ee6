"""The head: from the last residual to one stream."""

import torch
from torch import Tensor

from cann_ops_tilelang.mhc import head_compute_mix, pre_apply_mix
from cann_ops_tilelang.mhc.differentiable.projection import Projection, check_saved, project, project_backward
from cann_ops_tilelang.mhc.differentiable.shapes import by_token, has_tokens, streams_of
from cann_ops_tilelang.mhc.differentiable.streams import collapse, collapse_backward
from cann_ops_tilelang.runtime import Call, Limit, check, gradient_of, operator

STREAMS = Limit(
    "stream count",
    cpu=min(head_compute_mix.STREAMS.cpu, pre_apply_mix.STREAMS.cpu),
    ascend=min(head_compute_mix.STREAMS.ascend, pre_apply_mix.STREAMS.ascend),
    cuda=min(head_compute_mix.STREAMS.cuda, pre_apply_mix.STREAMS.cuda),
)


@operator()
def mhc_head(
    call: Call, residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    check.not_negative("eps", eps)
    _check_inputs(call, residual, fn, scale, base, norm_eps)
    residual = residual.contiguous()
    projection = project(call, residual, fn, norm_eps)
    pre = call.empty(residual.shape[:-1], torch.float32)
    if has_tokens(call, residual):
        head_compute_mix.launch_forward(
            call, input_mix=projection.logits, mhc_scale=scale, mhc_base=base, output_mix=by_token(pre, 1), pre_eps=eps
        )
    return collapse(call, residual, pre), pre, *projection


@operator()
def mhc_head_gradients(
    call: Call,
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    pre: Tensor,
    logits: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    grad_layer_input: Tensor,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check_inputs(call, residual, fn, scale, base, norm_eps)
    check.tensor("pre", pre, check.FP32, residual.shape[:-1])
    check_saved(projection := Projection(logits, out_mul, sqrsum), residual, fn)
    residual = residual.contiguous()
    grad_residual, grad_pre = collapse_backward(call, residual, pre, grad_layer_input)
    grad_logits = call.empty(logits.shape, torch.float32)
    partials = max(call.cores, 1) if has_tokens(call, residual) else 0
    leading = () if partials == 1 else (partials,)  # the CPU's one partial is the gradient itself
    sums = [call.empty((*leading, *each.shape), torch.float32) for each in (scale, base)]
    if partials:
        head_compute_mix.launch_backward(
            call,
            output_mix_grad=by_token(grad_pre, 1),
            input_mix=logits,
            mhc_scale=scale,
            mhc_base=base,
            input_mix_grad=grad_logits,
            mhc_scale_grad_partial=sums[0].view(partials, -1),
            mhc_base_grad_partial=sums[1].view(partials, -1),
        )
    grad_fn = project_backward(call, residual, fn, projection, norm_eps, grad_logits, grad_residual)
    grad_scale, grad_base = sums if partials == 1 else (each.sum(0) for each in sums)
    return grad_residual, grad_fn, grad_scale, grad_base


@gradient_of(mhc_head, "layer_input", "pre", *Projection._fields)
def _formula(
    grad_layer_input: Tensor,
    *,
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_eps: float,
    pre: Tensor,
    logits: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
) -> tuple[Tensor, ...]:
    return mhc_head_gradients(residual, fn, scale, base, pre, logits, out_mul, sqrsum, grad_layer_input, norm_eps)


def _check_inputs(call: Call, residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float) -> None:
    _, streams, hidden = streams_of("residual", residual)
    check.tensor("fn", fn, check.FP32, (streams, streams * hidden))
    check.tensor("scale", scale, check.FP32, (1,))
    check.tensor("base", base, check.FP32, (streams,))
    check.not_negative("norm_eps", norm_eps)
    STREAMS.require(call, streams)
