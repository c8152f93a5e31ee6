"""The Sinkhorn kernels. A task has a token for each lane, so that a matrix is streams² vectors."""

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.functions import decay
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.cpu.token_groups import count_groups
from cann_ops_tilelang.runtime import Call

ROWS, COLUMNS = "rows", "columns"

# The backward keeps the divisors of this many rounds. To go further back, it runs the forward again.
_KEPT_ROUNDS = 32


def forward(call: Call, *, comb_res_mix: Tensor, comb_res_mix_out: Tensor, repeat: int, eps: float) -> None:
    tokens, streams, _ = comb_res_mix.shape
    traffic = 2 * repeat * comb_res_mix.nbytes
    sinkhorn_forward(streams)(count_groups(tokens), traffic, comb_res_mix, comb_res_mix_out, repeat, eps)


def backward(call: Call, *, grad_output: Tensor, x: Tensor, grad_input: Tensor, repeat: int, eps: float) -> None:
    tokens, streams, _ = x.shape
    sinkhorn_backward(streams)(count_groups(tokens), 4 * repeat * x.nbytes, grad_output, x, grad_input, repeat, eps)


def _at(along: str, line: V.Expr, index: V.Expr) -> tuple[V.Expr, V.Expr]:
    return (line, index) if along == ROWS else (index, line)


def _place(corner: V.Expr, token: V.Expr, entry: V.Expr) -> tuple[V.Expr, V.Expr]:
    return corner.indices[0] + token, corner.indices[1] + entry


@T.macro
def _gather(matrix: V.Buffer, corner: T.Ref, count: V.Expr) -> None:
    """Load `count` tokens into the lanes. Each is a row of streams² entries, and the first starts at `corner`."""
    streams = int(matrix.shape[0])
    entries = T.alloc_local((streams * streams, V.lanes()), "float32")
    for token, entry in T.grid(count, streams * streams):
        entries[entry, token] = corner.buffer[_place(corner, token, entry)]
    for i, j in T.grid(streams, streams):
        matrix[i, j] = V.load(entries[i * streams + j, 0], count)


@T.macro
def _scatter(corner: T.Ref, count: V.Expr, matrix: V.Buffer) -> None:
    """The inverse of `_gather`."""
    streams = int(matrix.shape[0])
    entries = T.alloc_local((streams * streams, V.lanes()), "float32")
    for i, j in T.grid(streams, streams):
        V.store(entries[i * streams + j, 0], matrix[i, j], V.lanes())
    for token, entry in T.grid(count, streams * streams):
        corner.buffer[_place(corner, token, entry)] = entries[entry, token]


@T.macro
def _divide(matrix: V.Buffer, along: str, eps: V.Expr, divisors: V.Buffer, slot: V.Expr) -> None:
    """Divide each row or column by its sum plus `eps`, and leave those divisors in a row of `divisors`."""
    streams = int(matrix.shape[0])
    for line in T.serial(streams):
        divisors[slot, line] = V.splat(0.0)
        for index in T.serial(streams):
            divisors[slot, line] += matrix[_at(along, line, index)]
        divisors[slot, line] += V.splat(eps)
        for index in T.serial(streams):
            matrix[_at(along, line, index)] /= divisors[slot, line]


@T.macro
def _softmax(matrix: V.Buffer) -> None:
    streams = int(matrix.shape[0])
    peak, sums = T.alloc_local((1,), V.FLOATS), T.alloc_local((1, streams), V.FLOATS)
    for i in T.serial(streams):
        peak[0] = matrix[i, 0]
        for j in T.serial(1, streams):
            peak[0] = V.maximum(peak[0], matrix[i, j])
        for j in T.serial(streams):
            matrix[i, j] = decay(matrix[i, j] - peak[0])
    _divide(matrix, ROWS, 0.0, sums, 0)


@T.macro
def _rounds(matrix: V.Buffer, rounds: V.Expr, eps: V.Expr, divisors: V.Buffer) -> None:
    """Go on from the softmax. `divisors` is a ring, with two rows for each round."""
    for i, j in T.grid(*matrix.shape):
        matrix[i, j] += V.splat(eps)
    for turn in T.serial(rounds):
        slot = V.mod(2 * turn, int(divisors.shape[0]))
        if turn > 0:
            _divide(matrix, ROWS, eps, divisors, slot)
        _divide(matrix, COLUMNS, eps, divisors, slot + 1)


