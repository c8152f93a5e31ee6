"""The functions that compute mixes from the residual."""

import torch
from torch import Tensor

from cann_ops_tilelang.mhc import sinkhorn as rounds
from cann_ops_tilelang.mhc.differentiable import head, matrices, mixes, projection
from cann_ops_tilelang.mhc.differentiable.mixes import Options
from cann_ops_tilelang.mhc.logits import logit_count
from cann_ops_tilelang.nn.functional.common import converted, needs_gradient, shape_of, streams_of
from cann_ops_tilelang.runtime import Call, check
from cann_ops_tilelang.runtime.call import choose_backend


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
    fn, scale, base = _mix_parameters("mhc_mixes", residual, fn, scale, base, norm_weight, sinkhorn_iters)
    return mixes.mhc_mixes(residual, fn, scale, base, *options)[:3]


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
    fn, scale, base = _mix_parameters("mhc_pre", residual, fn, scale, base, norm_weight, sinkhorn_iters)
    if needs_gradient(residual, fn, scale, base):
        return mixes.mhc_pre(residual, fn, scale, base, *options)[:3]
    return mixes.mhc_pre_fused(residual, fn, scale, base, *options)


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
    _, streams, hidden = streams_of("residual", residual)
    fn, scale, base, norm_weight = _in_fp32(fn, scale, base, norm_weight, streams, streams * hidden, segments=1)
    head.STREAMS.require_for(residual, "mhc_head", streams)
    return head.mhc_head(residual, _merged(fn, norm_weight), scale, base, eps, norm_eps)[0]


def sinkhorn(logits: Tensor, iters: int = 20, eps: float = 1e-6) -> Tensor:
    """Return nearly doubly stochastic fp32 matrices for `(..., M, M)` logits. `mhc_sinkhorn_forward` has the steps."""
    shape_of("logits", logits)
    streams = matrices.check_matrices(logits, iters, eps)
    _require_limits("sinkhorn", logits, streams, iters, needs_gradient(logits))
    return matrices.mhc_sinkhorn(logits.float(), iters, eps)


def _mix_parameters(
    function: str, residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor | None, iters: int
) -> tuple[Tensor, Tensor, Tensor]:
    _, streams, hidden = streams_of("residual", residual)
    fn, scale, base, norm_weight = _in_fp32(
        fn, scale, base, norm_weight, logit_count(streams), streams * hidden, segments=3
    )
    is_trained = needs_gradient(residual, fn, scale, base) or (norm_weight is not None and needs_gradient(norm_weight))
    _require_limits(function, residual, streams, iters, is_trained)
    return _merged(fn, norm_weight), scale, base


def _require_limits(function: str, tensor: Tensor, streams: int, iters: int, is_trained: bool) -> None:
    """Refuse before the first operator is built, also a forward whose backward would be refused."""
    rounds.STREAMS.require_for(tensor, function, streams)
    rounds.ROUNDS.require_for(tensor, function, iters)
    if is_trained and not torch.compiler.is_compiling():  # a compiler cannot ask the device
        rounds.require_backward(
            Call(function, *choose_backend(tensor, needs_cores=False), tensor.device), streams, iters
        )


def _in_fp32(
    fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor | None, logits: int, width: int, segments: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    return (
        converted("fn", fn, torch.float32, (logits, width)),
        converted("scale", scale, torch.float32, (segments,)),
        converted("base", base, torch.float32, (logits,)),
        None if norm_weight is None else converted("norm_weight", norm_weight, torch.float32, (width,)),
    )


def _merged(fn: Tensor, norm_weight: Tensor | None) -> Tensor:
    return fn if norm_weight is None else projection.mhc_merge_norm(fn, norm_weight)
