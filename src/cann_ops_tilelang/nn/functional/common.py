"""What the autograd functions share."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cann_ops_tilelang import config
from cann_ops_tilelang.runtime import check

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def needs_gradient(*tensors: Tensor) -> bool:
    """Tell whether autograd would record a function of these."""
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])


def save(ctx: Any, *tensors: Tensor) -> None:
    """Keep tensors for a `gradient`, and the back end too."""
    ctx.simulated = config.thread_state.simulated
    ctx.save_for_backward(*tensors)


def gradient(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Make a backward run on its forward's back end, and refuse to be differentiated again."""

    def run(ctx: Any, *grads: Tensor) -> Any:
        outer = config.thread_state.simulated
        if ctx.simulated == outer:  # always so for Dynamo, which traces both at once
            return backward(ctx, *grads)
        config.thread_state.simulated = ctx.simulated
        try:
            return backward(ctx, *grads)
        finally:
            config.thread_state.simulated = outer

    return once_differentiable(run)


def flat(tensor: Tensor, kept: int) -> Tensor:
    """Make one axis of tokens from all but the last `kept`."""
    return tensor[None] if tensor.ndim == kept else tensor.flatten(0, -kept - 1)


def shaped(result: Tensor, shape: Sequence[int]) -> Tensor:
    """Give a new tensor its caller's shape. Autograd would let no one write to a view, and not add into one itself."""
    return result.view(shape).detach()


def shape_of(name: str, tensor: Tensor, dtypes: Collection[torch.dtype] = FLOATS) -> torch.Size:
    """Require a tensor of one of `dtypes`, and return its shape."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    check.dtype(name, tensor, dtypes)
    return tensor.shape


def streams_of(name: str, residual: Tensor) -> tuple[list[int], int, int]:
    """Check a residual, and return its leading sizes, its streams and their width."""
    if len(shape_of(name, residual, check.ACTIVATIONS)) < 2:
        raise ValueError(f"{name} must have shape (..., streams, hidden), got {tuple(residual.shape)}")
    check.not_empty(name, residual.shape, first_axis=residual.ndim - 2)
    *leading, streams, hidden = residual.shape
    return leading, streams, hidden


def converted(name: str, tensor: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Check a tensor's shape and convert it, differentiably. Autocast and `Module.to` leave floats of any width."""
    if shape_of(name, tensor) != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    return tensor.to(dtype)
