"""What the functions share."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.mhc.differentiable import shapes
from cann_ops_tilelang.runtime import check

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def needs_gradient(*tensors: Tensor) -> bool:
    """Tell whether autograd would record a function of these."""
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])


def autocast(x: Tensor) -> Tensor:
    """Return what PyTorch's products would make of their input."""
    kind = x.device.type
    is_cast = not x.is_meta and torch.is_autocast_enabled(kind) and x.dtype in FLOATS
    return x.to(torch.get_autocast_dtype(kind)) if is_cast else x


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
    shape_of(name, residual, check.ACTIVATIONS)
    return shapes.streams_of(name, residual)


def checked(name: str, tensor: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Return a mask or a tensor of indices, which must have this dtype and shape."""
    shape_of(name, tensor, (dtype,))
    check.tensor(name, tensor, (dtype,), tuple(shape))
    return tensor


def converted(name: str, tensor: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Check a tensor's shape and convert it, differentiably. Autocast and `Module.to` leave floats of any width."""
    if shape_of(name, tensor) != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    return tensor.to(dtype)
