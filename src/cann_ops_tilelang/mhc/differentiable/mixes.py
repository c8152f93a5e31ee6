"""From the residual to a sublayer's mixes, and to its input."""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.mhc import pre_big_fuse, pre_split_mixes, sinkhorn
from cann_ops_tilelang.mhc.differentiable.matrices import normalize, normalize_backward
from cann_ops_tilelang.mhc.differentiable.projection import Projection, check_saved, project, project_backward, sums
from cann_ops_tilelang.mhc.differentiable.shapes import by_token, has_tokens, streams_of
from cann_ops_tilelang.mhc.differentiable.streams import collapse, collapse_backward
from cann_ops_tilelang.mhc.logits import logit_count
from cann_ops_tilelang.runtime import Call, check, gradient_of, operator

_STATISTICS = "raw_comb", *Projection._fields


class Options(NamedTuple):
    """The scalars of the mixes."""

    sinkhorn_iters: int
    post_mult: float
    eps: float
    norm_eps: float

    def checked(self) -> "Options":
        """Return these, if they are valid."""
        check.count("sinkhorn_iters", self.sinkhorn_iters)
        check.positive("post_mult", self.post_mult)
        check.not_negative("eps", self.eps)
        check.not_negative("norm_eps", self.norm_eps)
        return self


