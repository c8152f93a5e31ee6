"""RMSNorm."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from cann_ops_tilelang.integrations.transformers.parts.base import Part, fits
from cann_ops_tilelang.nn.functional import rms_norm
from cann_ops_tilelang.normalization.operands import HIDDEN


class Norm(Part):
    role = "norms"
    promotes: ClassVar[bool] = True
    """Whether an fp32 weight makes the result fp32."""

    @classmethod
    def obstacle(cls, module: Any) -> str:
        most = HIDDEN.everywhere
        return f"wider than {most}" if len(module.weight) > most else ""

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        if not fits(hidden_states, weight):
            return super().forward(hidden_states)
        if self.promotes and weight.dtype != hidden_states.dtype:
            hidden_states = hidden_states.to(torch.float32)
        return rms_norm(hidden_states, weight, self.variance_epsilon)
