"""The functions that mix the streams themselves."""

from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import mhc
from cann_ops_tilelang.nn.functional.common import converted, flat, gradient, save, shape_of, shaped, streams_of
from cann_ops_tilelang.runtime import check
from cann_ops_tilelang.runtime.buffers import new_buffer


def mhc_expand(x: Tensor, streams: int = 4) -> Tensor:
    """Return the first residual: `x`, which is `(..., hidden)` in bf16 or fp32, copied to `(..., streams, hidden)`."""
    check.count("streams", streams)
    if not shape_of("x", x, check.ACTIVATIONS) or not x.shape[-1]:
        raise ValueError(f"x must have shape (..., hidden) with hidden above zero, got {tuple(x.shape)}")
    return _Expand.apply(x, streams)


def mhc_apply_mix(residual: Tensor, pre: Tensor) -> Tensor:
    """Return a sublayer's input, `Σ_m pre[..., m] * residual[..., m, :]`.

    Args:
        residual: `(..., streams, hidden)`, bf16 or fp32. The result has its dtype.
        pre: `(..., streams)`.
    """
    leading, streams, _ = streams_of("residual", residual)
    return _ApplyMix.apply(residual, converted("pre", pre, torch.float32, (*leading, streams)))


def mhc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Return the next residual. The *first* stream index of `comb` is the source, so this is `comb.mT @ residual`:

        result[..., j, :] = post[..., j] * x + Σ_i comb[..., i, j] * residual[..., i, :]

    Args:
        x: `(..., hidden)`, the sublayer's output. It is converted to the dtype of `residual`.
        residual: `(..., streams, hidden)`, bf16 or fp32. The result is like it.
        post: `(..., streams)`.
        comb: `(..., streams, streams)`.
    """
    leading, streams, hidden = streams_of("residual", residual)
    return _Post.apply(
        converted("x", x, residual.dtype, (*leading, hidden)),
        residual,
        converted("post", post, torch.float32, (*leading, streams)),
        converted("comb", comb, torch.float32, (*leading, streams, streams)),
    )


def collapse(residual: Tensor, pre: Tensor) -> Tensor:
    """The forward of `mhc_apply_mix`, for use inside an autograd function."""
    result = new_buffer(residual, (*residual.shape[:-2], residual.shape[-1]))
    mhc.mhc_pre_apply_mix_forward(flat(residual, 2), flat(pre, 1), flat(result, 1))
    return result


def collapse_backward(grad: Tensor, residual: Tensor, pre: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `collapse`. That of `pre` has one axis of tokens."""
    grad_residual = new_buffer(grad, residual.shape, zeroed=True)
    grad_pre = mhc.mhc_pre_apply_mix_backward(flat(grad, 1), flat(residual, 2), flat(pre, 1), flat(grad_residual, 2))
    return grad_residual, grad_pre


class _Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, streams: int) -> Tensor:
        residual = new_buffer(x, (*x.shape[:-1], streams, x.shape[-1]))
        mhc.expand_to_mhc_forward(flat(x, 1), flat(residual, 2))
        save(ctx)
        return residual

    @staticmethod
    @gradient
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad_x = new_buffer(grad, (*grad.shape[:-2], grad.shape[-1]))
        mhc.expand_to_mhc_backward(flat(grad, 2), flat(grad_x, 1))
        return grad_x, None


class _ApplyMix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, pre: Tensor) -> Tensor:
        save(ctx, residual, pre)
        return collapse(residual, pre)

    @staticmethod
    @gradient
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        residual, pre = ctx.saved_tensors
        grad_residual, grad_pre = collapse_backward(grad, residual, pre)
        return grad_residual, shaped(grad_pre, pre.shape)


def _as_one_sequence(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return flat(x, 1)[None], flat(residual, 2)[None], flat(post, 1)[None, ..., None], flat(comb, 2)[None]


class _Post(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        save(ctx, x, residual, post, comb)
        return shaped(mhc.mhc_post_forward(*_as_one_sequence(x, residual, post, comb)), residual.shape)

    @staticmethod
    @gradient
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors
        grads = mhc.mhc_post_backward(*_as_one_sequence(*inputs), flat(grad, 2)[None])
        return tuple(shaped(result, tensor.shape) for result, tensor in zip(grads, inputs, strict=True))
