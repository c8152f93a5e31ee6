"""The cross entropy of logits, and its gradient."""

import torch
from torch import Tensor

from cann_ops_tilelang.loss import labels
from cann_ops_tilelang.loss.ascend import cross_entropy as ascend
from cann_ops_tilelang.loss.cpu import cross_entropy as cpu
from cann_ops_tilelang.loss.cuda import cross_entropy as cuda
from cann_ops_tilelang.runtime import Call, Launchers, check, gradient_of, operator

_launch = Launchers(cpu=cpu.cross_entropy, ascend=ascend.cross_entropy, cuda=cuda.cross_entropy)


def cross_entropy_forward(
    logits: Tensor, targets: Tensor, *, ignore_index: int = -100, reduction: str = "none"
) -> Tensor:
    """Return `loss[t] = log(Σ_v exp(logits[t, v])) - logits[t, targets[t]]`, computed and returned in fp32.

    It is `torch.nn.functional.cross_entropy` of `logits.float()`, without that copy. A logit of -inf is a class that
    cannot occur. A row with a NaN, with +inf or with nothing but -inf has a loss of NaN. The loss is differentiable,
    and keeps only its inputs and two floats for each row. The gradient has the dtype of `logits`.

    Args:
        logits: `(tokens, vocabulary)`, bf16, fp16 or fp32. Its rows may be spaced apart.
        targets: `(tokens,)` int64. An entry that is neither a class nor `ignore_index` is a `ValueError` on the CPU.
            On an accelerator, its row's loss and gradient are NaN.
        ignore_index: A row with this target has a loss and a gradient of zero, whatever it holds.
        reduction: `"none"` for `(tokens,)`, or `"sum"` or `"mean"` for a scalar. The mean is over the rows that are not
            ignored, and is NaN if there are none.
    """
    labels.require_reduction(reduction)
    losses, _ = _cross_entropy_forward(logits, targets, ignore_index)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else labels.mean(losses.sum(), targets, ignore_index)


@operator()
def _cross_entropy_forward(call: Call, logits: Tensor, targets: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """A row's `statistics` are its largest logit, and the reciprocal of `Σ exp(logit - largest)`.

    One float, the logarithm of the whole sum, would lose the probabilities' precision where the logits are large.
    """
    tokens = _checked(call, logits, targets, ignore_index)
    losses, statistics = call.empty((tokens,), torch.float32), call.empty((tokens, 2), torch.float32)
    if tokens:
        _launch(call, logits=logits, targets=targets, ignore_index=ignore_index, statistics=statistics, losses=losses)
    return losses, statistics


@operator()
def _cross_entropy_backward(
    call: Call, grad_losses: Tensor, logits: Tensor, targets: Tensor, statistics: Tensor, ignore_index: int
) -> Tensor:
    tokens = _checked(call, logits, targets, ignore_index)
    check.tensor("grad_losses", grad_losses, check.FP32, (tokens,))
    check.tensor("statistics", statistics, check.FP32, (tokens, 2))
    grad_logits = call.empty(logits.shape, logits.dtype)
    if tokens:
        _launch(
            call,
            logits=logits,
            targets=targets,
            ignore_index=ignore_index,
            statistics=statistics,
            grad_losses=grad_losses,
            grad_logits=grad_logits,
        )
    return grad_logits


@gradient_of(_cross_entropy_forward, "losses", "statistics")
def _gradient(
    grad_losses: Tensor, *, logits: Tensor, targets: Tensor, statistics: Tensor, ignore_index: int
) -> tuple[Tensor, None]:
    return _cross_entropy_backward(grad_losses, logits, targets, statistics, ignore_index), None


def _checked(call: Call, logits: Tensor, targets: Tensor, ignore_index: int) -> int:
    tokens, vocabulary = check.axes("logits", logits, labels.FLOATS, "tokens", "vocabulary")
    check.not_empty("logits", logits.shape, 1)
    labels.require_targets(call, targets, tokens, vocabulary, ignore_index)
    return tokens
