"""The dequantizing kernel, behind `cast_back` and `dynamic_mx_dequant`. A task is a run of rows."""

from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import decoding, launching, matrix, scales
from cann_ops_tilelang.codec.cpu.variants import Encoding
from cann_ops_tilelang.codec.quantized import Quantized
from cann_ops_tilelang.runtime import Call

_PREFETCH_COLUMNS = 4096


def forward(call: Call, *, source: Quantized, result: Tensor) -> None:
    rows, columns = result.shape
    data, sf, encoding = launching.readable(source)
    # The rows of a task share the work on their scales.
    task_rows = max(-(-launching.TASK_ELEMENTS // columns), min(source.block[0], 32))
    bypasses_cache = cpu.should_stream(result, columns * result.itemsize, reads_little=True)
    sizes = source.period, min(source.block[0], rows), task_rows
    kernel = dequantize(encoding, result.dtype)
    kernel(
        -(-rows // task_rows),
        data.nbytes + result.nbytes,
        data,
        sf,
        result,
        *sizes,
        bypasses_cache,
        *launching.tensor_scale_of(source),
    )


@cpu.kernel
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
        bypasses_cache: T.int64,
    ) -> None:
        tensor_scale = scales.tensor_scale_parameter(encoding)
        with T.Kernel(1):
            source = decoding.reader(encoding, data, sf, block_rows, period, tensor_scale, dtype == torch.bfloat16)
            top, bottom = V.keep(task * task_rows), V.keep(T.min((task + 1) * task_rows, rows))
            decoding.decode(source, top, bottom, 0, columns, partial(_write, source, result, bypasses_cache), True)

    return dequantize


@T.macro
def _write(
    source: decoding.Reader,
    result: V.Buffer,
    bypasses_cache: V.Expr,
    row: V.Expr,
    column: V.Expr,
    values: V.Expr,
    count: V.Expr,
) -> None:
    V.prefetch(source.at(row, column + _PREFETCH_COLUMNS))
    if values.dtype == V.FLOATS:
        V.store_mostly_exact(result[row, column], values, count, bypasses_cache)
    elif result.dtype == V.storage(torch.bfloat16):
        V.store(result[row, column], values, count, bypasses_cache)
    else:
        V.store(result[row, column], V.from_bits(V.as_high_halves(values)), count, bypasses_cache)
