"""The loss of a language model's head."""

import torch
from torch import Tensor

from cann_ops_tilelang.loss import labels
from cann_ops_tilelang.loss.linear_cross_entropy import _linear_cross_entropy
from cann_ops_tilelang.nn.functional.common import checked, flat, needs_gradient, shape_of


def linear_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Return `cross_entropy_forward` of `x @ weight.T`, in fp32, with the logits of only a slab of tokens at a time.

    For `"sum"` and `"mean"`, the call computes the gradients too, if autograd is recording, and the backward only
    scales them. So evaluate under `torch.no_grad()`. For `"none"`, the backward computes the logits again.

    The product is the platform's matmul: in autocast's dtype, or else in the dtype of `x` and `weight`, or in fp32 if
    they differ. The CPU uses fp32 for fp16, and for bf16 too unless it has instructions for that. Each gradient is
    summed in fp32, and has the dtype of its tensor.

    Args:
        x: `(..., hidden)`, bf16, fp16 or fp32.
        weight: `(vocabulary, hidden)`, bf16, fp16 or fp32.
        targets: `(...)` int64.
        ignore_index: A token with this target adds nothing, whatever its `x` holds. On the CPU it costs no product.
        reduction: `"none"` for `(...)`, or `"sum"` or `"mean"` for a scalar.
    """
    labels.require_reduction(reduction)
    if not (shape := shape_of("x", x)):
        raise ValueError("x must have shape (..., hidden), got ()")
    shape_of("weight", weight)
    checked("targets", targets, torch.int64, shape[:-1])
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    else:
        dtype = x.dtype if x.dtype == weight.dtype else torch.float32
    is_summed = reduction != "none"
    wanted = is_summed and needs_gradient(x), is_summed and needs_gradient(weight)
    loss, _, _ = _linear_cross_entropy(flat(x, 1), weight, flat(targets, 0), ignore_index, dtype, is_summed, *wanted)
    if reduction == "mean":
        return labels.mean(loss, targets, ignore_index)
    return loss if is_summed else loss.view(targets.shape)
