"""The tiling of the loss of a product. It visits ignored tokens too: counting them would wait for the device."""

from torch import Tensor

from cann_ops_tilelang.loss import slabs
from cann_ops_tilelang.loss.ascend.cross_entropy import cross_entropy
from cann_ops_tilelang.runtime import Call


def linear_cross_entropy(
    call: Call,
    *,
    head: slabs.Head,
    losses: Tensor,
    grad_losses: Tensor | None,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    slabs.run(call, head, slabs.for_accelerator(cross_entropy, head), losses, grad_losses, grad_x, grad_weight)
