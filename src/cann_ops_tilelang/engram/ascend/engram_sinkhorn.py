"""The kernels of the optimizer's steps."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.runtime import Call

MOST_COLUMNS = 15360
"""UB holds four such rows."""

_TILE = 4096
_SUMMED_COLUMNS, _PARTIALS_PER_COPY = 256, 80  # more than a step makes on 72 cores


def momentum(
    call: Call, *, grad: Tensor, momentum_buffer: Tensor, update: Tensor, beta1: float, nesterov: bool
) -> None:
    call.require_at_most("size", len(grad), 2**31 - _TILE)
    kernel, cores = advance_momentum(grad.dtype, momentum_buffer.dtype, nesterov), -(-len(grad) // _TILE)
    kernel(grad.contiguous(), momentum_buffer, update, beta1, 1 - beta1, min(call.cores, cores))


def partials(cores: int, rows: int, columns: int) -> int:
    """Each core sums over its own tiles."""
    return min(cores, -(-rows // _tile_rows(_width(columns))))


def step(
    call: Call, *, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, row_norm: Tensor, sums: Tensor, eps: float
) -> None:
    kernel = normalize_rows(_width(matrix.shape[1]), False)
    kernel(matrix.contiguous(), row_scale, col_scale.contiguous(), row_norm, sums, eps, 1.0, len(sums))


def reduce(call: Call, *, sums: Tensor, col_sumsq: Tensor) -> None:
    add_partials()(sums.contiguous(), col_sumsq, min(call.cores, -(-len(col_sumsq) // _SUMMED_COLUMNS)))


def finalize(
    call: Call, *, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, out: Tensor, eps: float, alpha: float
) -> None:
    inputs = (each.contiguous() for each in (matrix, row_scale, col_scale))
    normalize_rows(_width(out.shape[1]), True)(*inputs, None, out, eps, alpha, partials(call.cores, *out.shape))


def _width(columns: int) -> int:
    return -(-columns // A.STEP) * A.STEP


def _tile_rows(width: int) -> int:
    return max(1, _TILE // width)


@ascend.kernel
def advance_momentum(dtype: torch.dtype, buffer_dtype: torch.dtype, nesterov: bool) -> A.PrimFunc:
    size, element, buffer_element = T.dynamic("size"), A.element(dtype), A.element(buffer_dtype)

    @T.prim_func
    def advance_momentum(
        grad: T.Tensor((size,), element),
        momentum_buffer: T.Tensor((size,), buffer_element),
        update: T.Tensor((size,), "float32"),
        beta1: T.float32,
        rest: T.float32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            grad_ub, momentum_ub = T.alloc_shared((_TILE,), element), T.alloc_shared((_TILE,), buffer_element)
            update_ub = T.alloc_shared((_TILE,), "float32")
            T.annotate_buffer_versions({grad_ub: 2, momentum_ub: 3, update_ub: 2})
            for tile in T.Persistent([T.ceildiv(size, _TILE)], cores, core, group_size=1, num_stages=3):
                T.assume_no_conflict(momentum_buffer)
                T.assume_no_conflict(update)
                with T.Task():
                    T.copy(grad[tile * _TILE], grad_ub, l2_cache_ctrl=A.READ_ONCE)
                    T.copy(momentum_buffer[tile * _TILE], momentum_ub)
                with T.SimdVF():
                    kept, taken = A.both(S.vdup(beta1, "float32")), A.both(S.vdup(rest, "float32"))
                    for d in A.steps(_TILE):
                        fresh = A.mutable(A.product(taken, A.load(grad_ub[d])))
                        m = A.mutable(fresh)
                        A.add_product(m, kept, A.load(momentum_ub[d]))
                        A.store(momentum_ub[d], m)
                        if nesterov:
                            A.add_product(fresh, kept, m)
                        A.store(update_ub[d], fresh if nesterov else m)
                with T.Task():
                    T.copy(momentum_ub, momentum_buffer[tile * _TILE])
                    T.copy(update_ub, update[tile * _TILE])

    return advance_momentum


@T.macro
def _add_squares(
    squares: A.Pair, scale: A.Pair, matrix_ub: A.Buffer, col_ub: A.Buffer, row: A.Expr, d: A.Expr, inside: A.Pair | None
) -> None:
    y = A.padded(A.product(A.product(scale, A.load(matrix_ub[row, d])), A.load(col_ub[d])), inside)
    A.add_product(squares, y, y)


@ascend.kernel
def normalize_rows(width: int, is_final: bool) -> A.PrimFunc:
    """A task is a tile of rows. With `is_final` they go to `out`, and else their squares to the core's row of it."""
    rows, columns, written, height = T.dynamic("rows"), T.dynamic("columns"), T.dynamic("written"), _tile_rows(width)

    @T.prim_func
    def normalize_rows(
        matrix: T.Tensor((rows, columns), "float32"),
        row_scale: T.Tensor((rows,), "float32"),
        col_scale: T.Tensor((columns,), "float32"),
        row_norm: T.Tensor((rows,), "float32"),
        out: T.Tensor((written, columns), "float32"),
        eps: T.float32,
        alpha: T.float32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(columns <= width)
            matrix_ub, col_ub = T.alloc_shared((height, width), "float32"), T.alloc_shared((width,), "float32")
            scale_ub, factor_ub = T.alloc_shared((A.LANES,), "float32"), T.alloc_shared((A.LANES,), "float32")
            T.annotate_buffer_versions({matrix_ub: 3 if is_final else 2, col_ub: 1, scale_ub: 2, factor_ub: 1})
            T.copy(col_scale, col_ub[:columns])
            sums_ub, results_ub = T.alloc_shared((width,), "float32"), T.alloc_shared((2, A.LANES), "float32")
            if not is_final:
                T.annotate_buffer_versions({sums_ub: 1, results_ub: 2})
                with T.SimdVF():
                    A.clear(sums_ub, width)

            for tile in T.Persistent([T.ceildiv(rows, height)], cores, core, group_size=1, num_stages=2):
                T.assume_no_conflict(out if is_final else row_scale)
                first = tile * height
                count = A.computed_once(T.min(height, rows - first))
                with T.Task():
                    T.copy(matrix[first : first + count, :], matrix_ub[:count, :columns], l2_cache_ctrl=A.READ_ONCE)
                    T.copy(row_scale[first : first + count], scale_ub[:count])
                with T.SimdVF():
                    for row in T.serial(count):
                        squares, scale = A.zeros(), S.vld(scale_ub[row], "BRC_B32")
                        A.each_step(columns, _add_squares, squares, A.both(scale), matrix_ub, col_ub, row)
                        S.vsts(factor_ub[row], A.total(squares), dist="ONEPT_B32")
                    S.mem_bar("VST_VLD")
                    norms = S.vsqrt(S.vld(factor_ub[0]))
                    divisors = S.vadds(norms, eps)
                    S.vsts(factor_ub[0], A.divide(S.vdup(alpha, "float32"), divisors))
                    if not is_final:
                        S.vsts(results_ub[0, 0], norms)
                        S.vsts(results_ub[1, 0], A.divide(S.vld(scale_ub[0]), divisors))
                    S.mem_bar("VST_VLD")
                    for d in A.steps(width):
                        col, sums = A.load(col_ub[d]), None if is_final else A.mutable(A.load(sums_ub[d]))
                        for row in T.serial(count):
                            scale, factor = S.vld(scale_ub[row], "BRC_B32"), S.vld(factor_ub[row], "BRC_B32")
                            y = A.product(A.product(A.both(scale), A.load(matrix_ub[row, d])), col)
                            unit = A.product(y, A.both(factor))
                            if is_final:
                                A.store(matrix_ub[row, d], unit)
                            else:
                                A.add_product(sums, unit, unit)
                        if not is_final:
                            A.store(sums_ub[d], sums)
                if is_final:
                    T.copy(matrix_ub[:count, :columns], out[first : first + count, :])
                else:
                    T.assume_no_conflict(row_norm)
                    with T.Task():
                        T.copy(results_ub[0, :count], row_norm[first : first + count])
                        T.copy(results_ub[1, :count], row_scale[first : first + count])
            if not is_final:
                T.copy(sums_ub[:columns], out[core, :])

    return normalize_rows


@ascend.kernel
def add_partials() -> A.PrimFunc:
    partials, columns = T.dynamic("partials"), T.dynamic("columns")

    @T.prim_func
    def add_partials(
        sums: T.Tensor((partials, columns), "float32"), col_sumsq: T.Tensor((columns,), "float32"), cores: T.int32
    ) -> None:
        with T.Kernel(cores) as core:
            sums_ub = T.alloc_shared((_PARTIALS_PER_COPY, _SUMMED_COLUMNS), "float32")
            total_ub = T.alloc_shared((_SUMMED_COLUMNS,), "float32")
            for tile in T.Persistent([T.ceildiv(columns, _SUMMED_COLUMNS)], cores, core, group_size=1):
                with T.SimdVF():
                    A.clear(total_ub, _SUMMED_COLUMNS)
                for batch in T.serial(T.ceildiv(partials, _PARTIALS_PER_COPY)):
                    count = T.min(_PARTIALS_PER_COPY, partials - batch * _PARTIALS_PER_COPY)
                    T.copy(sums[batch * _PARTIALS_PER_COPY, tile * _SUMMED_COLUMNS], sums_ub)
                    with T.SimdVF():
                        for d in A.steps(_SUMMED_COLUMNS):
                            total = A.mutable(A.load(total_ub[d]))
                            for partial in T.serial(count):
                                A.add(total, A.load(sums_ub[partial, d]))
                            A.store(total_ub[d], total)
                T.copy(total_ub, col_sumsq[tile * _SUMMED_COLUMNS])

    return add_partials
