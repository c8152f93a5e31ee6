"""The places of each row's largest scores. It is the first step of `moe_topk_gate`, and has that kernel."""

import torch
from torch import Tensor

from cann_ops_tilelang.moe.arguments import Routing, Rule
from cann_ops_tilelang.moe.mapping import EXPERTS
from cann_ops_tilelang.moe.moe_topk_gate import check_topk, launch
from cann_ops_tilelang.runtime import Call, check, operator


def topk_gate(scores: Tensor, num_topk: int) -> Tensor:
    """Return `(tokens, num_topk)` int64: the columns of each row's largest scores, largest first.

    They are the first places of a stable descending sort. So among equal scores the lower column comes first, -0
    equals 0, NaN is above infinity, and no column comes twice.

    Args:
        scores: `(tokens, experts)` fp32.
        num_topk: From 1 to `experts`.
    """
    return _topk_gate(scores, num_topk)


@operator()
def _topk_gate(call: Call, scores: Tensor, num_topk: int) -> Tensor:
    tokens, experts = check.axes("scores", scores, check.FP32, "tokens", "experts")
    check_topk(num_topk, experts)
    EXPERTS.require(call, experts)
    topk_idx = call.empty((tokens, num_topk), torch.int64)
    if tokens:
        launch(call, routing=Routing(scores), rule=Rule(num_topk), topk_idx=topk_idx, topk_weights=None)
    return topk_idx
