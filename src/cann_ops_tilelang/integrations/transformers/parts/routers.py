"""Routers. Each returns the logits, the weights in fp32, and the experts."""

from typing import Any

from torch import Tensor

from cann_ops_tilelang.integrations.transformers.parts.base import Part, fits
from cann_ops_tilelang.integrations.transformers.parts.products import linear
from cann_ops_tilelang.moe.arguments import MOST_TOPK
from cann_ops_tilelang.moe.mapping import EXPERTS
from cann_ops_tilelang.moe.moe_topk_gate import GROUPS
from cann_ops_tilelang.nn.functional import moe_route

Routes = tuple[Tensor, Tensor, Tensor]


class Router(Part):
    role = "routing"

    @classmethod
    def obstacle(cls, module: Any) -> str:
        if not getattr(module, "norm_topk_prob", True):
            return "the weights are not normalized"
        is_large = module.top_k > MOST_TOPK or module.num_experts > EXPERTS.everywhere
        return "too many experts" if is_large else ""

    def _can_route(self, x: Tensor) -> bool:
        return fits(x, self.weight) and not self.obstacle(self)


class SoftmaxRouter(Router):
    """Qwen's."""

    def forward(self, hidden_states: Tensor) -> Routes:
        if not self._can_route(hidden_states):
            return super().forward(hidden_states)
        logits = linear(hidden_states.reshape(-1, self.hidden_dim), self.weight)
        experts, weights = moe_route(logits, self.top_k, scoring_func="softmax")
        return logits, weights, experts


class GroupedRouter(Router):
    """DeepSeek-V3's: sigmoids of fp32 logits, of which only the best groups count."""

    @classmethod
    def obstacle(cls, module: Any) -> str:
        groups, chosen = module.num_group, module.topk_group
        size, is_many = module.num_experts // groups, groups > GROUPS.everywhere
        is_odd = groups != chosen and (is_many or size < 2 or size * chosen < module.top_k)
        return "the groups are too many or too small" if is_odd else super().obstacle(module)

    def forward(self, hidden_states: Tensor) -> Routes:
        if not self._can_route(hidden_states):
            return super().forward(hidden_states)
        logits = linear(hidden_states.reshape(-1, self.hidden_dim).float(), self.weight.float())
        experts, weights = moe_route(
            logits,
            self.top_k,
            bias=self.e_score_correction_bias,
            routed_scaling_factor=self.routed_scaling_factor,
            num_groups=self.num_group,
            num_topk_groups=self.topk_group,
        )
        return logits, weights, experts
