"""What the contracts hand to their launchers, once it is checked."""

from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang.moe.scoring import IDENTITY

MOST_EXPERTS = 65536
MOST_EXPERTS_ON_CHIP = 4096
"""An accelerator keeps a number for each in shared memory or UB."""
MOST_SLOTS = 1024
MOST_TOPK = 32
MOST_GROUPS = 256

EPSILON = 1e-20
"""It is added to a sum of weights."""
REPLICA_STEP = 23333
"""How far among an expert's replicas each token is from the one before it."""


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


class Routing(NamedTuple):
    """The tensors that a gate reads, and those that it writes if they are given."""

    logits: Tensor
    mask: Tensor | None = None
    bias: Tensor | None = None
    image_bias: Tensor | None = None
    image_token_mask: Tensor | None = None
    fix_routing_mask: Tensor | None = None
    to_physical_map: Tensor | None = None
    logical_count: Tensor | None = None
    unmapped_topk_idx: Tensor | None = None
    force_random: Tensor | None = None
    scores: Tensor | None = None


class Rule(NamedTuple):
    """The scalars of a gate."""

    topk: int
    shared: int = 0
    routed_scaling_factor: float = 1.0
    ep_rank: int = 0
    scoring: int = IDENTITY
    groups: int = 0
    """Zero if any expert may be chosen."""
    topk_groups: int = 0
    records: bool = False
    """Whether `unmapped_topk_idx` is written. Otherwise it only holds the experts of fixed routing."""


class Routed(NamedTuple):
    """The inputs of the gate's backward."""

    scores: Tensor
    topk_idx: Tensor
    topk_weights: Tensor
    grad_topk_weights: Tensor
    mask: Tensor | None
    grad_scores_sum: Tensor | None