@operator()
def mhc_mixes(
    call: Call,
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    sinkhorn_iters: int,
    post_mult: float,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return _mixes(call, residual, fn, scale, base, Options(sinkhorn_iters, post_mult, eps, norm_eps))


@operator()
def mhc_pre(
    call: Call,
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    sinkhorn_iters: int,
    post_mult: float,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`mhc_mixes` and `mhc_apply_mix` as one operator, so that both uses of the residual share a gradient's buffer."""
    residual, options = residual.contiguous(), Options(sinkhorn_iters, post_mult, eps, norm_eps)
    pre, post, comb, raw_comb, logits, out_mul, sqrsum = _mixes(call, residual, fn, scale, base, options)
    return post, comb, collapse(call, residual, pre), pre, raw_comb, logits, out_mul, sqrsum


@operator()
def mhc_pre_fused(
    call: Call,
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    sinkhorn_iters: int,
    post_mult: float,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The first results of `mhc_pre` from two kernels, which keep no statistics."""
    leading, streams = _check_inputs(residual, fn, scale, base, Options(sinkhorn_iters, post_mult, eps, norm_eps))
    sinkhorn.require_forward(call, streams, sinkhorn_iters)
    residual = residual.contiguous()
    out_mul, sqrsum = sums(call, residual, fn)
    post, comb = call.empty((*leading, streams), torch.float32), call.empty((*leading, streams, streams), torch.float32)
    layer_input = call.empty((*leading, residual.shape[-1]), residual.dtype)
    if has_tokens(call, residual):
        pre_big_fuse.launch(
            call,
            gemm_out_mul=out_mul,
            gemm_out_sqrsum=sqrsum,
            mhc_scale=scale,
            mhc_base=base,
            residual=by_token(residual, 2),
            post_mix=by_token(post, 1),
            comb_mix=comb.view(-1, streams * streams),
            layer_input=by_token(layer_input, 1),
            rms_eps=norm_eps,
            pre_eps=eps,
            sinkhorn_eps=eps,
            post_mult=post_mult,
            repeat=sinkhorn_iters,
        )
    return post, comb, layer_input


@operator()
def mhc_mixes_gradients(
    call: Call,
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    pre: Tensor,
    post: Tensor,
    raw_comb: Tensor,
    logits: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    grad_post: Tensor,
    grad_comb: Tensor,
    grad_third: Tensor,
    is_applied: bool,
    sinkhorn_iters: int,
    post_mult: float,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`grad_third` is the gradient of the sublayer's input if `pre` `is_applied`, else that of `pre`."""
    leading, streams = _check_inputs(residual, fn, scale, None, Options(sinkhorn_iters, post_mult, eps, norm_eps))
    for name, mix in {"pre": pre, "post": post, "grad_post": grad_post}.items():
        check.tensor(name, mix, check.FP32, (*leading, streams))
    for name, matrix in {"raw_comb": raw_comb, "grad_comb": grad_comb}.items():
        check.tensor(name, matrix, check.FP32, (*leading, streams, streams))
    check_saved(projection := Projection(logits, out_mul, sqrsum), residual, fn)
    sinkhorn.require_backward(call, streams, sinkhorn_iters)

    residual = residual.contiguous()
    if is_applied:
        grad_residual, grad_pre = collapse_backward(call, residual, pre, grad_third)
    else:
        check.tensor("grad_pre", grad_third, check.FP32, pre.shape)
        grad_residual, grad_pre = call.zeros(residual.shape, residual.dtype), grad_third
    grad_raw_comb = normalize_backward(call, raw_comb, grad_comb, sinkhorn_iters, eps)
    grad_logits, grad_scale, grad_base = (
        call.empty(shape, torch.float32) for shape in (logits.shape, (3,), fn.shape[:1])
    )
    if has_tokens(call, residual):
        pre_split_mixes.launch_backward(
            call,
            pre_layer_mix_grad=by_token(grad_pre, 1),
            post_layer_mix_grad=by_token(grad_post, 1),
            comb_res_mix_grad=grad_raw_comb.view(-1, streams * streams),
            input_mixes=logits,
            pre_layer_mix=by_token(pre, 1),
            post_layer_mix=by_token(post, 1),
            mhc_scale=scale,
            input_mixes_grad=grad_logits,
            mhc_scale_grad=grad_scale,
            mhc_base_grad=grad_base,
            post_mult=post_mult,
            pre_eps=eps,
        )
    else:
        grad_scale.zero_()
        grad_base.zero_()
    grad_fn = project_backward(call, residual, fn, projection, norm_eps, grad_logits, grad_residual)
    return grad_residual, grad_fn, grad_scale, grad_base


@gradient_of(mhc_mixes, "pre", "post", "comb", *_STATISTICS)
def _mixes_formula(
    grad_pre: Tensor,
    grad_post: Tensor,
    grad_comb: Tensor,
    *,
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    pre: Tensor,
    post: Tensor,
    raw_comb: Tensor,
    logits: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    sinkhorn_iters: int,
    post_mult: float,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, ...]:
    saved = residual, fn, scale, pre, post, raw_comb, logits, out_mul, sqrsum
    return mhc_mixes_gradients(*saved, grad_post, grad_comb, grad_pre, False, sinkhorn_iters, post_mult, eps, norm_eps)


@gradient_of(mhc_pre, "post", "comb", "layer_input", "pre", *_STATISTICS)
def _pre_formula(
    grad_post: Tensor,
    grad_comb: Tensor,
    grad_layer_input: Tensor,
    *,
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    pre: Tensor,
    post: Tensor,
    raw_comb: Tensor,
    logits: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    sinkhorn_iters: int,
    post_mult: float,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, ...]:
    saved = residual, fn, scale, pre, post, raw_comb, logits, out_mul, sqrsum
    options = sinkhorn_iters, post_mult, eps, norm_eps
    return mhc_mixes_gradients(*saved, grad_post, grad_comb, grad_layer_input, True, *options)


@gradient_of(mhc_pre_fused)
def _fused_formula(
    grad_post: Tensor,
    grad_comb: Tensor,
    grad_layer_input: Tensor,
    *,
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    sinkhorn_iters: int,
    post_mult: float,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, ...]:
    """Serves a graph that was traced for inference and is trained after all. It computes the statistics first."""
    options = sinkhorn_iters, post_mult, eps, norm_eps
    pre, post, _, raw_comb, logits, out_mul, sqrsum = mhc_mixes(residual, fn, scale, base, *options)
    saved = residual, fn, scale, pre, post, raw_comb, logits, out_mul, sqrsum
    return mhc_mixes_gradients(*saved, grad_post, grad_comb, grad_layer_input, True, *options)


def _mixes(
    call: Call, residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return `pre`, `post`, `comb` and the statistics."""
    leading, streams = _check_inputs(residual, fn, scale, base, options)
    sinkhorn.require_forward(call, streams, options.sinkhorn_iters)  # no other step takes fewer streams
    projection = project(call, residual, fn, options.norm_eps)
    pre, post = call.empty((*leading, streams), torch.float32), call.empty((*leading, streams), torch.float32)
    raw_comb = call.empty((*leading, streams, streams), torch.float32)
    if has_tokens(call, residual):
        pre_split_mixes.launch_forward(
            call,
            input_mixes=projection.logits,
            mhc_scale=scale,
            mhc_base=base,
            pre_layer_mix=by_token(pre, 1),
            post_layer_mix=by_token(post, 1),
            comb_res_mix=raw_comb.view(-1, streams * streams),
            post_mult=options.post_mult,
            pre_eps=options.eps,
        )
    return pre, post, normalize(call, raw_comb, options.sinkhorn_iters, options.eps), raw_comb, *projection


def _check_inputs(
    residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor | None, options: Options
) -> tuple[list[int], int]:
    """Return the leading sizes and the stream count."""
    leading, streams, hidden = streams_of("residual", residual)
    check.tensor("fn", fn, check.FP32, (logit_count(streams), streams * hidden))
    check.tensor("scale", scale, check.FP32, (3,))
    if base is not None:
        check.tensor("base", base, check.FP32, (logit_count(streams),))
    options.checked()
    return leading, streams
