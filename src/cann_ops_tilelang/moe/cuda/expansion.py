"""The kernel of the expansion. A thread loads one pack of a token, whatever it holds, and stores it for each slot."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.runtime import Call

_ROWS_PER_TASK = 16
_PACKS = {16: (torch.int32, 4), 8: (torch.int32, 2), 4: (torch.int32, 1), 2: (torch.int16, 1), 1: (torch.uint8, 1)}


def expand(call: Call, *, x: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor, expanded: Tensor) -> None:
    row_bytes = x.shape[1] * x.itemsize
    dtype, pack = _PACKS[pack_bytes := math.gcd(row_bytes, 16)]
    source, target = (
        each.view(-1).view(dtype).view(-1, row_bytes // pack_bytes, pack) for each in (cuda.aligned(x), expanded)
    )
    tasks = max(len(x), -(-len(expanded) // _ROWS_PER_TASK))
    copy_rows(dtype, pack)(source, token_topk_to_pos, pos_to_expert, target, tasks)


@cuda.kernel
def copy_rows(dtype: torch.dtype, pack: int) -> C.PrimFunc:
    """A task copies one token, if there are that many, and clears the padding among every `tasks`-th row."""
    tokens, topk, rows, packs = C.sizes("tokens", "topk", "rows", "packs")
    element = C.element(dtype)

    @T.prim_func
    def copy_rows(
        x: T.Tensor((tokens, packs, pack), element),
        token_topk_to_pos: T.Tensor((tokens, topk), "int32"),
        pos_to_expert: T.Tensor((rows,), "int32"),
        expanded: T.Tensor((rows, packs, pack), element),
        tasks: T.int64,
    ) -> None:
        with T.Kernel(C.blocks(tasks * packs), threads=C.THREADS) as block:
            t = C.keep(T.truncdiv(C.item(block), packs))
            column, held = C.keep(C.item(block) - t * packs), T.alloc_local((pack,), element)
            if t < tokens:
                C.move(held[0], x[t, column, 0], pack)
                for k in T.serial(topk):
                    row = C.keep(C.wide(token_topk_to_pos[t, k]))
                    if row >= 0 and row < rows:
                        C.move(expanded[row, column, 0], held[0], pack)
            if t < tasks:
                for i in T.unroll(pack):
                    held[i] = 0
                for turn in T.serial(T.truncdiv(rows - t + tasks - 1, tasks)):
                    if pos_to_expert[t + turn * tasks] < 0:
                        C.move(expanded[t + turn * tasks, column, 0], held[0], pack)

    return copy_rows
