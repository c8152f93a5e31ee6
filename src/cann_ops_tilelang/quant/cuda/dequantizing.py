"""The kernel of every inverse cast. A thread takes 16 bytes of codes, in each of a few rows under the same scales."""

import torch

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.quant.cuda import matrices, scales, teams, variants
from cann_ops_tilelang.quant.cuda.variants import DECODED_LANES, Codes


def dequantize(kind: Codes, dtype: torch.dtype, aligned: bool) -> C.PrimFunc:
    """A batch has `rows` rows. If there are several, each has `scales_down` rows of scales, with their padding."""
    size, own_rows = variants.widest_pack(kind.element), variants.decoded_rows(kind)

    @T.prim_func
    def dequantize(
        data: matrices.declare("data", kind),
        data_pitch: T.int64,
        sf: scales.declare("sf", kind.scales),
        sf_pitch: T.int64,
        sf_step: T.int64,
        result: matrices.declare("result", dtype),
        rows: T.int64,
        width: T.int64,
        scales_down: T.int64,
        batches: T.int32,
        tiles_down: T.int32,
        tiles_across: T.int32,
    ) -> None:
        with T.Kernel(batches * tiles_down * tiles_across, threads=DECODED_LANES**2) as block:
            packs = matrices.Packs(size, aligned, width)
            batch, down, across = teams.locate_tile(block, tiles_down, tiles_across)
            top = C.keep((down * DECODED_LANES + C.thread() // DECODED_LANES) * own_rows)
            pack = C.keep(across * DECODED_LANES + C.thread() % DECODED_LANES)
            source = matrices.open_source(kind, packs, (data, data_pitch, sf, sf_pitch, sf_step), own_rows)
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
