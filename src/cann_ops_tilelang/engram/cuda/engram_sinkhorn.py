"""The kernels of the optimizer's steps."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.runtime import Call

MOST_COLUMNS = 16384

_BLOCKS_PER_SM = 3
_PACKS_IN_FLIGHT = 8  # for each thread
_SLICES = C.THREADS // C.WARP


def momentum(
    call: Call, *, grad: Tensor, momentum_buffer: Tensor, update: Tensor, beta1: float, nesterov: bool
) -> None:
    kernel = advance_momentum(grad.dtype, momentum_buffer.dtype)
    kernel(grad, momentum_buffer, update, beta1, 1 - beta1, int(nesterov))


def partials(cores: int, rows: int, columns: int) -> int:
    """Each block sums over its own rows."""
    return min(_BLOCKS_PER_SM * cores, -(-rows // _layout(columns)[1]))


def step(
    call: Call, *, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, row_norm: Tensor, sums: Tensor, eps: float
) -> None:
    normalize_rows(matrix.shape[1], False)(matrix, row_scale, col_scale, row_norm, sums, eps, 1.0, len(sums))


def reduce(call: Call, *, sums: Tensor, col_sumsq: Tensor) -> None:
    add_partials()(sums, col_sumsq)


def finalize(
    call: Call, *, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, out: Tensor, eps: float, alpha: float
) -> None:
    blocks = partials(2 * call.cores, *out.shape)  # more than a step has, since none leaves a partial
    normalize_rows(out.shape[1], True)(matrix, row_scale, col_scale, None, out, eps, alpha, blocks)


def _layout(columns: int) -> tuple[C.Row, int]:
    """Return how a block holds a row, and how many rows it holds at a time."""
    row = C.held_row(torch.float32, columns, chunks=1)
    return row, max(1, _PACKS_IN_FLIGHT // row.chunks)


@T.macro
def _advance(tensors: tuple[C.Buffer, ...], scalars: tuple[C.Expr, ...], place: C.Expr, count: int) -> None:
    (grad, momentum_buffer, update), (beta1, rest, nesterov) = tensors, scalars
    g, m = C.floats(count), C.floats(count)
    C.move(g[0], grad[place], count)
    C.move(m[0], momentum_buffer[place], count)
    for i in T.unroll(count):
        m[i] = C.fma(beta1, m[i], rest * g[i])
        g[i] = T.Select(nesterov != 0, C.fma(beta1, m[i], rest * g[i]), m[i])
    C.move(momentum_buffer[place], m[0], count)
    C.move(update[place], g[0], count)


@cuda.kernel
def advance_momentum(dtype: torch.dtype, buffer_dtype: torch.dtype) -> C.PrimFunc:
    """A thread takes one pack, and the one after the last of those takes the rest singly."""
    (size,), pack = C.sizes("size"), 16 // min(dtype.itemsize, buffer_dtype.itemsize)

    @T.prim_func
    def advance_momentum(
        grad: T.Tensor((size,), C.element(dtype)),
        momentum_buffer: T.Tensor((size,), C.element(buffer_dtype)),
        update: T.Tensor((size,), "float32"),
        beta1: T.float32,
        rest: T.float32,
        nesterov: T.int32,
    ) -> None:
        with T.Kernel(C.blocks(size, C.THREADS * pack), threads=C.THREADS) as block:
            first, tensors, scalars = C.item(block) * pack, (grad, momentum_buffer, update), (beta1, rest, nesterov)
            if first + pack <= size:
                _advance(tensors, scalars, first, pack)
            else:
                for i in T.serial(size - first):
                    _advance(tensors, scalars, first + i, 1)

    return advance_momentum


@cuda.kernel
def normalize_rows(columns: int, is_final: bool) -> C.PrimFunc:
    """With `is_final` the rows go to `out`, and else their squares to the block's row of it."""
    (rows, written), (row, height) = C.sizes("rows", "written"), _layout(columns)

    @T.prim_func
    def normalize_rows(
        matrix: T.Tensor((rows, columns), "float32"),
        row_scale: T.Tensor((rows,), "float32"),
        col_scale: T.Tensor((columns,), "float32"),
        row_norm: T.Tensor((rows,), "float32"),
        out: T.Tensor((written, columns), "float32"),
        eps: T.float32,
        alpha: T.float32,
        blocks: T.int64,
    ) -> None:
        with T.Kernel(C.blocks(blocks, 1), threads=row.threads) as block:
            y = T.alloc_local((height, row.chunks, row.pack), "float32")
            col = T.alloc_local((row.chunks, row.pack), "float32")
            col_sums = T.alloc_local((row.chunks, row.pack), "float32")
            squares, own_scale = C.floats(height), C.floats(1)
            sums = C.alloc_sums(2 * height, row.threads)  # the turns alternate between two sets
            lane = C.thread() % C.WARP
            T.clear(col_sums)
            for chunk in T.unroll(row.chunks):
                if row.has(chunk):
                    C.move(col[chunk, 0], col_scale[row.column(chunk)], row.pack)

            for turn in T.serial(T.truncdiv((rows + height - 1) // height - block + blocks - 1, blocks)):
                first = C.keep((turn * blocks + block) * height)
                for i in T.unroll(height):
                    for chunk in T.unroll(row.chunks):
                        if first + i < rows and row.has(chunk):
                            C.move(y[i, chunk, 0], matrix[first + i, row.column(chunk)], row.pack)
                own_scale[0] = T.if_then_else(T.And(lane < height, first + lane < rows), row_scale[first + lane], 0.0)
                for i in T.unroll(height):
                    scale = C.keep(T.shfl_sync(own_scale[0], i))
                    squares[i] = 0
                    for chunk in T.unroll(row.chunks):
                        if first + i < rows and row.has(chunk):
                            for j in T.unroll(row.pack):
                                y[i, chunk, j] = scale * y[i, chunk, j] * col[chunk, j]
                                squares[i] = C.fma(y[i, chunk, j], y[i, chunk, j], squares[i])
                which = T.cast(turn % 2, "int32") * height
                C.share_sums(squares, sums, which)

                norm = C.keep(T.sqrt(C.total(sums, which + lane % height)))  # lane i does row i's arithmetic
                own_factor = C.keep(alpha / (norm + eps))
                if False if is_final else T.And(C.thread() < height, first + lane < rows):
                    row_norm[first + lane] = norm
                    row_scale[first + lane] = own_scale[0] / (norm + eps)
                for i in T.unroll(height):
                    factor = C.keep(T.shfl_sync(own_factor, i))
                    for chunk in T.unroll(row.chunks):
                        if first + i < rows and row.has(chunk):
                            for j in T.unroll(row.pack):
                                y[i, chunk, j] *= factor
                                if not is_final:
                                    col_sums[chunk, j] = C.fma(y[i, chunk, j], y[i, chunk, j], col_sums[chunk, j])
                            if is_final:
                                C.move(out[first + i, row.column(chunk)], y[i, chunk, 0], row.pack)
            for chunk in T.unroll(row.chunks):
                if False if is_final else row.has(chunk):
                    C.move(out[C.wide(block), row.column(chunk)], col_sums[chunk, 0], row.pack)

    return normalize_rows


@cuda.kernel
def add_partials() -> C.PrimFunc:
    """A block has a column for each lane, and each of its warps sums a slice of the partials."""
    partials, columns = C.sizes("partials", "columns")

    @T.prim_func
    def add_partials(
        sums: T.Tensor((partials, columns), "float32"), col_sumsq: T.Tensor((columns,), "float32")
    ) -> None:
        with T.Kernel(C.blocks(columns, C.WARP), threads=C.THREADS) as block:
            warp, lane = C.thread() // C.WARP, C.thread() % C.WARP
            d, total, slices = C.wide(block) * C.WARP + lane, C.floats(1), T.alloc_shared((_SLICES, C.WARP), "float32")
            total[0] = 0
            if d < columns:
                for partial in T.serial(C.wide(warp), partials, _SLICES):
                    total[0] += sums[partial, d]
            slices[warp, lane] = total[0]
            T.sync_threads()
            if d < columns and warp == 0:
                for other in T.unroll(1, _SLICES):
                    total[0] += slices[other, lane]
                col_sumsq[d] = total[0]

    return add_partials
