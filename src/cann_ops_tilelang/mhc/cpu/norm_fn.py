"""The launchers of the projection onto the logits. Token counts and widths are run-time arguments of the kernels."""

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.mhc.cpu import merge, projection, rmsnorm
from cann_ops_tilelang.mhc.cpu.token_groups import count_groups
from cann_ops_tilelang.runtime import Call

_MERGED_COLUMNS = 1024
_FORWARD_TOKENS = 64  # they share the cost of reading `fn`
_FORWARD_LOGITS = 24  # they share the cost of reading `x`
_BACKWARD_WEIGHTS = 24 * 1024  # the elements of `fn` in a task, which keeps them and their sums in cache


def merge_forward(call: Call, *, fn: Tensor, normw: Tensor, out_fn: Tensor) -> None:
    merge.merge_forward()(len(fn), 2 * fn.nbytes, fn, normw, out_fn)


def merge_backward(
    call: Call, *, fn: Tensor, normw: Tensor, out_fn_grad: Tensor, fn_grad: Tensor, normw_grad: Tensor
) -> None:
    tasks = -(-fn.shape[1] // _MERGED_COLUMNS)
    merge.merge_backward(_MERGED_COLUMNS)(tasks, 4 * fn.nbytes, fn, normw, out_fn_grad, fn_grad, normw_grad)


def project_forward(call: Call, *, x: Tensor, fn: Tensor, out_mul: Tensor, sqrsum: Tensor) -> None:
    traffic, pairs = _as_traffic(x, fn), -(-len(x) // 2)
    # A group's sums for two tokens must stay in registers, of which AVX-512 has 32 and the others 16.
    group_size = min(6 if isa.current() is isa.AVX512 else 4, len(fn) + len(fn) % 2)
    groups, most_groups = -(-len(fn) // group_size), _FORWARD_LOGITS // group_size
    threads = cpu.threads_for(pairs * groups, traffic)
    # At few tokens, reading `fn` is most of the work, so the threads share the logits first.
    span = min(most_groups, -(-groups // threads) if len(x) <= _FORWARD_TOKENS else groups)
    across = -(-groups // span)
    size = min(_FORWARD_TOKENS, 2 * -(-pairs // -(-threads // across)))
    kernel = projection.project_forward(x.dtype, len(fn), _FORWARD_TOKENS, group_size, most_groups)
    kernel(-(-len(x) // size) * across, traffic, x, fn, out_mul, sqrsum, size, span)


def project_backward(
    call: Call, *, out_mul_grad: Tensor, sqrsum_grad: Tensor, x: Tensor, fn: Tensor, x_grad: Tensor, fn_grad: Tensor
) -> None:
    logits, width = fn.shape
    columns = min(max(_BACKWARD_WEIGHTS // logits // 32, 1) * 32, 1024)
    kernel = projection.project_backward(x.dtype, logits, columns)
    kernel(-(-width // columns), 2 * _as_traffic(x, fn), out_mul_grad, sqrsum_grad, x, fn, x_grad, fn_grad)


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
    tokens, logits = out.shape
    tensors = out_mul_splitted, sqrsum_splitted, out_mul, sqrsum, out
    rmsnorm.rmsnorm_forward(logits)(count_groups(tokens), 3 * out.nbytes, *tensors, rms_group_size, rms_eps)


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
    tokens, logits = out_grad.shape
    tensors = out_grad, out_mul, sqrsum, out_mul_grad, sqrsum_grad
    rmsnorm.rmsnorm_backward(logits)(count_groups(tokens), 3 * out_grad.nbytes, *tensors, rms_group_size, rms_eps)


def _as_traffic(x: Tensor, fn: Tensor) -> int:
    """Memory moves about a byte in the time of four multiplications."""
    return x.nbytes + fn.nbytes + x.numel() * len(fn) // 4
