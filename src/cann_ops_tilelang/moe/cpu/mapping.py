"""The kernel of the mapping: a counting sort, in one task. It is brief beside the copies that follow it."""

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.moe.arguments import MOST_EXPERTS, Mapping
from cann_ops_tilelang.runtime import Call


def assign_rows(call: Call, *, topk_idx: Tensor, experts: int, alignment: int, mapping: Mapping) -> None:
    sort_slots()(1, 0, topk_idx, *mapping, experts, alignment, mapping.psum is None)


@cpu.kernel
def sort_slots() -> V.PrimFunc:
    """With `is_whole` it writes all but `psum`, and otherwise only the first two results and that."""
    tokens, topk, rows, listed = V.sizes("tokens", "topk", "rows", "listed")

    @T.prim_func
    def sort_slots(
        task: T.int64,
        topk_idx: T.Tensor((tokens, topk), "int64"),
        pos_to_expert: T.Tensor((rows,), "int32"),
        token_topk_to_pos: T.Tensor((tokens, topk), "int32"),
        pos_to_token: T.Tensor((rows,), "int32"),
        pos_to_token_topk: T.Tensor((rows,), "int32"),
        expert_start: T.Tensor((listed,), "int32"),
        expert_end: T.Tensor((listed,), "int32"),
        num_tokens_per_expert: T.Tensor((listed,), "int32"),
        psum: T.Tensor((listed,), "int32"),
        experts: T.int64,
        alignment: T.int64,
        is_whole: T.int64,
    ) -> None:
        with T.Kernel(1):
            # Entry e + 1 has expert e's count, and then its next row. Entry 0 takes the empty slots.
            cursors = T.alloc_local((MOST_EXPERTS + 1,), "int32")
            end = T.alloc_local((1,), "int32")
            for e in T.serial(experts + 1):
                cursors[e] = 0
            for t, k in T.grid(tokens, topk):
                cursors[topk_idx[t, k] + 1] += 1

            end[0] = 0
            step = V.keep(T.cast(alignment, "int32"))
            for e in T.serial(experts):
                start, count = V.keep(end[0]), V.keep(cursors[e + 1])
                cursors[e + 1] = start
                end[0] = start + T.if_then_else(step == 1, count, T.truncdiv(count + step - 1, step) * step)
                if is_whole != 0:
                    expert_start[e] = start
                    expert_end[e] = end[0]
                    num_tokens_per_expert[e] = end[0] - start
                else:
                    psum[e] = start + count

            for p in T.serial(rows):
                pos_to_expert[p] = -1
            for p in T.serial(rows * is_whole):
                pos_to_token[p] = -1
                pos_to_token_topk[p] = -1
            for t, k in T.grid(tokens, topk):
                expert = V.keep(topk_idx[t, k])
                row = V.keep(cursors[expert + 1])
                token_topk_to_pos[t, k] = T.if_then_else(expert < 0, -1, row)
                if expert >= 0 and row < rows:
                    cursors[expert + 1] = row + 1
                    pos_to_expert[row] = T.cast(expert, "int32")
                    if is_whole != 0:
                        pos_to_token[row] = T.cast(t, "int32")
                        pos_to_token_topk[row] = T.cast(t * topk + k, "int32")

    return sort_slots
