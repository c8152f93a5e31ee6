"""The tiling of the loss of a product. Ignored tokens are left out."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.loss import slabs
from cann_ops_tilelang.loss.cpu.cross_entropy import cross_entropy
from cann_ops_tilelang.runtime import Call

# Each slab reads the weight twice, and reads and writes its gradient. With this many tokens, arithmetic hides that.
SLAB = 512
PANEL = 1024  # a converted one stays in the last cache


def linear_cross_entropy(
    call: Call,
    *,
    head: slabs.Head,
    losses: Tensor,
    grad_losses: Tensor | None,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    # Without instructions for them, PyTorch's 16-bit products take up to a hundred times as long as its fp32 ones.
    if head.dtype != torch.bfloat16 or isa.bfloat_unit() == "fp32":
        head = head._replace(dtype=torch.float32)
    tokens = (head.targets != head.ignore_index).nonzero()[:, 0]
    slabs.run(call, head, slabs.Tiling(cross_entropy, tokens, SLAB, PANEL), losses, grad_losses, grad_x, grad_weight)
