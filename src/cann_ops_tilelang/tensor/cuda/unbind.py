"""The kernel of `unbind`. A thread takes one pack of bytes."""

import math

from torch import Tensor

from cann_ops_tilelang.backends import addresses, cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.runtime import Call
from cann_ops_tilelang.tensor.rows import as_bytes

_ROWS = 32  # in one launch


def forward(call: Call, *, from_: Tensor, rows: list[Tensor]) -> None:
    width = rows[0].nbytes
    pack = math.gcd(width, 16)
    source = cuda.aligned(as_bytes(from_, pack)).view(len(rows), -1, pack)
    for first in range(0, len(rows), _ROWS):
        group = rows[first : first + _ROWS]
        scatter_rows(pack)(source[first : first + _ROWS], *addresses.of(group, _ROWS), indirect=group)


@cuda.kernel
def scatter_rows(pack: int) -> C.PrimFunc:
    """After `source` come the rows' addresses."""
    count, packs = C.sizes("count", "packs")

    @T.prim_func
    def scatter_rows(source: T.Tensor((count, packs, pack), "uint8")) -> None:
        (targets,) = addresses.parameters(1, _ROWS)
        with T.Kernel(C.blocks(packs), T.cast(count, "int32"), threads=C.THREADS) as (block, i):
            row = addresses.tensor(targets, i, (packs, pack), "uint8")
            if C.item(block) < packs:
                C.move(row[C.item(block), 0], source[i, C.item(block), 0], pack)

    return scatter_rows
