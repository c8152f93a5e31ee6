"""The cases of the gates."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.evaluation.case import (
    FEW_TOKENS,
    Arguments,
    Model,
    Operator,
    Parameters,
    at_most,
    everywhere,
    grid,
    smoke,
    within_limits,
)
from cann_ops_tilelang.moe import reference
from cann_ops_tilelang.moe.mapping import EXPERTS
from cann_ops_tilelang.moe.moe_topk_gate import GROUPS, moe_topk_gate, moe_topk_gate_forward
from cann_ops_tilelang.moe.moe_topk_gate_backward import TOPK, moe_topk_gate_backward
from cann_ops_tilelang.moe.normalize_weight import normalize_weight
from cann_ops_tilelang.moe.reduction import SLOTS
from cann_ops_tilelang.moe.topk_gate import topk_gate

_NEAR_TIE = 4e-6  # the back ends may order keys differently that are closer than this
_SPECIAL = 0.0, -0.0, 1.0, -1e-45, torch.inf, -torch.inf, -torch.inf, torch.nan, -torch.nan


def _scores(tokens: int, experts: int = 256, topk: int = 8, fill: str = "normal") -> Arguments:
    scores = torch.randn(tokens, experts)
    if fill == "special":
        scores = torch.tensor(_SPECIAL)[torch.randint(len(_SPECIAL), scores.shape)]
        scores[::3] = -torch.inf
    return {"scores": scores.round() if fill == "ties" else scores, "num_topk": topk}


def _weights(tokens: int, topk: int = 8, zero_rows: bool = False) -> Arguments:
    weights = torch.rand(tokens, topk)
    if zero_rows:
        weights[::3], weights[1::3] = 0, -weights[1::3]
    return {"topk_weights": weights}


def _gate(
    tokens: int,
    experts: int = 256,
    topk: int = 8,
    scoring: str = "sqrtsoftplus",
    shared: int = 0,
    groups: int = 0,
    fill: str = "normal",
    given: str = "bias",
) -> Arguments:
    """`given` joins by + any of bias, mask, image, map, random, unmapped and fixed. Half of the groups are chosen."""
    experts, chosen, names = max(experts, 2 * groups), groups // 2, given.split("+")
    counts = torch.randint(1, 4, (experts + shared,), dtype=torch.int32)
    is_image, is_fixed, is_random, is_masked = torch.rand(4, tokens) < 0.3
    unmapped = torch.randint(experts, (tokens, topk))
    unmapped[::2, 0], unmapped[~is_fixed] = unmapped[::2, -1], -7
    options = {
        "bias": {"bias": torch.randn(experts) / 8},
        "mask": {"mask": ~is_masked},
        "image": {"image_bias": torch.randn(experts) / 8, "image_token_mask": is_image},
        "map": {"to_physical_map": torch.randperm(3 * len(counts)).int().view(-1, 3), "logical_count": counts},
        "random": {"force_random": is_random},
        "unmapped": {"unmapped_topk_idx": unmapped},
        "fixed": {"unmapped_topk_idx": unmapped, "fix_routing_mask": is_fixed},
    }
    tensors = {key: tensor for name in names for key, tensor in options.get(name, {}).items()}
    biases = [tensors.get(name) for name in ("bias", "image_bias", "image_token_mask")]

    def draw() -> Tensor:
        plain = _scores(tokens, experts, fill=fill)["scores"]
        return plain * 12 if fill == "wide" else plain - 30 if fill == "low" else plain

    logits = draw()
    while fill not in ("ties", "special"):
        keys = reference.keys(logits, reference.score(logits, scoring), scoring, *biases)
        is_close = _has_near_tie(keys.gather(1, reference.eligible(keys, groups, chosen)), topk)
        if groups:
            is_close |= _has_near_tie(reference.group_scores(keys, groups), chosen)
        if not is_close.any():
            break
        logits = draw().where(is_close[:, None], logits)
    scalars: Arguments = {"num_topk": topk, "use_shared_as_routed": shared > 0, "num_shared_experts": shared}
    scalars |= {"routed_scaling_factor": 2.5, "ep_rank": 5, "scoring_func": scoring}
    return {"logits": logits, **scalars, **tensors, "num_groups": groups, "num_topk_groups": chosen}


def _has_near_tie(keys: Tensor, count: int) -> Tensor:
    best = keys.topk(min(count + 1, keys.shape[1])).values
    return (best[:, :-1] - best[:, 1:] < _NEAR_TIE * best[:, :-1].abs()).any(1)


def _forward(given: str = "bias", **parameters: Any) -> Arguments:
    arguments = _gate(given=f"unmapped+{given}", **parameters)
    return arguments | {"scores": torch.empty_like(arguments["logits"])}


def _backward(tokens: int, sequences: int = 0, **parameters: Any) -> Arguments:
    """The weights and gradients of empty slots are NaN."""
    arguments = _forward(tokens=tokens, **parameters)
    topk_idx, topk_weights = reference.moe_topk_gate_forward(**arguments, precision=torch.float32)
    weights, grad = (each.where(topk_idx >= 0, torch.nan) for each in (topk_weights, torch.randn_like(topk_weights)))
    tensors = {"scores": arguments["scores"], "topk_idx": topk_idx, "topk_weights": weights, "grad_topk_weights": grad}
    if sequences:
        grad_scores_sum = torch.randn(sequences, arguments["scores"].shape[1])
        tensors |= {"mask": torch.rand(tokens) < 0.7, "grad_scores_sum": grad_scores_sum}
    return tensors | {"routed_scaling_factor": 2.5}


def _topk_formula(scores: Tensor, num_topk: int) -> Tensor:
    return scores.topk(num_topk).indices


def _gate_formula(
    logits: Tensor,
    num_topk: int,
    routed_scaling_factor: float,
    scoring_func: str,
    num_groups: int,
    num_topk_groups: int,
    bias: Tensor,
    scores: Tensor | None = None,
    unmapped_topk_idx: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """As a model's router is written: with `topk`, which leaves ties open."""
    u = reference.score(logits, scoring_func, torch.float32)
    keys = (logits if scoring_func == "softmax" else u) + bias
    if num_groups:
        grouped = keys.unflatten(1, (num_groups, -1))
        merits = grouped.topk(2).values.sum(2)
        is_kept = torch.zeros_like(merits, dtype=torch.bool).scatter(1, merits.topk(num_topk_groups).indices, True)
        keys = grouped.where(is_kept[..., None], -torch.inf).flatten(1)
    topk_idx = keys.topk(num_topk).indices
    weights = u.gather(1, topk_idx)
    if scores is not None and unmapped_topk_idx is not None:
        scores.copy_(u)
        unmapped_topk_idx.copy_(topk_idx)
    return topk_idx, weights / (weights.sum(1, keepdim=True) + 1e-20) * routed_scaling_factor


