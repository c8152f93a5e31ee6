"""The kernels of the optimizer's steps."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call

MOST_COLUMNS = 65536

_RUN = 8192  # the elements in a task of the momentum
_SUMMED_COLUMNS = 1024
_FEWEST_ROWS, _MOST_SLICES = 32, 64
_AHEAD = 1024  # elements


def momentum(
    call: Call, *, grad: Tensor, momentum_buffer: Tensor, update: Tensor, beta1: float, nesterov: bool
) -> None:
    tensors, bypasses_cache = (grad, momentum_buffer, update), cpu.should_stream(update, 4 * _RUN)
    kernel = advance_momentum(grad.dtype, momentum_buffer.dtype)
    kernel(-(-len(grad) // _RUN), 3 * update.nbytes, *tensors, beta1, 1 - beta1, nesterov, bypasses_cache)


def partials(cores: int, rows: int, columns: int) -> int:
    """The slices do not follow the thread count, so neither do the bits of the sums."""
    return min(-(-rows // _FEWEST_ROWS), _MOST_SLICES)


def step(
    call: Call, *, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, row_norm: Tensor, sums: Tensor, eps: float
) -> None:
    tensors = matrix, row_scale, col_scale, row_norm, sums
    normalize_rows()(len(sums), matrix.nbytes, *tensors, eps, 1.0, len(sums), False, False)


def reduce(call: Call, *, sums: Tensor, col_sumsq: Tensor) -> None:
    add_partials()(-(-len(col_sumsq) // _SUMMED_COLUMNS), sums.nbytes, sums, col_sumsq)


def finalize(
    call: Call, *, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, out: Tensor, eps: float, alpha: float
) -> None:
    slices, bypasses_cache = partials(call.cores, *out.shape), cpu.should_stream(out, 4 * out.shape[1])
    tensors = matrix, row_scale, col_scale, None, out
    normalize_rows()(slices, 2 * out.nbytes, *tensors, eps, alpha, slices, True, bypasses_cache)


@cpu.kernel
def advance_momentum(dtype: torch.dtype, buffer_dtype: torch.dtype) -> V.PrimFunc:
    (size,) = V.sizes("size")

    @T.prim_func
    def advance_momentum(
        task: T.int64,
        grad: T.Tensor((size,), V.storage(dtype)),
        momentum_buffer: T.Tensor((size,), V.storage(buffer_dtype)),
        update: T.Tensor((size,), "float32"),
        beta1: T.float32,
        rest: T.float32,
        nesterov: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            first = V.keep(task * _RUN)
            for offset, count in V.vectors(V.keep(T.min(_RUN, size - first))):
                i = first + offset
                V.prefetch(grad[i + _AHEAD])
                V.prefetch(momentum_buffer[i + _AHEAD])
                fresh = V.splat(rest) * V.load(grad[i], count)
                m = V.fma(beta1, V.load(momentum_buffer[i], count), fresh)
                V.store(momentum_buffer[i], m, count)
                if nesterov != 0:
                    V.store(update[i], V.fma(beta1, m, fresh), count, bypasses_cache)
                else:
                    V.store(update[i], m, count, bypasses_cache)

    return advance_momentum


@cpu.kernel
def normalize_rows() -> V.PrimFunc:
    """A task is a slice of the rows. With `is_final` they go to `out`, and else their squares to the task's row of it.

    The column scales, the scaled row and the sums are kept as vectors.
    """
    rows, columns, written = V.sizes("rows", "columns", "written")
    lanes = V.lanes()

    @T.prim_func
    def normalize_rows(
        task: T.int64,
        matrix: T.Tensor((rows, columns), "float32"),
        row_scale: T.Tensor((rows,), "float32"),
        col_scale: T.Tensor((columns,), "float32"),
        row_norm: T.Tensor((rows,), "float32"),
        out: T.Tensor((written, columns), "float32"),
        eps: T.float32,
        alpha: T.float32,
        slices: T.int64,
        is_final: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            held, squares = T.alloc_local((MOST_COLUMNS // lanes, 3), V.FLOATS), T.alloc_local((1,), V.FLOATS)
            for d, count in V.pieces(columns, lanes):
                held[V.div(d, lanes), 0] = V.load_any_order(col_scale[d], count)
                held[V.div(d, lanes), 2] = V.splat(0.0)
            for i in T.serial(V.keep(V.div(rows * task, slices)), V.keep(V.div(rows * (task + 1), slices))):
                scale = V.splat(row_scale[i])
                squares[0] = V.splat(0.0)
                for d, count in V.vectors(columns):
                    V.prefetch(matrix[i, d + _AHEAD])
                    y = V.keep(scale * V.load_any_order(matrix[i, d], count) * held[V.div(d, lanes), 0])
                    held[V.div(d, lanes), 1] = y
                    squares[0] = V.fma(y, y, squares[0])
                norm = V.libm("sqrtf", V.total(squares[0]))
                factor = V.splat(alpha / (norm + eps))
                if is_final != 0:
                    for d, count in V.vectors(columns):
                        V.prefetch(matrix[i + 1, d + _AHEAD])
                        V.store_any_order(out[i, d], held[V.div(d, lanes), 1] * factor, count, bypasses_cache)
                else:
                    row_norm[i] = norm
                    row_scale[i] = row_scale[i] / (norm + eps)
                    for v in V.loop(V.ceil_div(columns, lanes)):
                        V.prefetch(matrix[i + 1, v * lanes + _AHEAD])
                        unit = V.keep(held[v, 1] * factor)
                        held[v, 2] = V.fma(unit, unit, held[v, 2])
            if is_final == 0:
                for d, count in V.pieces(columns, lanes):
                    V.store_any_order(out[task, d], held[V.div(d, lanes), 2], count)

    return normalize_rows


@cpu.kernel
def add_partials() -> V.PrimFunc:
    partials, columns = V.sizes("partials", "columns")

    @T.prim_func
    def add_partials(
        task: T.int64, sums: T.Tensor((partials, columns), "float32"), col_sumsq: T.Tensor((columns,), "float32")
    ) -> None:
        with T.Kernel(1):
            first, totals = V.keep(task * _SUMMED_COLUMNS), T.alloc_local((_SUMMED_COLUMNS,), "float32")
            count = V.keep(T.min(_SUMMED_COLUMNS, columns - first))
            for d in T.serial(count):
                totals[d] = 0.0
            for partial, d in T.grid(partials, count):
                totals[d] += sums[partial, first + d]
            V.copy_run(col_sumsq[first], totals[0], count, 0)

    return add_partials
