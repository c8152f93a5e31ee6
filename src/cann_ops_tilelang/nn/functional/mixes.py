"""The functions that compute mixes from the residual."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import mhc
from cann_ops_tilelang.mhc.logits import logit_count
from cann_ops_tilelang.nn.functional.common import converted, flat, gradient, needs_gradient, save, shape_of, streams_of
from cann_ops_tilelang.nn.functional.projection import merged, project, project_backward, sums
from cann_ops_tilelang.nn.functional.streams import collapse, collapse_backward
from cann_ops_tilelang.runtime import check
from cann_ops_tilelang.runtime.buffers import new_buffer
from cann_ops_tilelang.runtime.call import choose_backend


class Options(NamedTuple):
    """The scalars of the mixes."""

    sinkhorn_iters: int
    post_mult: float
    eps: float
    norm_eps: float

    def checked(self) -> "Options":
        """Refuse here, under the caller's names, what an operator would refuse later."""
        check.count("sinkhorn_iters", self.sinkhorn_iters)
        check.positive("post_mult", self.post_mult)
        check.not_negative("eps", self.eps)
        check.not_negative("norm_eps", self.norm_eps)
        return self


def mhc_mixes(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    sinkhorn_iters: int = 20,
    post_mult: float = 2.0,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a sublayer's mixes `(pre, post, comb)` in fp32, for `mhc_apply_mix` and `mhc_post`.

    With M streams, a token's logits are segments of M, M and M², each with its own scale:

        z    = fn @ rmsnorm(residual.flatten(-2), norm_eps) * scale[segment] + base
        pre  = sigmoid(z[:M]) + eps                                    (..., M)
        post = sigmoid(z[M:2M]) * post_mult                            (..., M)
        comb = sinkhorn(z[2M:].view(M, M), sinkhorn_iters, eps)        (..., M, M)

    Args:
        residual: `(..., M, hidden)`, bf16 or fp32.
        fn: `(2M + M², M * hidden)`. The parameters are used in fp32.
        scale: `(3,)`.
        base: `(2M + M²,)`.
        norm_weight: `(M * hidden,)`, if the norm has a weight.
    """
    options = Options(sinkhorn_iters, post_mult, eps, norm_eps).checked()
    parameters = _parameters(residual, fn, scale, base, norm_weight, is_head=False)
    post, comb, pre = _Mixes.apply(residual, *parameters, *options, False)
    return pre, post, comb


def mhc_pre(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    sinkhorn_iters: int = 20,
    post_mult: float = 2.0,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(post, comb, layer_input)`: `mhc_mixes`, with `pre` applied to the residual.

    It is faster than the two calls. Where no gradient is wanted, all that follows the projection is one kernel.
    """
    options = Options(sinkhorn_iters, post_mult, eps, norm_eps).checked()
    fn, scale, base = _parameters(residual, fn, scale, base, norm_weight, is_head=False)
    if needs_gradient(residual, fn, scale, base):
        return _Mixes.apply(residual, fn, scale, base, *options, True)
    *leading, streams, hidden = residual.shape
    rows = flat(residual, 2).contiguous()
    out_mul, sqrsum = sums(rows, fn)
    post, comb = fn.new_empty((*leading, streams)), fn.new_empty((*leading, streams, streams))
    layer_input = new_buffer(residual, (*leading, hidden))
    inputs = out_mul[:, :, 0], sqrsum[:, :, 0], scale, base, rows
    outputs = flat(post, 1), flat(comb, 2).flatten(1), flat(layer_input, 1)
    mhc.mhc_pre_big_fuse(*inputs, *outputs, norm_eps, eps, eps, post_mult, sinkhorn_iters)
    return post, comb, layer_input


def mhc_head(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> Tensor:
    """Collapse the last residual to `(..., hidden)`, as `mhc_pre` does for a sublayer.

    Only the mix `pre` is computed, so for M streams `fn` is `(M, M * hidden)`, `scale` is `(1,)` and `base` `(M,)`.
    """
    check.not_negative("eps", eps)
    check.not_negative("norm_eps", norm_eps)
    return _Head.apply(residual, *_parameters(residual, fn, scale, base, norm_weight, is_head=True), eps, norm_eps)


def sinkhorn(logits: Tensor, iters: int = 20, eps: float = 1e-6) -> Tensor:
    """Return nearly doubly stochastic fp32 matrices for `(..., M, M)` logits. `mhc_sinkhorn_forward` has the steps."""
    check.count("iters", iters)
    shape = shape_of("logits", logits)
    if len(shape) < 2 or shape[-1] != shape[-2] or not shape[-1]:
        raise ValueError(f"logits must have shape (..., M, M) with M above zero, got {tuple(shape)}")
    return _Sinkhorn.apply(logits.float(), iters, eps)


def _parameters(
    residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor | None, is_head: bool
) -> tuple[Tensor, Tensor, Tensor]:
    _, streams, hidden = streams_of("residual", residual)
    logits, segments = (streams, 1) if is_head else (logit_count(streams), 3)
    fn = converted("fn", fn, torch.float32, (logits, streams * hidden))
    if norm_weight is not None:
        fn = merged(fn, converted("norm_weight", norm_weight, torch.float32, (streams * hidden,)))
    return fn, converted("scale", scale, torch.float32, (segments,)), converted("base", base, torch.float32, (logits,))


def _normalized(logits: Tensor, iters: int, eps: float) -> Tensor:
    result = logits.new_empty(logits.shape)
    mhc.mhc_sinkhorn_forward(flat(logits, 2), flat(result, 2), iters, eps)
    return result


def _normalized_backward(grad: Tensor, logits: Tensor, iters: int, eps: float) -> Tensor:
    grad_logits = grad.new_empty(logits.shape)
    mhc.mhc_sinkhorn_backward(flat(grad, 2), flat(logits, 2), flat(grad_logits, 2), iters, eps)
    return grad_logits


class _Sinkhorn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, iters: int, eps: float) -> Tensor:
        save(ctx, logits)
        ctx.steps = iters, eps
        return _normalized(logits, iters, eps)

    @staticmethod
    @gradient
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (logits,) = ctx.saved_tensors
        return _normalized_backward(grad, logits, *ctx.steps), None, None


class _Mixes(torch.autograd.Function):
    """Returns `post`, `comb`, and `pre` or what it makes of the residual. Both uses of that then share a gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        fn: Tensor,
        scale: Tensor,
        base: Tensor,
        sinkhorn_iters: int,
        post_mult: float,
        eps: float,
        norm_eps: float,
        applies: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        *leading, streams, _ = residual.shape
        dense = residual.contiguous()
        logits, out_mul, sqrsum = project(dense, fn, norm_eps)
        pre, post = fn.new_empty((*leading, streams)), fn.new_empty((*leading, streams))
        raw_comb = fn.new_empty((*leading, streams, streams))
        mixes = flat(pre, 1), flat(post, 1), flat(raw_comb, 2).flatten(1)
        mhc.mhc_pre_split_mixes_forward(logits, scale, base, *mixes, post_mult, eps)
        save(ctx, residual, fn, scale, logits, out_mul, sqrsum, pre, post, raw_comb)
        ctx.scalars = sinkhorn_iters, post_mult, eps, norm_eps, applies
        return post, _normalized(raw_comb, sinkhorn_iters, eps), collapse(dense, pre) if applies else pre

    @staticmethod
    @gradient
    def backward(ctx: Any, grad_post: Tensor, grad_comb: Tensor, grad_last: Tensor) -> tuple[Tensor | None, ...]:
        residual, fn, scale, logits, out_mul, sqrsum, pre, post, raw_comb = ctx.saved_tensors
        sinkhorn_iters, post_mult, eps, norm_eps, applies = ctx.scalars
        residual = residual.contiguous()
        if applies:
            grad_residual, grad_pre = collapse_backward(grad_last, residual, pre)
        else:
            grad_residual, grad_pre = new_buffer(residual, residual.shape, zeroed=True), flat(grad_last, 1)
        grad_raw_comb = flat(_normalized_backward(grad_comb, raw_comb, sinkhorn_iters, eps), 2).flatten(1)
        grad_logits, grad_scale, grad_base = torch.empty_like(logits), fn.new_empty(3), fn.new_empty(fn.shape[0])
        mhc.mhc_pre_split_mixes_backward(
            *(grad_pre, flat(grad_post, 1), grad_raw_comb),
            *(logits, flat(pre, 1), flat(post, 1), scale),
            *(grad_logits, grad_scale, grad_base),
            post_mult,
            eps,
        )
        grad_fn = project_backward(grad_logits, residual, fn, out_mul, sqrsum, norm_eps, grad_residual)
        return grad_residual, grad_fn, grad_scale, grad_base, None, None, None, None, None


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float
    ) -> Tensor:
        dense = residual.contiguous()
        logits, out_mul, sqrsum = project(dense, fn, norm_eps)
        pre = torch.empty_like(logits)
        mhc.mhc_head_compute_mix_forward(logits, scale, base, pre, eps)
        save(ctx, residual, fn, scale, base, logits, out_mul, sqrsum, pre)
        ctx.norm_eps = norm_eps
        return collapse(dense, pre)

    @staticmethod
    @gradient
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        residual, fn, scale, base, logits, out_mul, sqrsum, pre = ctx.saved_tensors
        residual = residual.contiguous()
        grad_residual, grad_pre = collapse_backward(grad, residual, pre)
        partials = choose_backend(residual, needs_cores=True)[1] or 1
        grad_logits = torch.empty_like(logits)
        grad_scale, grad_base = fn.new_empty((partials, 1)), fn.new_empty((partials, fn.shape[0]))
        mhc.mhc_head_compute_mix_backward(grad_pre, logits, scale, base, grad_logits, grad_scale, grad_base, partials)
        grad_fn = project_backward(grad_logits, residual, fn, out_mul, sqrsum, ctx.norm_eps, grad_residual)
        return grad_residual, grad_fn, grad_scale.sum(0), grad_base.sum(0), None, None
