"""The dequantizing kernel, behind `cast_back` and `dynamic_mx_dequant`. A task is a run of rows."""

from functools import partial

import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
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
            source = decoding.reader(encoding, data, sf, block_rows, period)
            top, bottom = V.keep(task * task_rows), V.keep(T.min((task + 1) * task_rows, rows))
            decoding.decode(source, top, bottom, 0, columns, partial(_write, source, result, stream), True)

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
    if values.dtype == V.FLOATS:
        V.store_mostly_exact(result[row, column], values, count, stream)
    elif result.dtype == V.storage(torch.bfloat16):
        V.store(result[row, column], values, count, stream)
    else:
        V.store(result[row, column], V.from_bits(V.as_high_halves(values)), count, stream)
