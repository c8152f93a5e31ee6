"""The steps of an optimizer that balances the L2 norms of the rows and columns of a table's update."""

import torch
from torch import Tensor

from cann_ops_tilelang.engram.ascend import engram_sinkhorn as ascend
from cann_ops_tilelang.engram.cpu import engram_sinkhorn as cpu
from cann_ops_tilelang.engram.cuda import engram_sinkhorn as cuda
from cann_ops_tilelang.engram.engram_gate import bool_as_real
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator

COLUMNS = Limit("column count", cpu=cpu.MOST_COLUMNS, ascend=ascend.MOST_COLUMNS, cuda=cuda.MOST_COLUMNS)

_PARTIALS = {"cpu": cpu.partials, "ascend": ascend.partials, "cuda": cuda.partials}
_launch_momentum = Launchers(cpu=cpu.momentum, ascend=ascend.momentum, cuda=cuda.momentum)
_launch_step = Launchers(cpu=cpu.step, ascend=ascend.step, cuda=cuda.step)
_launch_reduce = Launchers(cpu=cpu.reduce, ascend=ascend.reduce, cuda=cuda.reduce)
_launch_finalize = Launchers(cpu=cpu.finalize, ascend=ascend.finalize, cuda=cuda.finalize)


def engram_sinkhorn_momentum_update(
    grad: Tensor, momentum_buffer: Tensor, beta1: float, nesterov: bool = True
) -> Tensor:
    """Advance the momentum, and return the update to balance, `(size,)` fp32. In fp32:

        m               = beta1 * momentum_buffer + (1 - beta1) * grad
        momentum_buffer = m, rounded to its dtype
        result          = beta1 * m + (1 - beta1) * grad        or m without `nesterov`

    Args:
        grad: `(size,)`, bf16 or fp32.
        momentum_buffer: `(size,)`, contiguous, in either of those dtypes. It is modified.
    """
    return _engram_sinkhorn_momentum_update(grad, momentum_buffer, bool_as_real(beta1), nesterov)


