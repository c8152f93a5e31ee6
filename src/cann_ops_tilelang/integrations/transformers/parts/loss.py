"""The loss of a causal language model. transformers lets a model have its own, so the model's class stays."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from cann_ops_tilelang.integrations.transformers.parts import head, products
from cann_ops_tilelang.integrations.transformers.parts.base import fits, is_bare
from cann_ops_tilelang.integrations.transformers.parts.recomputing import recompute
from cann_ops_tilelang.loss import cross_entropy_forward
from cann_ops_tilelang.loss.labels import mean
from cann_ops_tilelang.nn.functional import linear_cross_entropy

_FACTORS = "_factors_of_logits"


class Linear(products.Products, torch.nn.Linear):
    """A head that in training leaves its product to the loss. Its result has no columns, and carries the factors."""

    role, is_cpu_only = "logits", False

    def forward(self, input: Tensor) -> Tensor:
        is_training = self.training and torch.is_grad_enabled()
        if not (is_training and self.bias is None and fits(input, self.weight) and is_bare(self, torch.nn.Linear)):
            return products.linear(input, self.weight, self.bias)
        logits = input.new_empty(*input.shape[:-1], 0)
        setattr(logits, _FACTORS, (input, self.weight))
        return logits


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    """Do what transformers' `ForCausalLMLoss` does, with no fp32 copy of the logits and no log-softmax."""
    factors = getattr(logits, _FACTORS, None)
    if not fits(logits):
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **keywords)
    if shift_labels is None:
        shift_labels = torch.cat([labels[..., 1:], torch.full_like(labels[..., :1], ignore_index)], -1)
    targets = shift_labels.flatten().to(logits.device, torch.int64 if shift_labels.dtype == torch.uint8 else None)
    if factors is None:
        loss = _losses(logits, vocab_size, targets, ignore_index).sum()
    else:
        x, weight = factors
        loss = linear_cross_entropy(x.flatten(0, -2), weight, targets, ignore_index=ignore_index, reduction="sum")
    if num_items_in_batch is None:
        return mean(loss, targets, ignore_index)
    return loss / torch.as_tensor(num_items_in_batch, device=loss.device)


def _losses(logits: Tensor, vocab_size: int, targets: Tensor, ignore_index: int) -> Tensor:
    """Return each token's loss. As with transformers' own, the logits may be edited before the backward."""
    rows = logits.reshape(-1, vocab_size)
    if torch.compiler.is_compiling() or not logits.requires_grad:
        return cross_entropy_forward(rows, targets, ignore_index=ignore_index)
    version, *sources = vars(logits).pop(head.SOURCES, (None,))
    if version != logits._version:
        return cross_entropy_forward(rows.clone(), targets, ignore_index=ignore_index)
    losses = cross_entropy_forward(rows, targets, ignore_index=ignore_index)
    recompute(losses, rows, partial(products.linear_again, rows.shape, rows.dtype), *sources, only_if_edited=True)
    return losses
