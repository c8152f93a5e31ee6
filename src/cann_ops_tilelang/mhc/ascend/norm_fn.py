"""The launchers of the projection onto the logits. Sizes and the core count are run-time arguments of the kernels."""

from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.mhc import matmuls
from cann_ops_tilelang.mhc.ascend import merge, mix_tiling, projection, rmsnorm, stream_tiling
from cann_ops_tilelang.mhc.ascend.tiling import even_tiles
from cann_ops_tilelang.runtime import Call

MOST_NORM_LOGITS = mix_tiling.NORM_ELEMENTS
MOST_NORM_ELEMENTS = 2**31 - 1 - mix_tiling.NORM_ELEMENTS
"""The logits of all tokens, which the normalisation counts in 32 bits."""


def merge_forward(call: Call, *, fn: Tensor, normw: Tensor, out_fn: Tensor) -> None:
    fn, normw = fn.contiguous(), normw.contiguous()
    cores = min(call.cores, -(-len(normw) // stream_tiling.MERGE_FORWARD_COLUMNS))
    for rows in matmuls.slices(len(fn), stream_tiling.MERGE_LOGITS):
        merge.merge_forward()(fn[rows], normw, out_fn[rows], cores)


def merge_backward(
    call: Call, *, fn: Tensor, normw: Tensor, out_fn_grad: Tensor, fn_grad: Tensor, normw_grad: Tensor
) -> None:
    fn, normw, out_fn_grad = fn.contiguous(), normw.contiguous(), out_fn_grad.contiguous()
    cores = min(call.cores, -(-len(normw) // stream_tiling.MERGE_BACKWARD_COLUMNS))
    for rows in matmuls.slices(len(fn), stream_tiling.MERGE_LOGITS):
        merge.merge_backward()(fn[rows], normw, out_fn_grad[rows], fn_grad[rows], normw_grad, cores)


def project_forward(call: Call, *, x: Tensor, fn: Tensor, out_mul: Tensor, sqrsum: Tensor) -> None:
    tiles, columns = even_tiles(x.shape[1], stream_tiling.project_forward_width(x.dtype))
    kernel = projection.project_forward(x.dtype)

    def widen(part: Tensor, wide: Tensor | None, squares: Tensor) -> None:
        kernel(part, wide, squares[:, None], tiles, columns, min(call.cores, len(part)))

    matmuls.project_forward(widen, x, fn, out_mul, sqrsum)


def project_backward(
    call: Call, *, out_mul_grad: Tensor, sqrsum_grad: Tensor, x: Tensor, fn: Tensor, x_grad: Tensor, fn_grad: Tensor
) -> None:
    tiles, columns = even_tiles(x.shape[1], stream_tiling.project_backward_width(x.dtype))
    kernel = projection.project_backward(x.dtype)

    def accumulate(squares_grad: Tensor, part: Tensor, product: Tensor, part_grad: Tensor) -> None:
        kernel(squares_grad[:, None], part, product, part_grad, tiles, columns, min(call.cores, len(part) * tiles))

    matmuls.project_backward(accumulate, out_mul_grad, sqrsum_grad, x, fn, x_grad, fn_grad)


def rmsnorm_forward(
    call: Call,
    *,
    out_mul_splitted: Tensor,
    sqrsum_splitted: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out: Tensor,
    rms_group_size: int,
    rms_eps: float,
) -> None:
    tasks = _rmsnorm_tasks(call, *out.shape)
    partials = (tensor.contiguous().flatten(1) for tensor in (out_mul_splitted, sqrsum_splitted))
    kernel = rmsnorm.rmsnorm_forward(len(out_mul_splitted) > 1)
    kernel(*partials, out_mul.view(-1), sqrsum, out.view(-1), 1 / rms_group_size, rms_eps, *tasks)


def rmsnorm_backward(
    call: Call,
    *,
    out_grad: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out_mul_grad: Tensor,
    sqrsum_grad: Tensor,
    rms_group_size: int,
    rms_eps: float,
) -> None:
    tasks = _rmsnorm_tasks(call, *out_grad.shape)
    inputs = map(ascend.flat, (out_grad, out_mul, sqrsum))
    rmsnorm.rmsnorm_backward()(*inputs, out_mul_grad.view(-1), sqrsum_grad, 1 / rms_group_size, rms_eps, *tasks)


def _rmsnorm_tasks(call: Call, tokens: int, logits: int) -> tuple[int, int, int]:
    """Return the kernel's last arguments: the logits of a token, the tokens of a task, and the cores."""
    call.require_at_most("logit count", tokens * logits, MOST_NORM_ELEMENTS, "all tokens together")
    most = min(mix_tiling.NORM_TOKENS, mix_tiling.NORM_ELEMENTS // logits)
    unit = min(most, mix_tiling.LANES)
    return logits, *mix_tiling.spread(tokens, call.cores, most // unit * unit, unit)
