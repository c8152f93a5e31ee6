"""The loss of a product on every back end: the platform's matmul and the loss kernel, on a *slab* of tokens at a time.

The weight is taken in *panels* of rows, so that no conversion or partial product has its size. The products are in the
forms that write into a tensor, which autocast leaves alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.runtime import Call

# The logits' gradients are from -1 to 1. Times this, they fill fp16's range, where 1 / vocabulary would be subnormal.
_GAIN = 2.0**14


class Head(NamedTuple):
    """The checked arguments of a call."""

    x: Tensor
    weight: Tensor
    targets: Tensor
    ignore_index: int
    dtype: torch.dtype
    """That of the product's operands and of the logits."""


class Tiling(NamedTuple):
    """A back end's choices."""

    cross_entropy: Callable[..., None]
    """Its launcher."""
    tokens: Tensor
    """The indices of the tokens to visit. Only ignored ones may be missing."""
    slab: int
    panel: int


def for_accelerator(cross_entropy: Callable[..., None], head: Head) -> Tiling:
    """Return a tiling of all tokens.

    For each element of the weight, a slab moves about 16 bytes and does 6 operations for each token. An accelerator
    does some 300 operations in the time of one byte, so with this slab, moving takes a fifth as long as multiplying.
    """
    return Tiling(cross_entropy, torch.arange(len(head.x), device=head.x.device), slab=4096, panel=16384)


class _Panels:
    """The weight's panels. Their conversions share one buffer: new ones would fragment the CPU's heap."""

    def __init__(self, call: Call, head: Head, height: int) -> None:
        self._call, self._weight = call, head.weight
        self._buffer: Tensor | None = None
        self.slices = [slice(top, top + height) for top in range(0, len(head.weight), height)]

    def converted(self, panel: slice, dtype: torch.dtype) -> Tensor:
        """Return a panel, which is valid until the next. The dtypes that are asked for have one size."""
        rows = self._weight[panel]
        if rows.dtype == dtype:
            return rows
        if self._buffer is None:
            self._buffer = self._call.empty(self._weight[self.slices[0]].shape, dtype)
        return self._buffer[: len(rows)].view(dtype).copy_(rows)


@torch.no_grad()
def run(
    call: Call,
    head: Head,
    tiling: Tiling,
    losses: Tensor,
    grad_losses: Tensor | None,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    """Fill `grad_weight`, and the visited rows of `losses` and `grad_x`, in fp32. `grad_losses` defaults to ones."""
    if not len(tiling.tokens):
        if grad_weight is not None:
            grad_weight.zero_()
        return
    panels, has_gradient = _Panels(call, head, tiling.panel), grad_x is not None or grad_weight is not None
    # Its size does not follow the number of ignored tokens, so that each step finds the memory of the last.
    scratch = call.empty((min(len(head.x), tiling.slab), len(head.weight)), head.dtype)
    for number, rows in enumerate(tiling.tokens.tensor_split(-(-len(tiling.tokens) // tiling.slab))):
        targets, logits = head.targets.index_select(0, rows), scratch[: len(rows)]
        is_ignored = (targets == head.ignore_index)[:, None]
        x = head.x.index_select(0, rows).masked_fill_(is_ignored, 0).to(head.dtype)  # padding may hold NaN
        for panel in panels.slices:
            torch.mm(x, panels.converted(panel, head.dtype).T, out=logits[:, panel])

        own_losses, gains = losses.new_empty(len(rows)), losses.new_full((len(rows),), _GAIN)
        tiling.cross_entropy(
            call,
            logits=logits,
            targets=targets,
            ignore_index=head.ignore_index,
            statistics=losses.new_empty(len(rows), 2),
            losses=own_losses,
            grad_losses=gains if has_gradient else None,
            grad_logits=logits if has_gradient else None,
        )
        losses.index_copy_(0, rows, own_losses)
        if has_gradient:
            factors = (1 if grad_losses is None else grad_losses.index_select(0, rows)) / gains
            factors = factors[:, None].masked_fill(is_ignored, 0)
            own_grad_x = None if grad_x is None else grad_x.new_empty(x.shape)
            _multiply_back(logits, x * factors, panels, own_grad_x, grad_weight, number > 0)
            if grad_x is not None and own_grad_x is not None:
                grad_x.index_copy_(0, rows, own_grad_x.mul_(factors))


def _multiply_back(
    grad_logits: Tensor,
    x: Tensor,
    panels: _Panels,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
    adds_to_weight: bool,
) -> None:
    # A sum over a slab could overflow fp16, and no lower loss scale would help, since that is applied afterwards.
    dtype = torch.bfloat16 if grad_logits.dtype == torch.float16 else grad_logits.dtype
    x = x.to(dtype)
    for panel in panels.slices:
        part = grad_logits[:, panel].to(dtype)
        if grad_x is not None:
            _product(part, panels.converted(panel, dtype), grad_x, panel.start > 0)
        if grad_weight is not None:
            _product(part.T, x, grad_weight[panel], adds_to_weight)


def _product(left: Tensor, right: Tensor, total: Tensor, adds: bool) -> None:
    """Put `left @ right` into an fp32 tensor, or add it."""
    if left.dtype == torch.float32:
        total.addmm_(left, right, beta=int(adds))
    else:
        product = torch.mm(left, right, out=left.new_empty(total.shape))
        (total.add_ if adds else total.copy_)(product)
