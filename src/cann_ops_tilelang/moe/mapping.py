"""From each token's experts to rows in the expert-major layout."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.moe.arguments import MOST_EXPERTS, MOST_EXPERTS_ON_CHIP, Mapping
from cann_ops_tilelang.moe.ascend import indices as ascend
from cann_ops_tilelang.moe.cpu import mapping as cpu
from cann_ops_tilelang.moe.cuda import indices as cuda
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator
from cann_ops_tilelang.runtime.indices import require_between, require_report

EXPERTS = Limit("count of experts", cpu=MOST_EXPERTS, ascend=MOST_EXPERTS_ON_CHIP, cuda=MOST_EXPERTS_ON_CHIP)

launch = Launchers(cpu=cpu.assign_rows, ascend=ascend.assign_rows, cuda=cuda.assign_rows)


def get_fused_mapping(
    topk_idx: Tensor, num_experts: int, num_expanded_tokens: int, alignment: int, force_no_sync: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, list[int]]:
    """Give a row to each slot (t, k) of `topk_idx` that is not -1, so that each expert's rows are together.

    The experts follow each other in order. An expert's rows are in the order of `t * topk + k`, and are followed by
    padding up to a multiple of `alignment`. Any further rows are padding too.

    Args:
        topk_idx: `(tokens, topk)` int64. The CPU raises `ValueError` for an index that is neither an expert nor -1. An
            accelerator cannot without waiting, and takes it for -1.
        num_expanded_tokens: The number of rows. With 0 it is the number needed, and the call waits for the device.
            The CPU raises `ValueError` if there are too few. On an accelerator, the slots beyond them get no row.
        force_no_sync: With `True`, 0 rows means as many as any `topk_idx` of this shape could need, and nothing waits.

    Returns:
        Seven int32 tensors and a list. `pos_to_expert`, `pos_to_token` and `pos_to_token_topk` are `(rows,)`, and hold
        a row's expert, its `t` and its `t * topk + k`, or -1 for padding. `token_topk_to_pos` is `(tokens, topk)`, and
        holds a slot's row or -1. `expert_start`, `expert_end` and `num_tokens_per_expert` are `(num_experts,)`, and
        count the padding in. The list repeats the last of these if the call has waited, and is otherwise empty.
    """
    experts, tokens, slots, positions, starts, ends, counts = _get_fused_mapping(
        topk_idx, num_experts, num_expanded_tokens, alignment, force_no_sync
    )
    if num_expanded_tokens != 0 or force_no_sync:
        return experts, tokens, slots, positions, starts, ends, counts, []
    listed = counts.tolist()
    rows = sum(listed)
    return experts[:rows], tokens[:rows], slots[:rows], positions, starts, ends, counts, listed


@operator()
def _get_fused_mapping(
    call: Call, topk_idx: Tensor, num_experts: int, num_expanded_tokens: int, alignment: int, force_no_sync: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    rows = most_rows(call, topk_idx, num_experts, alignment)
    if num_expanded_tokens != 0:
        check.count("num_expanded_tokens", num_expanded_tokens)
        rows = num_expanded_tokens
    experts, tokens, slots = (call.empty((rows,), torch.int32) for _ in range(3))
    starts, ends, counts = (call.empty((num_experts,), torch.int32) for _ in range(3))
    positions = call.empty(topk_idx.shape, torch.int32)
    mapping = Mapping(experts, positions, tokens, slots, starts, ends, counts)
    launch(call, topk_idx=topk_idx, experts=num_experts, alignment=alignment, mapping=mapping)
    if num_expanded_tokens != 0:
        require_report(call, partial(_require_room, rows), ends)
    return experts, tokens, slots, positions, starts, ends, counts


def most_rows(call: Call, topk_idx: Tensor, num_experts: int, alignment: int) -> Any:
    """Check the arguments of a mapping, and return the most rows that indices of this shape can need."""
    tokens, topk = shape = check.axes("topk_idx", topk_idx, (torch.int64,), "tokens", "topk")
    check.not_empty("topk_idx", shape, first_axis=1)
    check.count("num_experts", num_experts)
    check.count("alignment", alignment)
    EXPERTS.require(call, num_experts)
    rows = tokens * topk
    if alignment != 1:
        used = min(rows, num_experts) if call.is_real else torch.sym_min(rows, num_experts)
        rows = (rows + used * (alignment - 1)) // alignment * alignment
    if rows >= 2**31:
        raise ValueError(f"topk_idx and alignment may need {rows} rows, and positions have only 31 bits")
    require_between(call, "topk_idx", topk_idx, -1, num_experts - 1)
    return rows


def _require_room(rows: int, expert_end: Tensor) -> None:
    if (needed := int(expert_end[-1])) > rows:
        raise ValueError(f"num_expanded_tokens must be 0, or at least the {needed} rows that are needed, got {rows}")
