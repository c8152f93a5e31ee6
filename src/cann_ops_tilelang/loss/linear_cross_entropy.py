"""The cross entropy of `x @ weight.T`, for `nn`. These operators are not exported.

The gradient of a sum of losses is known in the forward, but for one factor. So the forward can compute these *slopes*
while it has a slab's logits, and the backward need not multiply them out again.
"""

import torch
from torch import Tensor

from cann_ops_tilelang.loss import labels
from cann_ops_tilelang.loss.ascend import linear_cross_entropy as ascend
from cann_ops_tilelang.loss.cpu import linear_cross_entropy as cpu
from cann_ops_tilelang.loss.cuda import linear_cross_entropy as cuda
from cann_ops_tilelang.loss.slabs import Head
from cann_ops_tilelang.runtime import Call, Launchers, check, gradient_of, operator

_launch = Launchers(cpu=cpu.linear_cross_entropy, ascend=ascend.linear_cross_entropy, cuda=cuda.linear_cross_entropy)


@operator()
def _linear_cross_entropy(
    call: Call,
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int,
    dtype: torch.dtype,
    is_summed: bool,
    wants_x: bool,
    wants_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens' losses or their sum, and the slopes of that sum. Those that are not wanted are empty."""
    head = _checked(call, x, weight, targets, ignore_index, dtype)
    losses, x_slope, weight_slope = _run(call, head, None, wants_x, wants_weight)
    return losses.sum() if is_summed else losses, x_slope, weight_slope


@operator()
def _linear_cross_entropy_backward(
    call: Call,
    grad_losses: Tensor,
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int,
    dtype: torch.dtype,
    wants_x: bool,
    wants_weight: bool,
) -> tuple[Tensor, Tensor]:
    """Compute the logits again, and return the gradients in fp32."""
    head = _checked(call, x, weight, targets, ignore_index, dtype)
    check.tensor("grad_losses", grad_losses, check.FP32, targets.shape)
    return _run(call, head, grad_losses, wants_x, wants_weight)[1:]


@gradient_of(_linear_cross_entropy, "loss", "x_slope", "weight_slope")
def _gradient(
    grad_loss: Tensor,
    *,
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int,
    dtype: torch.dtype,
    is_summed: bool,
    wants_x: bool,
    wants_weight: bool,
    x_slope: Tensor,
    weight_slope: Tensor,
) -> tuple[Tensor | None, Tensor | None, None]:
    needs_x, needs_weight = x.requires_grad, weight.requires_grad
    # A graph that was captured for inference, and is trained after all, has no slopes.
    if is_summed and (wants_x or not needs_x) and (wants_weight or not needs_weight):
        grad_x, grad_weight = _scaled(x_slope, grad_loss), _scaled(weight_slope, grad_loss)
    else:
        grad_x, grad_weight = _linear_cross_entropy_backward(
            grad_loss.expand(targets.shape), x, weight, targets, ignore_index, dtype, needs_x, needs_weight
        )
    # They are rounded only now, so that a loss scale keeps fp16 gradients in range.
    return grad_x.to(x.dtype) if needs_x else None, grad_weight.to(weight.dtype) if needs_weight else None, None


def _scaled(slope: Tensor, factor: Tensor) -> Tensor:
    """Multiply in place if no backward can follow, which saves a tensor of the weight's size.

    A compiler finds that by itself, and the factor of a batched backward has an axis that the slope lacks.
    """
    is_kept = torch.compiler.is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph()
    is_batched = torch._C._functorch.is_legacy_batchedtensor(factor) or torch._C._functorch.is_batchedtensor(factor)
    return slope * factor if is_kept or is_batched else slope.mul_(factor)


def _checked(call: Call, x: Tensor, weight: Tensor, targets: Tensor, ignore_index: int, dtype: torch.dtype) -> Head:
    tokens, hidden = check.axes("x", x, labels.FLOATS, "tokens", "hidden")
    vocabulary, _ = check.axes("weight", weight, labels.FLOATS, "vocabulary", "hidden")
    check.tensor("weight", weight, labels.FLOATS, (vocabulary, hidden))
    check.not_empty("weight", weight.shape)
    check.one_of("dtype", dtype, labels.FLOATS)
    labels.require_targets(call, targets, tokens, vocabulary, ignore_index)
    return Head(x, weight, targets, ignore_index, dtype)


def _run(
    call: Call, head: Head, grad_losses: Tensor | None, wants_x: bool, wants_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    losses = call.zeros(head.targets.shape, torch.float32)
    grad_x = call.zeros(head.x.shape if wants_x else (0,), torch.float32)
    grad_weight = call.empty(head.weight.shape if wants_weight else (0,), torch.float32)
    _launch(
        call,
        head=head,
        losses=losses,
        grad_losses=grad_losses,
        grad_x=grad_x if wants_x else None,
        grad_weight=grad_weight if wants_weight else None,
    )
    return losses, grad_x, grad_weight
