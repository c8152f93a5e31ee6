"""Gated MLPs, alone and as a layer's experts."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.activations import SiLUActivation

from cann_ops_tilelang.integrations.transformers.parts import products
from cann_ops_tilelang.integrations.transformers.parts.base import Forward, Part, fits, is_bare, is_original
from cann_ops_tilelang.integrations.transformers.parts.recomputing import recompute
from cann_ops_tilelang.linear import grouped_linear
from cann_ops_tilelang.moe.mapping import EXPERTS
from cann_ops_tilelang.moe.reduction import HIDDEN
from cann_ops_tilelang.nn.functional import moe_combine, moe_dispatch, swiglu
from cann_ops_tilelang.nn.functional.common import autocast, needs_gradient

_USUAL_EXPERTS = None, "eager", "auto", "grouped_mm", "batched_mm"


class _Gated(Part):
    limit_name: ClassVar[str | None] = None
    """The attribute that clamps the gate and the value."""

    @classmethod
    def obstacle(cls, module: Any) -> str:
        activation = module._modules.get("act_fn", module.__dict__.get("act_fn"))
        if activation is not None and type(activation) not in (SiLUActivation, torch.nn.SiLU):
            return f"the activation is {type(activation).__name__}, not SiLU"
        limit = getattr(module, cls.limit_name) if cls.limit_name else 1
        return "" if 0 < limit < torch.inf else f"the clamp is {limit}"

    def _is_swiglu(self) -> bool:
        activation = self._modules.get("act_fn")
        return not self.obstacle(self) and (activation is None or is_bare(activation, type(activation)))

    def _limit(self) -> float | None:
        return getattr(self, self.limit_name) if self.limit_name else None


class Mlp(_Gated):
    role = "SwiGLU"

    def forward(self, x: Tensor) -> Tensor:
        has_kernel = (
            not torch.is_autocast_enabled(kind := x.device.type) or torch.get_autocast_dtype(kind) != torch.half
        )
        if not (fits(x) and has_kernel and self._is_swiglu()):
            return super().forward(x)
        return self.down_proj(swiglu(torch.cat([self.gate_proj(x), self.up_proj(x)], -1), clamp_value=self._limit()))


class Experts(_Gated):
    role = "experts"
    _apply_gate: ClassVar[Forward]

    @classmethod
    def obstacle(cls, module: Any) -> str:
        is_large = module.num_experts > EXPERTS.everywhere or module.hidden_dim > HIDDEN.everywhere
        return "the experts are too many or too wide" if is_large else super().obstacle(module)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, up, down = autocast(hidden_states), self.gate_up_proj, self.down_proj
        is_usual = self.config._experts_implementation in _USUAL_EXPERTS and "_apply_gate" not in self.__dict__
        is_usual = is_usual and is_original(type(self)._apply_gate) and fits(down)
        if self._is_expert_parallel or not (is_usual and self._is_swiglu() and products.can_multiply(x, up)):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        if x.dtype != up.dtype and not products.is_emulated(x):  # the bf16 units need bf16 on both sides
            up, down = up.to(x.dtype), down.to(x.dtype)

        chosen, limit = top_k_index.long(), self._limit()
        rows, positions, ends = moe_dispatch(x, chosen, len(up))
        # If the sum took the routing weights, their gradient would need all of the experts' results.
        by_row = _by_row(top_k_weights, positions) if needs_gradient(top_k_weights) else None
        gate_up = grouped_linear(rows, up, ends)
        recompute(gate_up, rows, partial(_dispatched, len(up)), x, chosen)
        gated = swiglu(gate_up, by_row, clamp_value=limit)
        results = grouped_linear(gated, down, ends)
        recompute(results, gated, partial(swiglu, clamp_value=limit), gate_up, by_row)
        return moe_combine(results, positions, top_k_weights if by_row is None else None).to(hidden_states.dtype)


def _dispatched(experts: int, x: Tensor, chosen: Tensor) -> Tensor:
    return moe_dispatch(x, chosen, experts)[0]


def _by_row(weights: Tensor, positions: Tensor) -> Tensor:
    return weights.new_zeros(positions.numel()).scatter(0, positions.flatten().long(), weights.flatten())
