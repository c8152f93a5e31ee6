"""From any leading axes to the one axis of tokens that a launcher takes."""

from torch import Tensor

from cann_ops_tilelang.runtime import Call, check


def streams_of(name: str, residual: Tensor) -> tuple[list[int], int, int]:
    """Check a residual, and return its leading sizes, its streams and their width."""
    check.dtype(name, residual, check.ACTIVATIONS)
    if residual.ndim < 2:
        raise ValueError(f"{name} must have shape (..., streams, hidden), got {tuple(residual.shape)}")
    check.not_empty(name, residual.shape, first_axis=residual.ndim - 2)
    *leading, streams, hidden = residual.shape
    return leading, streams, hidden


def has_tokens(call: Call, activation: Tensor) -> bool:
    """Tell whether there is anything to launch. A fake call does not ask, since its sizes may be symbolic."""
    return call.is_real and activation.numel() > 0


def by_token(tensor: Tensor, kept: int) -> Tensor:
    """Make one axis from all but the last `kept`. Of a contiguous tensor that is a view."""
    return tensor.reshape(-1, *tensor.shape[-kept:])
