"""Sinkhorn's iteration. A thread holds the matrix of one token in its registers.

Step 0 and every second step after it normalise the columns, and the others the rows.
"""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.mhc.cuda import mixing
from cann_ops_tilelang.runtime import Call

MOST_STREAMS = mixing.MOST_STREAMS


def forward(call: Call, *, comb_res_mix: Tensor, comb_res_mix_out: Tensor, repeat: int, eps: float) -> None:
    sinkhorn_forward(comb_res_mix.shape[1])(comb_res_mix.flatten(1), comb_res_mix_out.flatten(1), repeat, eps)


def most_backward_rounds(streams: int, device: torch.device) -> int:
    """A warp keeps the divisors of every step in shared memory."""
    return (cuda.shared_memory_limit(device) // (4 * streams * C.WARP) + 1) // 2


def backward(call: Call, *, grad_output: Tensor, x: Tensor, grad_input: Tensor, repeat: int, eps: float) -> None:
    sinkhorn_backward(x.shape[1], repeat)(grad_output.flatten(1), x.flatten(1), grad_input.flatten(1), eps)


def _at(streams: int, by_columns: bool, line: C.Expr, k: C.Expr) -> C.Expr:
    """Return the place of element `k` of a row or a column."""
    return k * streams + line if by_columns else line * streams + k


@T.macro
def _softmax(matrix: C.Buffer, streams: int, eps: C.Expr) -> None:
    peak, total = C.floats(1), C.floats(1)
    for line in T.unroll(streams):
        peak[0] = matrix[line * streams]
        total[0] = 0
        for k in T.unroll(1, streams):
            peak[0] = T.max(peak[0], matrix[line * streams + k])
        for k in T.unroll(streams):
            matrix[line * streams + k] = T.exp(matrix[line * streams + k] - peak[0])
            total[0] += matrix[line * streams + k]
        factor = 1.0 / total[0]
        for k in T.unroll(streams):
            matrix[line * streams + k] = C.fma(matrix[line * streams + k], factor, eps)


@T.macro
def _normalise(matrix: C.Buffer, streams: int, eps: C.Expr, by_columns: bool, divisors: C.Buffer, step: C.Expr) -> None:
    total = C.floats(1)
    for line in T.unroll(streams):
        total[0] = eps
        for k in T.unroll(streams):
            total[0] += matrix[_at(streams, by_columns, line, k)]
        if divisors is not None:
            divisors[step, line, C.thread()] = total[0]
        factor = 1.0 / total[0]
        for k in T.unroll(streams):
            matrix[_at(streams, by_columns, line, k)] *= factor


@T.macro
def iterate(matrix: C.Buffer, streams: int, repeat: C.Expr, eps: C.Expr, divisors: C.Buffer = None) -> None:
    """Turn logits into the result, in place. `divisors` may receive those of each step, line and thread."""
    _softmax(matrix, streams, eps)
    _normalise(matrix, streams, eps, True, divisors, 0)
    for turn in T.serial(1, repeat):
        _normalise(matrix, streams, eps, False, divisors, 2 * turn - 1)
        _normalise(matrix, streams, eps, True, divisors, 2 * turn)


@T.macro
def _project(matrix: C.Buffer, grad: C.Buffer, streams: int, by_columns: bool, line: C.Expr) -> C.Expr:
    """Return the part of a line's gradient that its normalisation takes from every element."""
    dot = C.floats(1)
    dot[0] = 0
    for k in T.unroll(streams):
        dot[0] = C.fma(grad[_at(streams, by_columns, line, k)], matrix[_at(streams, by_columns, line, k)], dot[0])
    return dot[0]


@T.macro
def _undo(matrix: C.Buffer, grad: C.Buffer, streams: int, by_columns: bool, divisors: C.Buffer, step: C.Expr) -> None:
    """Take the matrix and its gradient back before a step."""
    for line in T.unroll(streams):
        divisor = divisors[step, line, C.thread()]
        factor = 1.0 / divisor
        dot = _project(matrix, grad, streams, by_columns, line)
        for k in T.unroll(streams):
            grad[_at(streams, by_columns, line, k)] = (grad[_at(streams, by_columns, line, k)] - dot) * factor
            matrix[_at(streams, by_columns, line, k)] *= divisor


@cuda.kernel
def sinkhorn_forward(streams: int) -> C.PrimFunc:
    (tokens,) = C.sizes("tokens")
    size = streams**2

    @T.prim_func
    def sinkhorn_forward(
        comb_res_mix: T.Tensor((tokens, size), "float32"),
        comb_res_mix_out: T.Tensor((tokens, size), "float32"),
        repeat: T.int32,
        eps: T.float32,
    ) -> None:
        with T.Kernel(C.blocks(tokens, C.WARP), threads=C.WARP) as block:
            t, matrix = C.item(block, C.WARP), C.floats(size)
            if t < tokens:
                C.move(matrix[0], comb_res_mix[t, 0], size)
                iterate(matrix, streams, repeat, eps)
                C.move(comb_res_mix_out[t, 0], matrix[0], size)

    return sinkhorn_forward


@cuda.kernel
def sinkhorn_backward(streams: int, repeat: int) -> C.PrimFunc:
    """Only the divisors are kept, since they give each matrix back from the next."""
    (tokens,) = C.sizes("tokens")
    size = streams**2

    @T.prim_func
    def sinkhorn_backward(
        grad_output: T.Tensor((tokens, size), "float32"),
        x: T.Tensor((tokens, size), "float32"),
        grad_input: T.Tensor((tokens, size), "float32"),
        eps: T.float32,
    ) -> None:
        with T.Kernel(C.blocks(tokens, C.WARP), threads=C.WARP) as block:
            t, matrix, grad = C.item(block, C.WARP), C.floats(size), C.floats(size)
            divisors = T.alloc_shared((2 * repeat - 1, streams, C.WARP), "float32")
            if t < tokens:
                C.move(matrix[0], x[t, 0], size)
                iterate(matrix, streams, repeat, eps, divisors)
                C.move(grad[0], grad_output[t, 0], size)
                for turn in T.serial(1, repeat):
                    _undo(matrix, grad, streams, True, divisors, 2 * (repeat - turn))
                    _undo(matrix, grad, streams, False, divisors, 2 * (repeat - turn) - 1)
                _undo(matrix, grad, streams, True, divisors, 0)

                C.move(matrix[0], x[t, 0], size)
                _softmax(matrix, streams, 0.0)
                for line in T.unroll(streams):
                    dot = _project(matrix, grad, streams, False, line)
                    for k in T.unroll(streams):
                        grad[line * streams + k] = (grad[line * streams + k] - dot) * matrix[line * streams + k]
                C.move(grad_input[t, 0], grad[0], size)

    return sinkhorn_backward
