"""The kernel of `gather`. The copy engines do it all. A task is `run` rows, or a piece of one."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.runtime import Call
from cann_ops_tilelang.tensor.rows import as_bytes

TILE_BYTES = 64 << 10
STAGES = 3
LONGEST_ROW = 2**31 - 1 - TILE_BYTES
"""In bytes."""

_PITCHES = 256, 4096, 16384, TILE_BYTES  # each is a kernel


def forward(call: Call, *, x: Tensor, index: Tensor, result: Tensor) -> None:
    width = result.nbytes // len(index)
    call.require_at_most("row size", width, LONGEST_ROW, "its bytes")
    if not len(x):
        result.zero_()
        return
    pitch = next((each for each in _PITCHES if width <= each), TILE_BYTES)
    run = min(TILE_BYTES // pitch, -(-len(index) // call.cores))
    cores = min(call.cores, -(-len(index) // run) * -(-width // pitch))
    gather_rows(index.dtype, pitch)(as_bytes(x, width), index.contiguous(), as_bytes(result, width), run, cores)


@ascend.kernel
def gather_rows(index_dtype: torch.dtype, pitch: int) -> A.PrimFunc:
    rows, count, width = T.dynamic("rows"), T.dynamic("count"), T.dynamic("width")

    @T.prim_func
    def gather_rows(
        x: T.Tensor((rows, width), "uint8"),
        index: T.Tensor((count,), A.element(index_dtype)),
        result: T.Tensor((count, width), "uint8"),
        run: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(run <= TILE_BYTES // pitch)
            rows_ub = T.alloc_shared((TILE_BYTES // pitch, pitch), "uint8")
            T.annotate_buffer_versions({rows_ub: STAGES})
            pieces = A.computed_once(T.ceildiv(width, pitch))

            for task in T.Persistent([T.ceildiv(count, run) * pieces], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(result)
                top, left = T.truncdiv(task, pieces) * run, T.truncmod(task, pieces) * pitch
                height, length = T.min(run, count - top), T.min(pitch, width - left)
                with T.SimdVF():  # for the entries that are no rows
                    for i in T.serial(height):
                        for start in T.serial(0, length, ascend.VECTOR_BYTES):
                            S.vsts(rows_ub[i, start], S.vdup(0, "uint8"), dist="NORM_B8")
                for i in T.serial(height):
                    row = index[top + i]
                    if row >= 0 and row < rows:
                        T.copy(x[T.cast(row, "int32"), left : left + length], rows_ub[i, :length])
                T.copy(rows_ub[:height, :length], result[top : top + height, left : left + length])

    return gather_rows
