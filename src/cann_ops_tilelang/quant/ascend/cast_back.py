"""The dequantizing kernel, behind `cast_back` and `dynamic_mx_dequant`."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend import decoders
from cann_ops_tilelang.codec.ascend.decoders import STEP
from cann_ops_tilelang.codec.ascend.storage import Storage, operands, tensor_scale_of
from cann_ops_tilelang.codec.ascend.windows import Buffer, declare_rows, tensor_scale_parameter
from cann_ops_tilelang.codec.quantized import Quantized
from cann_ops_tilelang.runtime import Call

# A tile of fp32 results and its codes take 80 KiB. A few hundred tokens still make a tile for every core.
_TILE_ROWS, _TILE_COLUMNS = 32, 512
_STAGES = 2


def forward(call: Call, *, source: Quantized, result: Tensor) -> None:
    data, sf, storage = operands(call, source)
    dequantize(storage, result.dtype)(
        data, sf, result, len(result) // source.period, source.period, call.cores, *tensor_scale_of(source)
    )


def _tile(storage: Storage) -> tuple[int, int]:
    """Return a tile whose rows are whole blocks or divide one. It is narrower if its scales would not fit UB."""
    height, width = storage.block
    rows = next(rows for rows in range(_TILE_ROWS, 0, -1) if rows % height == 0 or height % rows == 0)
    return rows, STEP if height < 8 and width % 16 else _TILE_COLUMNS


@ascend.kernel
def dequantize(storage: Storage, dtype: torch.dtype) -> A.PrimFunc:
    """`result` is a stack of `batches` matrices of `period` rows, each with its own words of scales."""
    data_type, sf_type = decoders.declare(storage)
    result_dtype = A.element(dtype)
    tile_rows, tile_columns = _tile(storage)
    in_bf16 = dtype == torch.bfloat16 and storage.is_exact_in_bf16

    @T.prim_func
    def dequantize(
        data: data_type,
        sf: sf_type,
        result: declare_rows("result", result_dtype),
        batches: T.int32,
        period: T.int32,
        cores: T.int32,
    ) -> None:
        tensor_scale = tensor_scale_parameter(storage)
        with T.Kernel(cores) as core:
            columns = result.shape[1]
            reader = decoders.allocate(
                storage, (tile_rows, tile_columns), "bfloat16" if in_bf16 else "float32", tensor_scale=tensor_scale
            )
            result_ub = T.alloc_shared((tile_rows, tile_columns), result_dtype)
            T.annotate_buffer_versions({**reader.versions(_STAGES), result_ub: _STAGES})
            down, across = T.ceildiv(period, tile_rows), T.ceildiv(columns, tile_columns)
            for index in T.Persistent([batches * down * across], cores, core, group_size=1, num_stages=_STAGES):
                T.assume_no_conflict(result)
                tile = decoders.locate(reader, index, period, columns)
                decoders.fetch(reader, data, sf, tile)
                with T.SimdVF():
                    decoders.spread_scales(reader, tile)
                    _decode(reader, tile, result_ub, in_bf16)
                row, left, height, width = tile.rows_before + tile.top, tile.left, tile.height, tile.width
                T.copy(result_ub[:height, :width], result[row : row + height, left : left + width])

    return dequantize


@T.macro
def _decode(reader: decoders.Reader, tile: decoders.Tile, result_ub: Buffer, in_bf16: bool) -> None:
    table = decoders.code_table(reader)
    for run, step in T.grid(reader.runs(tile), T.ceildiv(tile.width, STEP)):
        column = step * STEP
        scales = (decoders.load_bf16_scales if in_bf16 else decoders.load_scales)(reader, run, column)
        for k in T.serial(T.min(reader.run, tile.height) if reader.run > 1 else 1):
            row = run * reader.run + k
            if in_bf16:
                S.vsts(result_ub[row, column], S.vmul(decoders.load_e2m1(reader, row, column), scales), dist="NORM_B16")
            else:
                A.store(result_ub[row, column], decoders.load_values(reader, table, row, column, scales))