@T.macro
def normalize(target: T.Ref, source: T.Ref, count: V.Expr, streams: int, repeat: V.Expr, eps: V.Expr) -> None:
    """Normalise the logits of `count` tokens. `target` and `source` are the first entry of the first."""
    matrix, divisors = T.alloc_local((streams, streams), V.FLOATS), T.alloc_local((2, streams), V.FLOATS)
    _gather(matrix, source, count)
    _softmax(matrix)
    _rounds(matrix, repeat, eps, divisors)
    _scatter(target, count, matrix)


@T.macro
def _center(grad: V.Buffer, matrix: V.Buffer, along: str) -> None:
    """Take from each row or column of `grad` its sum under the weights of `matrix`."""
    streams = int(matrix.shape[0])
    mean = T.alloc_local((1,), V.FLOATS)
    for line in T.serial(streams):
        mean[0] = V.splat(0.0)
        for index in T.serial(streams):
            mean[0] = V.fma(grad[_at(along, line, index)], matrix[_at(along, line, index)], mean[0])
        for index in T.serial(streams):
            grad[_at(along, line, index)] -= mean[0]


@T.macro
def _undo(grad: V.Buffer, matrix: V.Buffer, along: str, divisors: V.Buffer, slot: V.Expr) -> None:
    """Take the gradient and the matrix back through one `_divide`."""
    _center(grad, matrix, along)
    for line, index in T.grid(*matrix.shape):
        grad[_at(along, line, index)] /= divisors[slot, line]
        matrix[_at(along, line, index)] *= divisors[slot, line]


@cpu.kernel
def sinkhorn_forward(streams: int) -> V.PrimFunc:
    (tokens,) = V.sizes("tokens")

    @T.prim_func
    def sinkhorn_forward(
        task: T.int64,
        comb_res_mix: T.Tensor((tokens, streams * streams), "float32"),
        comb_res_mix_out: T.Tensor((tokens, streams * streams), "float32"),
        repeat: T.int64,
        eps: T.float32,
    ) -> None:
        with T.Kernel(1):
            first = V.keep(task * V.lanes())
            normalize(
                comb_res_mix_out[first, 0],
                comb_res_mix[first, 0],
                V.keep(T.min(tokens - first, V.lanes())),
                streams,
                repeat,
                eps,
            )

    return sinkhorn_forward


@cpu.kernel
def sinkhorn_backward(streams: int) -> V.PrimFunc:
    (tokens,) = V.sizes("tokens")
    shape, square = (tokens, streams * streams), (streams, streams)

    @T.prim_func
    def sinkhorn_backward(
        task: T.int64,
        grad_output: T.Tensor(shape, "float32"),
        x: T.Tensor(shape, "float32"),
        grad_input: T.Tensor(shape, "float32"),
        repeat: T.int64,
        eps: T.float32,
    ) -> None:
        with T.Kernel(1):
            softmax = T.alloc_local(square, V.FLOATS)
            matrix = T.alloc_local(square, V.FLOATS)
            grad = T.alloc_local(square, V.FLOATS)
            divisors = T.alloc_local((2 * _KEPT_ROUNDS, streams), V.FLOATS)
            first = V.keep(task * V.lanes())
            count = V.keep(T.min(tokens - first, V.lanes()))
            _gather(grad, grad_output[first, 0], count)
            _gather(softmax, x[first, 0], count)
            _softmax(softmax)

            for undone in T.serial(repeat):
                turn = V.keep(repeat - 1 - undone)
                if V.mod(undone, _KEPT_ROUNDS) == 0:
                    for i, j in T.grid(*square):
                        matrix[i, j] = softmax[i, j]
                    _rounds(matrix, turn + 1, eps, divisors)
                slot = V.mod(2 * turn, 2 * _KEPT_ROUNDS)
                _undo(grad, matrix, COLUMNS, divisors, slot + 1)
                if turn > 0:
                    _undo(grad, matrix, ROWS, divisors, slot)

            _center(grad, softmax, ROWS)
            for i, j in T.grid(*square):
                grad[i, j] *= softmax[i, j]
            _scatter(grad_input[first, 0], count, grad)

    return sinkhorn_backward
