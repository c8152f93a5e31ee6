"""Rows of a tensor, chosen by an index."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang.runtime import Call, Launchers, check, gradient_of, operator
from cann_ops_tilelang.tensor.ascend import gather as ascend
from cann_ops_tilelang.tensor.cpu import gather as cpu
from cann_ops_tilelang.tensor.cuda import gather as cuda

_launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)


def gather(x: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `result[m] = x[index[m]]`, byte for byte.

    Without `out` it is differentiable: the gradients of a row that is taken several times are added in fp32.

    Args:
        x: `(rows, ...)`, of any dtype.
        index: `(M,)`, int32 or int64. An entry that is no row of `x` gives a row of zero bytes. So -1 can pad a
            batch, and does not count from the end.
        out: A contiguous `(M, ...)` of the dtype of `x`, to fill and return.
    """
    if out is None:
        return _gather(x, index, x.shape[0] if isinstance(x, Tensor) and x.ndim else 0)
    _gather_out(x, index, out)
    return out


@operator()
def _gather(call: Call, x: Tensor, index: Tensor, rows: int) -> Tensor:
    """`rows` is for the gradient, which would otherwise keep `x` alive."""
    result = call.empty(_result_shape(x, index), x.dtype)
    _fill(call, x, index, result)
    return result


@operator("out")
def _gather_out(call: Call, x: Tensor, index: Tensor, out: Tensor) -> None:
    check.output("out", out, (x.dtype,), _result_shape(x, index))
    _fill(call, x, index, out)


@gradient_of(_gather)
def _gradient(grad: Tensor, *, index: Tensor, rows: int) -> tuple[Tensor, None]:
    # Unlike `index_add_`, this sums in a fixed order on a GPU. One further row takes the entries that are no rows.
    wide = grad.reshape(len(grad), math.prod(grad.shape[1:])).to(torch.promote_types(grad.dtype, torch.float32))
    places = torch.where((index >= 0) & (index < rows), index, rows)
    sums = torch.ops.aten.embedding_dense_backward(wide, places, rows + 1, -1, False)
    return sums[:rows].to(grad.dtype).view(rows, *grad.shape[1:]), None


def _result_shape(x: Tensor, index: Tensor) -> tuple[int, ...]:
    if x.ndim == 0:
        raise ValueError("x must have shape (rows, ...), got ()")
    return *check.axes("index", index, check.INDICES, "M"), *x.shape[1:]


def _fill(call: Call, x: Tensor, index: Tensor, result: Tensor) -> None:
    if call.is_real and result.numel():
        _launch(call, x=x, index=index, result=result)
