"""What both losses do with their targets: check them, and count those that are not ignored."""

import math
from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.runtime import Call, check
from cann_ops_tilelang.runtime.indices import outlier, require_values

FLOATS = torch.bfloat16, torch.float16, torch.float32


def require_targets(call: Call, targets: Tensor, tokens: int, vocabulary: int, ignore_index: int) -> None:
    """Require a target for each token, and on the CPU that it is a class or is ignored."""
    check.tensor("targets", targets, (torch.int64,), (tokens,))
    require_values(call, partial(_require_classes, vocabulary, ignore_index), targets)


def _require_classes(vocabulary: int, ignore_index: int, targets: Tensor) -> None:
    if outlier(targets, 0, vocabulary - 1) is None:  # which is quicker to tell
        return
    if (found := outlier(targets.masked_fill(targets == ignore_index, 0), 0, vocabulary - 1)) is not None:
        raise ValueError(
            f"targets must have entries from 0 to {vocabulary - 1}, or the ignore_index {ignore_index}, got {found}"
        )


def require_reduction(reduction: str) -> None:
    """Require one of PyTorch's reductions."""
    if not isinstance(reduction, str):
        raise TypeError(f"reduction must be a string, got {type(reduction).__name__}")
    check.one_of("reduction", reduction, ("none", "sum", "mean"))


def mean(total: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    """Divide by the number of targets that count. Of none the mean is NaN, and its gradient zero, as in PyTorch."""
    count = (targets != ignore_index).sum()
    return (total / count.clamp(min=1)).masked_fill(count == 0, math.nan)
