"""The head of a model that keeps its logits."""

import torch
from torch import Tensor

from cann_ops_tilelang.integrations.transformers.parts import products
from cann_ops_tilelang.integrations.transformers.parts.recomputing import can_recompute

SOURCES = "_sources_of_logits"


class Linear(products.Products, torch.nn.Linear):
    """Our loss's backward reads the logits, which the caller may edit. So they say how to compute them again."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        logits = products.linear(input, weight, bias)
        if logits.requires_grad and can_recompute():
            setattr(logits, SOURCES, (logits._version, input, weight, bias))
        return logits
