"""The router: from logits to each token's experts and their weights."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.moe.arguments import MOST_GROUPS, MOST_TOPK, Routing, Rule
from cann_ops_tilelang.moe.ascend import indices as ascend
from cann_ops_tilelang.moe.cpu import moe_topk_gate as cpu
from cann_ops_tilelang.moe.cuda import indices as cuda
from cann_ops_tilelang.moe.mapping import EXPERTS
from cann_ops_tilelang.moe.moe_topk_gate_backward import _moe_topk_gate_backward, require_sqrtsoftplus
from cann_ops_tilelang.moe.scoring import ScoringFunc
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, gradient_of, operator
from cann_ops_tilelang.runtime.indices import outlier, require_between, require_values

GROUPS = Limit("count of groups", cpu=MOST_GROUPS, ascend=32, cuda=32)

launch = Launchers(cpu=cpu.route, ascend=ascend.route, cuda=cuda.route)


def moe_topk_gate(
    logits: Tensor,
    num_topk: int,
    use_shared_as_routed: bool,
    num_shared_experts: int,
    routed_scaling_factor: float,
    ep_rank: int,
    scoring_func: str = "identity",
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    image_bias: Tensor | None = None,
    image_token_mask: Tensor | None = None,
    fix_routing_mask: Tensor | None = None,
    to_physical_map: Tensor | None = None,
    logical_count: Tensor | None = None,
    unmapped_topk_idx: Tensor | None = None,
    force_random: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    scores: Tensor | None = None,
    *,
    num_groups: int = 0,
    num_topk_groups: int = 0,
) -> tuple[Tensor, Tensor]:
    """Choose each token's experts, and weigh them. With z its logits, b the bias and K = `num_topk`, in fp32:

        u               = sigmoid(z), sqrt(softplus(z)), softmax(z) or z            by `scoring_func`
        key             = u + b, but z + b for softmax
        e[0] … e[K - 1] = the experts with the largest keys, as `topk_gate` orders them
        topk_weights[k] = u[e[k]] / (Σ_j u[e[j]] + 1e-20) * routed_scaling_factor

    The bias affects only the choice. Keys that differ in their last bits may be ordered differently by each back end.
    Logits that are not finite follow the formula, and still give distinct experts.

    A token whose `mask` is false gets -1 and 0 in every slot. Otherwise `force_random` applies first, and then
    `fix_routing_mask`. The weights are differentiable unless `unmapped_topk_idx`, `out` or `scores` is given.

    Args:
        logits: `(tokens, experts)` fp32.
        num_topk: From 1 to 32, and at most `experts`.
        use_shared_as_routed: Whether the shared experts get slots after the K, as experts `experts + i` with weight 1.
        num_shared_experts: Their number S: 1 or 2 if they get slots, and otherwise taken as 0.
        ep_rank: This process's rank. It picks among replicas, and seeds random routing.
        scoring_func: `"sigmoid"`, `"sqrtsoftplus"`, `"softmax"` or `"identity"`, in any case.
        mask: `(tokens,)` bool, as are the other masks and `force_random`.
        bias: `(experts,)` fp32.
        image_bias: Replaces `bias` where `image_token_mask` is true. The two come together.
        fix_routing_mask: These tokens take their experts from `unmapped_topk_idx`, in that order, as in hash routing.
            The CPU raises `ValueError` for one that is no expert, and an accelerator gives its slot -1 and 0.
        to_physical_map: `(experts + S, replicas)` int32. For token t, expert e becomes
            `to_physical_map[e, (ep_rank + 23333 * t) % logical_count[e]]`.
        logical_count: `(experts + S,)` int32, from 1 to `replicas`. It comes with the map. The CPU raises `ValueError`
            for another count, and an accelerator takes the nearest of those.
        unmapped_topk_idx: `(tokens, K)` int64, whose rows may be spaced apart. It is set to the experts before the map,
            or to -1 for a masked or random token.
        force_random: For load tests. These tokens get K + S distinct physical experts, and weights above 0 and up to 1.
            Both are uniform, and depend only on `ep_rank`, the row and the slot.
        out: Two buffers to fill and return.
        scores: `(tokens, experts)` fp32. It is set to u, or to 0 for a masked or random token.
        num_groups: The experts form this many runs of two or more neighbours. A group's score is the sum of its two
            largest keys.
        num_topk_groups: Only experts of this many best groups are chosen, with ties to the lower group. If it equals
            `num_groups`, any expert may be.

    Returns:
        `(topk_idx, topk_weights)`, `(tokens, K + S)` in int64 and fp32.
    """
    arguments = (
        *(logits, mask, bias, image_bias, image_token_mask, fix_routing_mask),
        *(to_physical_map, logical_count, unmapped_topk_idx, force_random),
        *(num_topk, use_shared_as_routed, num_shared_experts, routed_scaling_factor, ep_rank, scoring_func),
        *(num_groups, num_topk_groups),
    )
    if out is not None:
        if not isinstance(out, tuple) or len(out) != 2:
            raise TypeError(f"out must be a tuple (topk_idx, topk_weights), got {type(out).__name__}")
        _moe_topk_gate_out(*arguments, scores, *out)
        return out
    if unmapped_topk_idx is None and scores is None:
        return _moe_topk_gate(*arguments)
    return _moe_topk_gate_forward(*arguments, scores)


def moe_topk_gate_forward(
    logits: Tensor,
    num_topk: int,
    use_shared_as_routed: bool,
    num_shared_experts: int,
    routed_scaling_factor: float,
    ep_rank: int,
    scoring_func: str = "sqrtsoftplus",
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    image_bias: Tensor | None = None,
    image_token_mask: Tensor | None = None,
    fix_routing_mask: Tensor | None = None,
    to_physical_map: Tensor | None = None,
    logical_count: Tensor | None = None,
    unmapped_topk_idx: Tensor | None = None,
    force_random: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    scores: Tensor | None = None,
    *,
    num_groups: int = 0,
    num_topk_groups: int = 0,
) -> tuple[Tensor, Tensor]:
    """Do what `moe_topk_gate` does, for `"sqrtsoftplus"` only. Pass `scores` on to `moe_topk_gate_backward`."""
    require_sqrtsoftplus(scoring_func)
    return moe_topk_gate(
        *(logits, num_topk, use_shared_as_routed, num_shared_experts, routed_scaling_factor, ep_rank, scoring_func),
        *(mask, bias, image_bias, image_token_mask, fix_routing_mask, to_physical_map, logical_count),
        *(unmapped_topk_idx, force_random, out, scores),
        num_groups=num_groups,
        num_topk_groups=num_topk_groups,
    )


_PARAMETERS: dict[str, Any] = {
    "call": Call,
    "logits": Tensor,
    **dict.fromkeys(Routing._fields[1:-1], Tensor | None),
    **{"num_topk": int, "use_shared_as_routed": bool, "num_shared_experts": int, "routed_scaling_factor": float},
    **{"ep_rank": int, "scoring_func": str, "num_groups": int, "num_topk_groups": int},
}
"""Those that the three operators share. They differ in what they write, which a schema must declare."""


def _register(name: str, *writes: str, **further: Any) -> Callable[..., Any]:
    types = _PARAMETERS | further

    def contract(*arguments: Any) -> tuple[Tensor, Tensor] | None:
        results = _route(**dict(zip(types, arguments, strict=True)), records=bool(writes))
        return None if "out_idx" in types else results

    parameters = [inspect.Parameter(key, inspect.Parameter.POSITIONAL_ONLY, annotation=types[key]) for key in types]
    returned = None if "out_idx" in types else tuple[Tensor, Tensor]
    contract.__name__ = name
    vars(contract)["__signature__"] = inspect.Signature(parameters, return_annotation=returned)
    return operator(*writes)(contract)


_WRITTEN = "unmapped_topk_idx", "scores"
_moe_topk_gate = _register("moe_topk_gate")
_moe_topk_gate_forward = _register("moe_topk_gate_forward", *_WRITTEN, scores=Tensor | None)
_moe_topk_gate_out = _register(
    "moe_topk_gate_out", *_WRITTEN, "out_idx", "out_weights", scores=Tensor | None, out_idx=Tensor, out_weights=Tensor
)


def _route(
    call: Call,
    *,
    num_topk: int,
    use_shared_as_routed: bool,
    num_shared_experts: int,
    routed_scaling_factor: float,
    ep_rank: int,
    scoring_func: str,
    num_groups: int,
    num_topk_groups: int,
    records: bool,
    out_idx: Tensor | None = None,
    out_weights: Tensor | None = None,
    **tensors: Any,
) -> tuple[Tensor, Tensor]:
    routing = Routing(**tensors)
    tokens, experts = check.axes("logits", routing.logits, check.FP32, "tokens", "experts")
    check_topk(num_topk, experts)
    check_topk(num_topk, MOST_TOPK)
    if use_shared_as_routed:
        check.one_of("num_shared_experts", num_shared_experts, (1, 2))
    check.finite("routed_scaling_factor", routed_scaling_factor)
    if not 0 <= ep_rank < 2**31:
        raise ValueError(f"ep_rank must be from 0 and below 2**31, got {ep_rank}")
    shared, scoring = num_shared_experts if use_shared_as_routed else 0, int(ScoringFunc.from_str(scoring_func))
    groups = _check_groups(call, experts, num_topk, num_groups, num_topk_groups)
    rule = Rule(num_topk, shared, routed_scaling_factor, ep_rank, scoring, groups, num_topk_groups, records)
    _check_tensors(routing, rule)
    EXPERTS.require(call, experts)

    shape = tokens, num_topk + shared
    topk_idx = call.empty(shape, torch.int64) if out_idx is None else out_idx
    topk_weights = call.empty(shape, torch.float32) if out_weights is None else out_weights
    check.output("out[0]", topk_idx, (torch.int64,), shape)
    check.output("out[1]", topk_weights, check.FP32, shape)
    if routing.to_physical_map is not None and routing.logical_count is not None:
        require_between(call, "logical_count", routing.logical_count, 1, routing.to_physical_map.shape[1])
    if routing.fix_routing_mask is not None:
        given = ("unmapped_topk_idx", "fix_routing_mask", "mask", "force_random")
        names = [name for name in given if tensors[name] is not None]
        require_values(call, partial(_require_fixed_experts, experts, names), *map(tensors.__getitem__, names))
    if tokens:
        launch(call, routing=routing, rule=rule, topk_idx=topk_idx, topk_weights=topk_weights)
    return topk_idx, topk_weights


def check_topk(num_topk: int, most: int) -> None:
    """Require from 1 to `most` experts for a token."""
    if not 1 <= num_topk <= most:
        raise ValueError(f"num_topk must be from 1 to {most}, got {num_topk}")


def _check_groups(call: Call, experts: int, num_topk: int, num_groups: int, num_topk_groups: int) -> int:
    """Return the number of groups, or 0 if they rule no expert out."""
    if num_groups == num_topk_groups >= 0:
        return 0
    if not 1 <= num_topk_groups < num_groups:
        raise ValueError(f"num_topk_groups must be from 1 to num_groups, {num_groups}, got {num_topk_groups}")
    if experts % num_groups or experts < 2 * num_groups:
        raise ValueError(f"num_groups must divide the {experts} experts into groups of 2 or more, got {num_groups}")
    if num_topk > (eligible := experts // num_groups * num_topk_groups):
        raise ValueError(f"num_topk must be at most the {eligible} experts of num_topk_groups groups, got {num_topk}")
    GROUPS.require(call, num_groups)
    return num_groups


def _check_tensors(routing: Routing, rule: Rule) -> None:
    tokens, experts = routing.logits.shape
    for first, second in ("image_bias", "image_token_mask"), ("to_physical_map", "logical_count"):
        if (getattr(routing, first) is None) != (getattr(routing, second) is None):
            raise ValueError(f"{first} and {second} must be given together")
    for names, dtype, shape in (
        (("mask", "image_token_mask", "fix_routing_mask", "force_random"), torch.bool, (tokens,)),
        (("bias", "image_bias"), torch.float32, (experts,)),
        (("logical_count",), torch.int32, (experts + rule.shared,)),
        (("unmapped_topk_idx",), torch.int64, (tokens, rule.topk)),
    ):
        for name in names:
            if (tensor := getattr(routing, name)) is not None:
                check.tensor(name, tensor, (dtype,), shape)
    if (table := routing.to_physical_map) is not None:
        _, replicas = check.axes("to_physical_map", table, (torch.int32,), "experts", "replicas")
        check.tensor("to_physical_map", table, (torch.int32,), (experts + rule.shared, replicas))
        check.not_empty("to_physical_map", table.shape)
    if routing.scores is not None:
        check.output("scores", routing.scores, check.FP32, (tokens, experts))
    unmapped = routing.unmapped_topk_idx
    if unmapped is None and routing.fix_routing_mask is not None:
        raise ValueError("fix_routing_mask needs unmapped_topk_idx, which holds the experts")
    if unmapped is not None and rule.records and not unmapped.is_contiguous():
        pitch, step = strides = unmapped.stride()
        if (rule.topk > 1 and step != 1) or pitch < rule.topk:
            raise ValueError(
                f"unmapped_topk_idx is written, so its rows must be dense and apart, got strides {strides}"
            )


def _require_fixed_experts(experts: int, names: list[str], given: Tensor, is_fixed: Tensor, *masks: Tensor) -> None:
    if outlier(given, 0, experts - 1) is None:
        return
    for name, mask in zip(names[2:], masks, strict=True):
        is_fixed = is_fixed & (mask if name == "mask" else ~mask)
    if (found := outlier(given[is_fixed], 0, experts - 1)) is not None:
        raise ValueError(f"unmapped_topk_idx must have entries from 0 to {experts - 1} for fixed routing, got {found}")


@gradient_of(_moe_topk_gate)
def _gradient(
    _: Tensor,
    grad: Tensor,
    *,
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    image_bias: Tensor | None,
    image_token_mask: Tensor | None,
    fix_routing_mask: Tensor | None,
    unmapped_topk_idx: Tensor | None,
    force_random: Tensor | None,
    num_topk: int,
    routed_scaling_factor: float,
    scoring_func: str,
    num_groups: int,
    num_topk_groups: int,
) -> tuple[Tensor | None, ...]:
    """Routing again gives the scores and the experts before any map, so the forward need keep neither."""
    if force_random is not None:
        mask = ~force_random if mask is None else mask & ~force_random
    given = None if unmapped_topk_idx is None else unmapped_topk_idx.clone(memory_format=torch.contiguous_format)
    scores = logits.new_empty(logits.shape)
    topk_idx, topk_weights = _moe_topk_gate_forward(
        *(logits, mask, bias, image_bias, image_token_mask, fix_routing_mask, None, None, given, None),
        *(num_topk, False, 0, routed_scaling_factor, 0, scoring_func, num_groups, num_topk_groups, scores),
    )
    inputs = scores, topk_idx, topk_weights, grad[:, :num_topk], routed_scaling_factor, scoring_func
    return _moe_topk_gate_backward(*inputs, None, None), *[None] * 9
