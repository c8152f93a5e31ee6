"""Launchers of the projection onto the logits.

The matrix products are PyTorch's, in the forms that write into a tensor, which autocast leaves in fp32. Those forms
refuse a parameter while gradients are recorded.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.mhc.ascend import stream_tiling, tiling
from cann_ops_tilelang.runtime import Call

_MERGE, _PROJECTION = "cann_ops_tilelang.mhc.ascend.merge", "cann_ops_tilelang.mhc.ascend.projection"


def merge_forward(call: Call, fn: Tensor, normw: Tensor, out_fn: Tensor) -> None:
    fn, normw = fn.contiguous(), normw.contiguous()
    cores = min(call.cores, -(-len(normw) // stream_tiling.MERGE_FORWARD_COLUMNS))
    for rows in _slices(len(fn), stream_tiling.MERGE_LOGITS):
        ascend.kernel(_MERGE, "merge_forward")(fn[rows], normw, out_fn[rows], cores)


def merge_backward(
    call: Call, fn: Tensor, normw: Tensor, out_fn_grad: Tensor, fn_grad: Tensor, normw_grad: Tensor
) -> None:
    fn, normw, out_fn_grad = fn.contiguous(), normw.contiguous(), out_fn_grad.contiguous()
    cores = min(call.cores, -(-len(normw) // stream_tiling.MERGE_BACKWARD_COLUMNS))
    for rows in _slices(len(fn), stream_tiling.MERGE_LOGITS):
        ascend.kernel(_MERGE, "merge_backward")(fn[rows], normw, out_fn_grad[rows], fn_grad[rows], normw_grad, cores)


@torch.no_grad()
def project_forward(call: Call, x: Tensor, fn: Tensor, out_mul_splitted: Tensor, sqrsum_splitted: Tensor) -> None:
    tokens, width = x.shape
    fn, out_mul, sqrsum = fn.contiguous(), out_mul_splitted[0, :, 0], sqrsum_splitted[0]
    tiles, columns = tiling.even_tiles(width, stream_tiling.project_forward_width(x.dtype))
    kernel = ascend.kernel(_PROJECTION, "project_forward", x.dtype)
    slab = stream_tiling.slab_tokens(tokens, width)
    scratch = None if x.dtype == torch.float32 else fn.new_empty(slab, width)
    for rows in _slices(tokens, slab):
        part = x[rows].contiguous()
        wide = None if scratch is None else scratch[: len(part)]
        kernel(part, wide, sqrsum[rows], tiles, columns, min(call.cores, len(part)))
        torch.mm(part if wide is None else wide, fn.T, out=out_mul[rows])


@torch.no_grad()
def project_backward(
    call: Call, out_mul_grad: Tensor, sqrsum_grad: Tensor, x: Tensor, fn: Tensor, x_grad: Tensor, fn_grad: Tensor
) -> None:
    tokens, width = x.shape
    if not tokens:
        fn_grad.zero_()
        return
    fn, out_mul_grad, sqrsum_grad = fn.contiguous(), out_mul_grad[:, 0].contiguous(), sqrsum_grad.contiguous()
    tiles, columns = tiling.even_tiles(width, stream_tiling.project_backward_width(x.dtype))
    kernel = ascend.kernel(_PROJECTION, "project_backward", x.dtype)
    slab = stream_tiling.slab_tokens(tokens, width)
    scratch = fn.new_empty(slab, width)
    for rows in _slices(tokens, slab):
        part = x[rows].contiguous()
        product = torch.mm(out_mul_grad[rows], fn, out=scratch[: len(part)])
        kernel(sqrsum_grad[rows], part, product, x_grad[rows], tiles, columns, min(call.cores, len(part) * tiles))
        wide = part if x.dtype == torch.float32 else product  # the kernel has replaced the product
        if rows.start:
            fn_grad.addmm_(out_mul_grad[rows].T, wide)
        else:
            torch.mm(out_mul_grad[rows].T, wide, out=fn_grad)


def _slices(length: int, step: int) -> Iterator[slice]:
    return (slice(first, first + step) for first in range(0, length, step))
