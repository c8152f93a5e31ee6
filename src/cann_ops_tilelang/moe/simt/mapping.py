"""The kernel of the mapping. A block takes a chunk of the slots, and each of its threads finds those of one expert.

So no two threads count together, and the rows are in order. All blocks count their chunks first. In a second launch
each adds up those counts, and places its slots. A single block does both at once.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cann_ops_tilelang.moe.arguments import MOST_EXPERTS_ON_CHIP, Mapping
from cann_ops_tilelang.moe.scalars import Expr, T, keep
from cann_ops_tilelang.moe.simt.threads import MOST_ELEMENTS, Buffer, PrimFunc, Threads
from cann_ops_tilelang.runtime import Call

_TILE = 1024
_MOST_BLOCKS = 32  # each reads the counts of all
_COUNTS, _PLACES = 1, 2


def launch(
    call: Call, kernel: Callable[..., None], topk_idx: Tensor, experts: int, alignment: int, mapping: Mapping
) -> None:
    slots, rows = topk_idx.numel(), len(mapping.pos_to_expert)
    call.require_at_most("row count", max(slots, rows), MOST_ELEMENTS)
    blocks = max(1, min(_MOST_BLOCKS, call.cores, -(-slots // _TILE)))
    sizes = rows, slots, rows, rows, experts, experts, experts, experts
    results = [
        call.empty((size,), torch.int32) if each is None else each.view(-1)
        for each, size in zip(mapping, sizes, strict=True)
    ]
    tensors = topk_idx.contiguous().view(-1), call.empty((blocks, experts), torch.int32), *results
    for steps in (_COUNTS, _PLACES) if blocks > 1 else (_COUNTS | _PLACES,):
        kernel(*tensors, topk_idx.shape[1], alignment, -(-slots // blocks), steps)


def sort_slots(threads: Threads) -> PrimFunc:
    slots, rows, chunks, experts = (T.dynamic(name) for name in ("slots", "rows", "chunks", "experts"))

    @T.macro
    def load_tile(tile: Buffer, topk_idx: Buffer, first: Expr, count: Expr) -> None:
        T.sync_threads()
        for i in T.serial(threads.number(), count, threads.count):
            index = keep(topk_idx[first + i])
            tile[i] = T.cast(T.Select(T.And(index >= 0, index < experts), index, T.int64(-1)), "int32")
        T.sync_threads()

    @T.prim_func
    def sort_slots(
        topk_idx: T.Tensor((slots,), "int64"),
        counts: T.Tensor((chunks, experts), "int32"),
        pos_to_expert: T.Tensor((rows,), "int32"),
        token_topk_to_pos: T.Tensor((slots,), "int32"),
        pos_to_token: T.Tensor((rows,), "int32"),
        pos_to_token_topk: T.Tensor((rows,), "int32"),
        expert_start: T.Tensor((experts,), "int32"),
        expert_end: T.Tensor((experts,), "int32"),
        num_tokens_per_expert: T.Tensor((experts,), "int32"),
        psum: T.Tensor((experts,), "int32"),
        topk: T.int32,
        alignment: T.int32,
        chunk: T.int32,
        steps: T.int32,
    ) -> None:
        with threads.blocks(chunks) as block:
            tile = T.alloc_shared((_TILE,), "int32")
            cursors = T.alloc_shared((MOST_EXPERTS_ON_CHIP,), "int32")
            lengths = T.alloc_shared((MOST_EXPERTS_ON_CHIP,), "int32")
            with threads.running():
                thread = threads.number()
                stop = keep(T.min(slots, (block + 1) * chunk))
                found, start, end = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
                if steps & _COUNTS != 0:
                    for e in T.serial(thread, experts, threads.count):
                        cursors[e] = 0
                    for first in T.serial(block * chunk, stop, _TILE):
                        load_tile(tile, topk_idx, first, T.min(_TILE, stop - first))
                        for e in T.serial(thread, experts, threads.count):
                            found = 0
                            for i in T.serial(T.min(_TILE, stop - first)):
                                found += T.Select(tile[i] == e, 1, 0)
                            cursors[e] += found
                    for e in T.serial(thread, experts, threads.count):
                        counts[block, e] = cursors[e]

                if steps & _PLACES != 0:
                    for e in T.serial(thread, experts, threads.count):
                        found = 0
                        for other in T.serial(chunks):
                            if other == block:
                                cursors[e] = found
                            found += counts[other, e]
                        lengths[e] = found
                    T.sync_threads()
                    # Each thread goes one turn past the experts, in which it helps to mark the rows after theirs.
                    for e in T.serial(thread, experts + threads.count, threads.count):
                        start = 0
                        for before in T.serial(T.min(e, experts)):
                            start += T.truncdiv(lengths[before] + alignment - 1, alignment) * alignment
                        if e < experts:
                            cursors[e] += start
                            end = T.min(start + T.truncdiv(lengths[e] + alignment - 1, alignment) * alignment, rows)
                            if T.truncmod(e, chunks) == block:
                                expert_start[e] = T.min(start, rows)
                                expert_end[e] = end
                                num_tokens_per_expert[e] = end - T.min(start, rows)
                                psum[e] = T.min(start + lengths[e], rows)
                                for p in T.serial(start + lengths[e], end):
                                    pos_to_expert[p], pos_to_token[p], pos_to_token_topk[p] = -1, -1, -1
                        else:
                            for p in T.serial(start + thread, rows, threads.count):
                                if T.truncmod(p // threads.count, chunks) == block:
                                    pos_to_expert[p], pos_to_token[p], pos_to_token_topk[p] = -1, -1, -1

                    for first in T.serial(block * chunk, stop, _TILE):
                        load_tile(tile, topk_idx, first, T.min(_TILE, stop - first))
                        for i in T.serial(thread, T.min(_TILE, stop - first), threads.count):
                            if tile[i] < 0:
                                token_topk_to_pos[first + i] = -1
                        for e in T.serial(thread, experts, threads.count):
                            for i in T.serial(T.min(_TILE, stop - first)):
                                if tile[i] == e:
                                    row = keep(cursors[e])
                                    cursors[e] = row + 1
                                    token_topk_to_pos[first + i] = T.Select(row < rows, row, -1)
                                    if row < rows:
                                        pos_to_expert[row] = e
                                        pos_to_token[row] = T.truncdiv(first + i, topk)
                                        pos_to_token_topk[row] = first + i

    return sort_slots
