"""Sinkhorn's iteration. A thread holds the matrix of one token in its registers.

Step 0 and every second step after it normalise the columns, and the others the rows.
"""

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T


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


def sinkhorn_forward(streams: int) -> C.PrimFunc:
    (tokens,) = C.sizes("tokens")
    size = streams**2

    @T.prim_func
    def sinkhorn_forward(
        logits: T.Tensor((tokens, size), "float32"),
        result: T.Tensor((tokens, size), "float32"),
        repeat: T.int32,
        eps: T.float32,
    ) -> None:
        with T.Kernel(C.blocks(tokens, C.WARP), threads=C.WARP) as block:
            t, matrix = C.item(block, C.WARP), C.floats(size)
            if t < tokens:
                C.move(matrix[0], logits[t, 0], size)
                iterate(matrix, streams, repeat, eps)
                C.move(result[t, 0], matrix[0], size)

    return sinkhorn_forward


def sinkhorn_backward(streams: int, repeat: int) -> C.PrimFunc:
    """Only the divisors are kept, since they give each matrix back from the next."""
    (tokens,) = C.sizes("tokens")
    size = streams**2

    @T.prim_func
    def sinkhorn_backward(
        grad_output: T.Tensor((tokens, size), "float32"),
        logits: T.Tensor((tokens, size), "float32"),
        grad_input: T.Tensor((tokens, size), "float32"),
        eps: T.float32,
    ) -> None:
        with T.Kernel(C.blocks(tokens, C.WARP), threads=C.WARP) as block:
            t, matrix, grad = C.item(block, C.WARP), C.floats(size), C.floats(size)
            divisors = T.alloc_shared((2 * repeat - 1, streams, C.WARP), "float32")
            if t < tokens:
                C.move(matrix[0], logits[t, 0], size)
                iterate(matrix, streams, repeat, eps, divisors)
                C.move(grad[0], grad_output[t, 0], size)
                for turn in T.serial(1, repeat):
                    _undo(matrix, grad, streams, True, divisors, 2 * (repeat - turn))
                    _undo(matrix, grad, streams, False, divisors, 2 * (repeat - turn) - 1)
                _undo(matrix, grad, streams, True, divisors, 0)

                C.move(matrix[0], logits[t, 0], size)
                _softmax(matrix, streams, 0.0)
                for line in T.unroll(streams):
                    dot = _project(matrix, grad, streams, False, line)
                    for k in T.unroll(streams):
                        grad[line * streams + k] = (grad[line * streams + k] - dot) * matrix[line * streams + k]
                C.move(grad_input[t, 0], grad[0], size)

    return sinkhorn_backward
