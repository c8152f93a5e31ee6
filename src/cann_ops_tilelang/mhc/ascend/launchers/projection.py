"""Launchers of the projection onto the logits."""

from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.mhc import matmuls
from cann_ops_tilelang.mhc.ascend import stream_tiling, tiling
from cann_ops_tilelang.runtime import Call

_MERGE, _PROJECTION = "cann_ops_tilelang.mhc.ascend.merge", "cann_ops_tilelang.mhc.ascend.projection"


def merge_forward(call: Call, fn: Tensor, normw: Tensor, out_fn: Tensor) -> None:
    fn, normw = fn.contiguous(), normw.contiguous()
    cores = min(call.cores, -(-len(normw) // stream_tiling.MERGE_FORWARD_COLUMNS))
    for rows in matmuls.slices(len(fn), stream_tiling.MERGE_LOGITS):
        ascend.kernel(_MERGE, "merge_forward")(fn[rows], normw, out_fn[rows], cores)


def merge_backward(
    call: Call, fn: Tensor, normw: Tensor, out_fn_grad: Tensor, fn_grad: Tensor, normw_grad: Tensor
) -> None:
    fn, normw, out_fn_grad = fn.contiguous(), normw.contiguous(), out_fn_grad.contiguous()
    cores = min(call.cores, -(-len(normw) // stream_tiling.MERGE_BACKWARD_COLUMNS))
    for rows in matmuls.slices(len(fn), stream_tiling.MERGE_LOGITS):
        ascend.kernel(_MERGE, "merge_backward")(fn[rows], normw, out_fn_grad[rows], fn_grad[rows], normw_grad, cores)


def project_forward(call: Call, x: Tensor, *others: Tensor) -> None:
    tiles, columns = tiling.even_tiles(x.shape[1], stream_tiling.project_forward_width(x.dtype))
    kernel = ascend.kernel(_PROJECTION, "project_forward", x.dtype)

    def widen(part: Tensor, wide: Tensor | None, sqrsum: Tensor) -> None:
        kernel(part, wide, sqrsum, tiles, columns, min(call.cores, len(part)))

    matmuls.project_forward(widen, x, *others)


def project_backward(call: Call, out_mul_grad: Tensor, sqrsum_grad: Tensor, x: Tensor, *others: Tensor) -> None:
    tiles, columns = tiling.even_tiles(x.shape[1], stream_tiling.project_backward_width(x.dtype))
    kernel = ascend.kernel(_PROJECTION, "project_backward", x.dtype)

    def accumulate(*tensors: Tensor) -> None:
        kernel(*tensors, tiles, columns, min(call.cores, len(tensors[0]) * tiles))

    matmuls.project_backward(accumulate, out_mul_grad, sqrsum_grad, x, *others)