def _warmup(model: Model) -> list[Parameters]:
    """One kernel serves all sizes and options."""
    return grid(tokens=FEW_TOKENS if model.activations else ())


def _with_experts(width: int) -> Parameters:
    return {"tokens": 5, "experts": width, "topk": min(width, 6)}


_EVERYTHING = "bias+mask+image+map+random+fixed"
_OPTIONAL = {"bias": ["none"], "scores": ["none"], "unmapped_topk_idx": ["none"]}
_operator = partial(Operator, dtype="fp32", warmup=_warmup, at_width=_with_experts)
_gate_operator = partial(
    _operator,
    formula=_gate_formula,
    results=["topk_idx", "topk_weights"],
    tolerance=1e-12,
    free=_OPTIONAL,
    limits=[*at_most("experts", EXPERTS, tokens=3, topk=2), *at_most("groups", GROUPS, tokens=3, experts=2)],
)

OPERATORS = [
    _operator(
        topk_gate,
        reference.topk_gate,
        _scores,
        formula=_topk_formula,
        results=["topk_idx"],
        checks=[
            smoke(everywhere(tokens=0)),
            smoke(everywhere(tokens=3, experts=1, topk=1)),
            smoke(everywhere(tokens=9, experts=35, topk=35, fill="special")),
            smoke(everywhere(tokens=21, experts=1025, topk=9, fill="ties")),
            everywhere(tokens=700),
            everywhere(tokens=5, experts=300, topk=100, fill="ties"),
            everywhere("spaced", tokens=9),
            everywhere("transposed", tokens=9),
        ],
        benchmarks=[everywhere(tokens=4096)],
        limits=at_most("experts", EXPERTS, tokens=3),
        tile_kernels="topk_gate",
    ),
    _operator(
        normalize_weight,
        reference.normalize_weight,
        _weights,
        formula=partial(reference.normalize_weight, precision=torch.float32),
        results=["denominator", "normalized_weights"],
        tolerance=1e-12,
        checks=[
            smoke(everywhere(tokens=0)),
            smoke(everywhere(tokens=1, topk=1)),
            smoke(everywhere(tokens=601, topk=6, zero_rows=True)),
            everywhere(tokens=300, topk=35),
            everywhere("spaced", tokens=9),
            everywhere("transposed", tokens=9),
        ],
        benchmarks=[everywhere(tokens=4096)],
        limits=at_most("topk", SLOTS, tokens=20),
        at_width=lambda width: {"tokens": 5, "topk": width},
        differentiable=["topk_weights"],
        tile_kernels="normalize_weight",
    ),
    _gate_operator(
        moe_topk_gate,
        reference.moe_topk_gate,
        _gate,
        optional_updates=["unmapped_topk_idx"],
        checks=[
            smoke(everywhere(tokens=0)),
            smoke(everywhere(tokens=11, scoring="sigmoid", groups=8)),
            smoke(everywhere(tokens=9, experts=35, topk=5, scoring="softmax", given="bias+mask")),
            smoke(everywhere(tokens=9, experts=70, scoring="identity", groups=7, fill="ties", given="none")),
            smoke(everywhere(tokens=9, experts=40, topk=32, shared=2, scoring="sigmoid", given="map+random")),
            everywhere(tokens=300, experts=384, topk=6, shared=1),
            everywhere(tokens=9, experts=8, scoring="softmax", shared=1, fill="ties", given="random"),
            everywhere(tokens=9, experts=64, groups=32, scoring="softmax", given="image+fixed"),
            everywhere(tokens=9, experts=448, groups=4, fill="wide"),
            everywhere(tokens=9, experts=33, scoring="sigmoid", fill="low", given="none"),
            everywhere(tokens=9, experts=33, fill="low", given="none"),
            *(
                everywhere(tokens=9, experts=12, topk=4, groups=4, scoring=name, fill="special", given="none")
                for name in ("identity", "sigmoid", "sqrtsoftplus", "softmax")
            ),
            within_limits(tokens=9, experts=192, groups=64),
            everywhere("spaced", tokens=19, shared=1, given=_EVERYTHING),
            everywhere("transposed", tokens=19, shared=1, given=_EVERYTHING),
        ],
        benchmarks=[
            everywhere(tokens=4096),
            everywhere(tokens=4096, scoring="sigmoid", groups=8),
            everywhere(tokens=4096, scoring="softmax"),
        ],
        differentiable=["logits"],
    ),
    _gate_operator(
        moe_topk_gate_forward,
        reference.moe_topk_gate_forward,
        _forward,
        writes=["scores"],
        updates=["unmapped_topk_idx"],
        checks=[
            smoke(everywhere(tokens=0)),
            smoke(everywhere(tokens=41, experts=70, topk=6, shared=2, groups=5, given=_EVERYTHING)),
            everywhere(tokens=300, experts=1025, fill="wide"),
            everywhere("spaced", tokens=9, given="fixed"),
        ],
        benchmarks=[everywhere(tokens=4096)],
    ),
    _operator(
        moe_topk_gate_backward,
        reference.moe_topk_gate_backward,
        _backward,
        formula=partial(reference.moe_topk_gate_backward, precision=torch.float32),
        results=["grad_logits"],
        tolerance=1e-10,
        checks=[
            smoke(everywhere(tokens=0, sequences=1)),
            smoke(everywhere(tokens=19, experts=70, topk=6, given="bias+mask+fixed")),
            smoke(everywhere(tokens=33, experts=70, sequences=3, given="mask+fixed")),
            everywhere(tokens=300, experts=1025, topk=32, sequences=2, fill="wide"),
            everywhere(tokens=9, experts=33, sequences=9, fill="low", given="none"),
            everywhere("spaced", tokens=9, sequences=3),
            everywhere("transposed", tokens=9, sequences=3),
        ],
        benchmarks=[everywhere(tokens=4096), everywhere(tokens=4096, sequences=1)],
        limits=[*at_most("experts", EXPERTS, tokens=3, topk=2), *at_most("topk", TOPK, tokens=3)],
        free={"scores": ["last size"]},
        backward_of=moe_topk_gate_forward,
    ),
]
