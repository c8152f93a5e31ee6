"""Dividing each token's weights by their sum."""

import torch
from torch import Tensor

from cann_ops_tilelang.moe.ascend import indices as ascend
from cann_ops_tilelang.moe.cpu import normalize_weight as cpu
from cann_ops_tilelang.moe.cuda import indices as cuda
from cann_ops_tilelang.moe.reduction import SLOTS
from cann_ops_tilelang.runtime import Call, Launchers, check, gradient_of, operator

_launch = Launchers(cpu=cpu.normalize, ascend=ascend.normalize, cuda=cuda.normalize)


def normalize_weight(topk_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(denominator, normalized_weights)`, in fp32. A row of zeros gives zeros.

        denominator[t]           = Σ_k topk_weights[t, k] + 1e-20
        normalized_weights[t, k] = topk_weights[t, k] / denominator[t]

    Args:
        topk_weights: `(tokens, topk)` fp32.
    """
    return _normalize_weight(topk_weights)


@operator()
def _normalize_weight(call: Call, topk_weights: Tensor) -> tuple[Tensor, Tensor]:
    tokens, topk = shape = check.axes("topk_weights", topk_weights, check.FP32, "tokens", "topk")
    check.not_empty("topk_weights", shape, first_axis=1)
    SLOTS.require(call, topk)
    denominator, normalized_weights = call.empty((tokens,), torch.float32), call.empty(shape, torch.float32)
    if tokens:
        _launch(call, topk_weights=topk_weights, denominator=denominator, normalized_weights=normalized_weights)
    return denominator, normalized_weights


@gradient_of(_normalize_weight, "denominator", "normalized_weights")
def _gradient(grad_denominator: Tensor, grad: Tensor, *, denominator: Tensor, normalized_weights: Tensor) -> Tensor:
    through_sum = (grad * normalized_weights).sum(1, keepdim=True)
    return (grad - through_sum) / denominator[:, None] + grad_denominator[:, None]
