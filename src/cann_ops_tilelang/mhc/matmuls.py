"""The projection on an accelerator: the platform's matmul, on slabs of tokens that a kernel widens to fp32.

The products are in the forms that write into a tensor, which autocast leaves in fp32. Those forms refuse a parameter
while gradients are recorded.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

SCRATCH_BYTES = 64 << 20
"""The bound on the fp32 copy of a slab, unless a single token is larger."""


@torch.no_grad()
def project_forward(widen: Callable[..., None], x: Tensor, fn: Tensor, out_mul: Tensor, sqrsum: Tensor) -> None:
    """`widen(part, wide, sqrsum)` sums the squares of a slab, and copies it to `wide` unless it is fp32 already."""
    tokens, width = x.shape
    fn, slab = fn.contiguous(), slab_tokens(tokens, width)
    scratch = None if x.dtype == torch.float32 else fn.new_empty(slab, width)
    for rows in slices(tokens, slab):
        part = x[rows].contiguous()
        wide = None if scratch is None else scratch[: len(part)]
        widen(part, wide, sqrsum[rows])
        torch.mm(part if wide is None else wide, fn.T, out=out_mul[rows])


@torch.no_grad()
def project_backward(
    accumulate: Callable[..., None],
    out_mul_grad: Tensor,
    sqrsum_grad: Tensor,
    x: Tensor,
    fn: Tensor,
    x_grad: Tensor,
    fn_grad: Tensor,
) -> None:
    """`accumulate(sqrsum_grad, part, product, x_grad)` adds to `x_grad`, and widens a bf16 `part` into `product`."""
    tokens, width = x.shape
    fn, out_mul_grad, sqrsum_grad = fn.contiguous(), out_mul_grad.contiguous(), sqrsum_grad.contiguous()
    slab = slab_tokens(tokens, width)
    scratch = fn.new_empty(slab, width)
    for rows in slices(tokens, slab):
        part = x[rows].contiguous()
        product = torch.mm(out_mul_grad[rows], fn, out=scratch[: len(part)])
        accumulate(sqrsum_grad[rows], part, product, x_grad[rows])
        wide = part if x.dtype == torch.float32 else product
        if rows.start:
            fn_grad.addmm_(out_mul_grad[rows].T, wide)
        else:
            torch.mm(out_mul_grad[rows].T, wide, out=fn_grad)


def slab_tokens(tokens: int, width: int) -> int:
    """Split the tokens into the fewest even slabs whose fp32 copies fit the scratch. Return the tokens in one."""
    slabs = -(-tokens // max(1, SCRATCH_BYTES // (4 * width)))
    return -(-tokens // slabs)


def slices(length: int, step: int) -> Iterator[slice]:
    """Cut a length into steps."""
    return (slice(first, first + step) for first in range(0, length, step))
