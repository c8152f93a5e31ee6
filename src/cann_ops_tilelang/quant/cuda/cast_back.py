"""The kernel of every inverse cast. A thread takes 16 bytes of codes, in each of a few rows under the same scales."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.cuda import launching, matrices, teams, variants
from cann_ops_tilelang.codec.cuda.variants import DECODED_LANES, Codes
from cann_ops_tilelang.codec.quantized import Quantized
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, source: Quantized, result: Tensor) -> None:
    (rows, columns), period = result.shape, source.period
    codes, pack = launching.codes_of(call, source), variants.widest_pack(source.format)
    inputs, is_aligned = launching.readable([source], pack)
    batches, tile_rows = rows // period, variants.decoded_rows(codes) * DECODED_LANES
    tiles = -(-period // tile_rows), -(-columns // (pack * DECODED_LANES))
    scale_rows = len(source.sf) // batches * codes.scales.packing
    sizes = period, launching.units(columns, pack, is_aligned), scale_rows, batches, *tiles
    dequantize(codes, result.dtype, is_aligned)(result.view(-1), *sizes, *inputs)


@cuda.kernel
def dequantize(kind: Codes, dtype: torch.dtype, aligned: bool) -> C.PrimFunc:
    """A batch has `rows` rows. If there are several, each has `scales_down` rows of scales, with their padding."""
    size, own_rows = variants.widest_pack(kind.element), variants.decoded_rows(kind)

    @T.prim_func
    def dequantize(
        result: matrices.declare("result", dtype),
        rows: T.int64,
        width: T.int64,
        scales_down: T.int64,
        batches: T.int32,
        tiles_down: T.int32,
        tiles_across: T.int32,
    ) -> None:
        data = matrices.parameters("data", kind)
        with T.Kernel(batches * tiles_down * tiles_across, threads=DECODED_LANES**2) as block:
            packs = matrices.Packs(size, aligned, width)
            batch, down, across = teams.locate_tile(block, tiles_down, tiles_across)
            top = C.keep((down * DECODED_LANES + C.thread() // DECODED_LANES) * own_rows)
            pack = C.keep(across * DECODED_LANES + C.thread() % DECODED_LANES)
            source = matrices.open_source(data, packs, own_rows)
            if top < rows and pack < packs.per_row:
                matrices.clear(source)
                i = C.keep(batch * scales_down + top // T.int64(kind.block[0]))
                matrices.fetch_scales(source.scaling, packs, 0, i, pack)
                for slot in T.unroll(own_rows):
                    if top + slot < rows:
                        matrices.fetch_entries(source, slot, batch * rows + top + slot, pack)
                for slot in T.unroll(own_rows):
                    if top + slot < rows:
                        values = matrices.values(source, slot, 0)
                        matrices.store(result, width, packs, batch * rows + top + slot, pack, values)

    return dequantize
