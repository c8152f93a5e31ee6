"""The kernel of `unbind`. A task is a piece of one row."""

from torch import Tensor

from cann_ops_tilelang.backends import addresses, ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.runtime import Call
from cann_ops_tilelang.tensor.ascend.gather import LONGEST_ROW, STAGES, TILE_BYTES
from cann_ops_tilelang.tensor.rows import as_bytes

_ROWS = 32  # in one launch


def forward(call: Call, *, from_: Tensor, rows: list[Tensor]) -> None:
    width = rows[0].nbytes
    call.require_at_most("row size", width, LONGEST_ROW, "its bytes")
    source = as_bytes(from_, width)
    for first in range(0, len(rows), _ROWS):
        group = rows[first : first + _ROWS]
        cores = min(call.cores, len(group) * -(-width // TILE_BYTES))
        scatter_rows()(source[first : first + _ROWS], cores, *addresses.of(group, _ROWS), indirect=group)


@ascend.kernel
def scatter_rows() -> A.PrimFunc:
    """After `cores` come the rows' addresses."""
    count, width = T.dynamic("count"), T.dynamic("width")

    @T.prim_func
    def scatter_rows(source: T.Tensor((count, width), "uint8"), cores: T.int32) -> None:
        (targets,) = addresses.parameters(1, _ROWS)
        T.annotate_pass_configs({"tl.disable_loop_unswitching": True})  # it fails on a tensor made from an address
        with T.Kernel(cores) as core:
            piece_ub = T.alloc_shared((TILE_BYTES,), "uint8")
            T.annotate_buffer_versions({piece_ub: STAGES})
            pieces = A.computed_once(T.ceildiv(width, TILE_BYTES))

            for task in T.Persistent([count * pieces], cores, core, group_size=1, num_stages=STAGES):
                i, left = T.truncdiv(task, pieces), T.truncmod(task, pieces) * TILE_BYTES
                row, length = addresses.tensor(targets, i, (width,), "uint8"), T.min(TILE_BYTES, width - left)
                T.copy(source[i, left : left + length], piece_ub[:length], l2_cache_ctrl=A.READ_ONCE)
                T.copy(piece_ub[:length], row[left : left + length])

    return scatter_rows
