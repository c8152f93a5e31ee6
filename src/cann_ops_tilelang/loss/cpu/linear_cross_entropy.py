"""The tiling of the loss of a product. Ignored tokens are left out."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.loss import slabs
from cann_ops_tilelang.loss.cpu.cross_entropy import cross_entropy
from cann_ops_tilelang.runtime import Call

# Each slab reads the weight twice, and reads and writes its gradient. With this many tokens, arithmetic hides that.
_SLABS = {torch.float32: 512, torch.bfloat16: 1024}
# An fp32 copy of a panel then has about 16 MiB. Fewer rows would slow the products.
_PANEL_ELEMENTS, _FEWEST_PANEL_ROWS = 1 << 22, 512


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
    vocabulary, hidden = head.weight.shape
    panel = max(_PANEL_ELEMENTS // hidden // _FEWEST_PANEL_ROWS, 1) * _FEWEST_PANEL_ROWS
    is_copied = not head.weight.dtype == head.dtype == torch.float32
    tokens = (head.targets != head.ignore_index).nonzero()[:, 0]
    tiling = slabs.Tiling(cross_entropy, tokens, _SLABS[head.dtype], panel if is_copied else vocabulary)
    slabs.run(call, head, tiling, losses, grad_losses, grad_x, grad_weight)