def engram_sinkhorn_step(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Scale the rows of `Y = row_scale[:, None] * matrix * col_scale` to unit norm, by changing only `row_scale`:

        row_norm[i]  = sqrt(Σ_d Y[i, d]²)
        row_scale[i] = row_scale[i] / (row_norm[i] + eps)
        col_sumsq[d] = Σ_i (Y[i, d] / (row_norm[i] + eps))²

    A row of zeros adds nothing, and its scale grows by `1 / eps`. Set that scale to 0 before the next step, which could
    take it to infinity.

    Args:
        matrix: `(rows, columns)` fp32.
        row_scale: `(rows,)` fp32, contiguous. It is modified.
        col_scale: `(columns,)` fp32.
        eps: Finite, zero or more.

    Returns:
        `(row_norm, col_sumsq)`, `(rows,)` and `(columns,)` in fp32. The sums repeat under one configuration.
    """
    return _engram_sinkhorn_step(matrix, row_scale, col_scale, bool_as_real(eps))


def engram_sinkhorn_step_reduce(col_sumsq_partial: Tensor, col_sumsq: Tensor) -> None:
    """Overwrite `col_sumsq` with the sum of the partials, in a fixed order.

    Args:
        col_sumsq_partial: `(partials, columns)` fp32. Or `(columns,)` for one, as `engram_sinkhorn_step` returns it.
        col_sumsq: `(columns,)` fp32, contiguous.
    """
    _engram_sinkhorn_step_reduce(col_sumsq_partial, col_sumsq)


def engram_sinkhorn_finalize(
    matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float, out: Tensor | None = None
) -> Tensor:
    """Return the balanced matrix, whose rows have a norm of about `|alpha|`. A row of zeros stays so if `eps > 0`.

    With the arguments and the notation of `engram_sinkhorn_step`, none of which is modified:

        result[i, d] = alpha * Y[i, d] / (row_norm[i] + eps)

    Args:
        out: A buffer to fill and return, like `matrix`.
    """
    arguments = matrix, row_scale, col_scale, bool_as_real(eps), bool_as_real(alpha)
    if out is None:
        return _engram_sinkhorn_finalize(*arguments)
    _engram_sinkhorn_finalize_out(*arguments, out)
    return out


@operator("momentum_buffer")
def _engram_sinkhorn_momentum_update(
    call: Call, grad: Tensor, momentum_buffer: Tensor, beta1: float, nesterov: bool
) -> Tensor:
    shape = check.axes("grad", grad, check.ACTIVATIONS, "size")
    check.output("momentum_buffer", momentum_buffer, check.ACTIVATIONS, shape)
    check.finite("beta1", beta1)
    update = call.empty(shape, torch.float32)
    if update.numel():
        _launch_momentum(
            call, grad=grad, momentum_buffer=momentum_buffer, update=update, beta1=beta1, nesterov=nesterov
        )
    return update


@operator("row_scale")
def _engram_sinkhorn_step(
    call: Call, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    rows, columns = _check_scaled(call, matrix, row_scale, col_scale, eps)
    check.output("row_scale", row_scale, check.FP32, (rows,))
    row_norm = call.empty((rows,), torch.float32)
    if not (call.is_real and rows):
        return row_norm, call.zeros((columns,), torch.float32)
    col_sumsq, partials = call.empty((columns,), torch.float32), _PARTIALS[call.backend](call.cores, rows, columns)
    sums = col_sumsq.view(1, -1) if partials == 1 else call.empty((partials, columns), torch.float32)
    _launch_step(call, matrix=matrix, row_scale=row_scale, col_scale=col_scale, row_norm=row_norm, sums=sums, eps=eps)
    if partials > 1:
        _launch_reduce(call, sums=sums, col_sumsq=col_sumsq)
    return row_norm, col_sumsq


@operator("col_sumsq")
def _engram_sinkhorn_step_reduce(call: Call, col_sumsq_partial: Tensor, col_sumsq: Tensor) -> None:
    axes = ("columns",) if col_sumsq_partial.ndim == 1 else ("partials", "columns")
    shape = check.axes("col_sumsq_partial", col_sumsq_partial, check.FP32, *axes)
    check.output("col_sumsq", col_sumsq, check.FP32, shape[-1:])
    if call.is_real and col_sumsq_partial.numel():
        _launch_reduce(call, sums=col_sumsq_partial.reshape(-1, shape[-1]), col_sumsq=col_sumsq)
    elif call.is_real:
        col_sumsq.zero_()


@operator()
def _engram_sinkhorn_finalize(
    call: Call, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float
) -> Tensor:
    return _finalize(call, matrix, row_scale, col_scale, eps, alpha, None)


@operator("out")
def _engram_sinkhorn_finalize_out(
    call: Call, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float, out: Tensor
) -> None:
    _finalize(call, matrix, row_scale, col_scale, eps, alpha, out)


def _finalize(
    call: Call, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float, out: Tensor | None
) -> Tensor:
    shape = _check_scaled(call, matrix, row_scale, col_scale, eps)
    check.finite("alpha", alpha)
    out = call.empty(shape, torch.float32) if out is None else out
    check.output("out", out, check.FP32, shape)
    if out.numel():
        _launch_finalize(call, matrix=matrix, row_scale=row_scale, col_scale=col_scale, out=out, eps=eps, alpha=alpha)
    return out


def _check_scaled(call: Call, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float) -> torch.Size:
    rows, columns = shape = check.axes("matrix", matrix, check.FP32, "rows", "columns")
    check.not_empty("matrix", shape, first_axis=1)
    check.tensor("row_scale", row_scale, check.FP32, (rows,))
    check.tensor("col_scale", col_scale, check.FP32, (columns,))
    check.not_negative("eps", eps)
    COLUMNS.require(call, columns)
    return shape
