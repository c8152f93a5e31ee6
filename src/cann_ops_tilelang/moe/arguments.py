"""What the contracts hand to their launchers, once it is checked."""

from typing import NamedTuple

from torch import Tensor

MOST_EXPERTS = 65536
MOST_EXPERTS_ON_CHIP = 4096
"""An accelerator keeps a number for each in shared memory or UB."""
MOST_SLOTS = 1024


class Mapping(NamedTuple):
    """The results of `get_fused_mapping`. All but the first two are `None` if only `psum` is wanted, and vice versa."""

    pos_to_expert: Tensor
    token_topk_to_pos: Tensor
    pos_to_token: Tensor | None = None
    pos_to_token_topk: Tensor | None = None
    expert_start: Tensor | None = None
    expert_end: Tensor | None = None
    num_tokens_per_expert: Tensor | None = None
    psum: Tensor | None = None


class Reduction(NamedTuple):
    """The inputs of `reduce_fused`."""

    x: Tensor
    scale: Tensor | None
    topk_weights: Tensor | None
    token_topk_to_pos: Tensor
    sf: Tensor | None
