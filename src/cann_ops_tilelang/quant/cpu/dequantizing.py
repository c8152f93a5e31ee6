"""The dequantizing kernel, behind `cast_back` and `dynamic_mx_dequant`. A task is a run of rows."""

from functools import partial

import tilelang.cpu.language as T
import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.quant.cpu import decoding, matrix, scales
from cann_ops_tilelang.quant.cpu.variants import Encoding

_PREFETCH_COLUMNS = 4096


def dequantize(encoding: Encoding, dtype: torch.dtype) -> V.PrimFunc:
    rows, columns = V.sizes("rows", "columns")

    @T.prim_func
    def dequantize(
        task: T.int64,
        data: matrix.declare("data", encoding),
        sf: scales.declare("sf", encoding),
        result: T.Tensor((rows, columns), V.storage(dtype)),
        period: T.int64,
        block_rows: T.int64,
        task_rows: T.int64,
        stream: T.int64,
    ) -> None:
        with T.Kernel(1):
            source = decoding.reader(encoding, data, sf)
            blocks_per_batch = V.keep(scales.padded(encoding, V.ceil_div(period, block_rows)))
            for row in T.serial(task * task_rows, T.min((task + 1) * task_rows, rows)):
                i = V.keep(V.div(row, period) * blocks_per_batch + V.div(V.mod(row, period), block_rows))
                decoding.decode_row(source, row, i, 0, columns, partial(_write, source, result, stream))

    return dequantize


@T.macro
def _write(
    source: decoding.Reader,
    result: V.Buffer,
    stream: V.Expr,
    row: V.Expr,
    column: V.Expr,
    values: V.Expr,
    count: V.Expr,
) -> None:
    V.prefetch(source.at(row, column + _PREFETCH_COLUMNS))
    # Under a power of two, which most scales are, a product has no more bits than its code.
    V.store_mostly_exact(result[row, column], values, count, stream)
