"""An optimizer for Engram's tables."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from cann_ops_tilelang.engram import engram_sinkhorn as steps
from cann_ops_tilelang.runtime import check


class EngramSinkhorn(torch.optim.Optimizer):
    """Momentum, whose update is balanced over the rows and columns of each table. It keeps one buffer for a table.

    With U the update that `engram_sinkhorn_momentum_update` gives, a step does this:

        repeat `iters` times: scale the rows of U to unit norm, then its columns to equal norms
        scale the rows to a root mean square of 1
        weight = weight * (1 - lr * weight_decay) - lr * U

    Balancing would blow up the fading momentum of a row that no token has used for long. So from the second round on
    it leaves out the rows whose norm in U was at most `threshold` times the mean, and their update is zero.

    Args:
        params: Matrices in bf16 or fp32, whose gradients may be sparse. The momentum has their dtype.
        eps: Positive. It is added to the rows' norms.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        beta1: float = 0.95,
        nesterov: bool = True,
        iters: int = 5,
        threshold: float = 1e-3,
        eps: float = 1e-20,
        weight_decay: float = 0.0,
    ) -> None:
        options = {"beta1": beta1, "nesterov": nesterov, "iters": iters, "threshold": threshold, "eps": eps}
        super().__init__(params, {"lr": lr, **options, "weight_decay": weight_decay})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(param_group)
        except (TypeError, ValueError, NotImplementedError):
            self.param_groups.pop()
            raise

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update each table that has a gradient, and return the loss if there is a closure."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:  # a table may have moved, or an option changed
            _check_group(group)
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight, memory_format=torch.contiguous_format)
                grad, momentum = weight.grad.to_dense().reshape(-1), state["momentum_buffer"].view(-1)
                update = steps.engram_sinkhorn_momentum_update(grad, momentum, group["beta1"], group["nesterov"])
                balanced = _balanced(update.view(weight.shape), group["iters"], group["threshold"], group["eps"])
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(balanced, alpha=-group["lr"])
        return loss


def _balanced(update: Tensor, iters: int, threshold: float, eps: float) -> Tensor:
    rows, columns = update.shape
    row_scale, col_scale = update.new_ones(rows), update.new_ones(columns)
    for turn in range(iters):
        row_norm, col_sumsq = steps.engram_sinkhorn_step(update, row_scale, col_scale, eps)
        if turn == 0:
            row_scale.masked_fill_(row_norm <= threshold * row_norm.mean(), 0)
        # Columns of unit norm would drive the two scales apart in every round, until one overflowed.
        col_scale = torch.where(col_sumsq > 0, col_scale * col_sumsq.mean().sqrt() * col_sumsq.rsqrt(), col_scale)
    return steps.engram_sinkhorn_finalize(update, row_scale, col_scale, eps, math.sqrt(columns))


def _check_group(group: dict[str, Any]) -> None:
    for name in ("lr", "threshold", "weight_decay"):
        check.not_negative(name, group[name])
    check.positive("eps", group["eps"])
    check.count("iters", group["iters"])
    if not 0 <= group["beta1"] < 1:
        raise ValueError(f"beta1 must be from 0 and below 1, got {group['beta1']}")
    if not isinstance(group["nesterov"], bool):
        raise TypeError(f"nesterov must be a bool, got {type(group['nesterov']).__name__}")
    for weight in group["params"]:
        check.not_empty("a table", check.axes("a table", weight, check.ACTIVATIONS, "rows", "columns"), first_axis=1)
        steps.COLUMNS.require_for(weight, "EngramSinkhorn", weight.shape[1])
