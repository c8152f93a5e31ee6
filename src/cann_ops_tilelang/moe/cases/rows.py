"""The cases of the expert-major layout."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.codec import layout
from cann_ops_tilelang.evaluation.case import (
    DTYPES,
    FEW_TOKENS,
    Arguments,
    Bound,
    Operator,
    at_most,
    everywhere,
    grid,
    smoke,
)
from cann_ops_tilelang.moe import reference
from cann_ops_tilelang.moe.expansion import ROW_BYTES, expand_to_fused, expand_to_fused_with_sf
from cann_ops_tilelang.moe.mapping import EXPERTS, get_fused_mapping
from cann_ops_tilelang.moe.reduction import HIDDEN, SLOTS, reduce_fused, reduce_fused_backward


def _mapping(
    tokens: int, experts: int = 64, topk: int = 8, alignment: int = 1, fill: str = "even", rows: str = "most"
) -> Arguments:
    """An `uneven` fill has empty slots, empty experts, and experts that a token names twice."""
    topk_idx = torch.randint(experts, (tokens, topk))
    if fill == "uneven":
        topk_idx = (topk_idx // 3 * 3).masked_fill(torch.rand(tokens, topk) < 0.2, -1)
        topk_idx[1::5] = -1
    given = {"most": 0, "exact": 0, "spare": tokens * topk + experts * alignment + 700}[rows]
    sizes = {"num_experts": experts, "num_expanded_tokens": given, "alignment": alignment}
    return {"topk_idx": topk_idx, **sizes, "force_no_sync": rows == "most"}


def _expansion(tokens: int, hidden: int, dtype: str = "bf16", **mapping: Any) -> Arguments:
    pos_to_expert, _, _, token_topk_to_pos, *_ = reference.get_fused_mapping(**_mapping(tokens, **mapping))
    x = torch.randint(256, (tokens, hidden), dtype=torch.uint8) if dtype == "uint8" else _rows(tokens, hidden, dtype)
    return {"x": x, "token_topk_to_pos": token_topk_to_pos, "pos_to_expert": pos_to_expert}


def _pair_expansion(hidden: int, group: int = 128, scales: str = "fp32", **others: Any) -> Arguments:
    arguments = _expansion(hidden=hidden, dtype="uint8", **others)
    word = layout.scale_layout(config.thread_state.simulated).word if "packed" in scales else torch.float32
    shape = layout.scale_shape((len(arguments["x"]), hidden), (1, group), word)
    pair = (arguments["x"] & 0xF7).view(torch.float8_e4m3fn), torch.randint(1, 2**14, shape).to(word)
    return arguments | {"x": pair, "num_per_channels": group, "use_tma_aligned_col_major_sf": "-col" in scales}


def _reduction(
    tokens: int, hidden: int, dtype: str = "bf16", factors: str = "weights", fmt: str = "", **mapping: Any
) -> Arguments:
    """Padding and the weights of empty slots are NaN. Sums for e4m3 are exact in fp32, so they round one way."""
    pos_to_expert, _, _, token_topk_to_pos, *_ = reference.get_fused_mapping(**_mapping(tokens, **mapping))
    x = _rows(len(pos_to_expert), hidden, dtype)
    weights, scale = torch.rand(token_topk_to_pos.shape), torch.rand(len(x))
    if fmt:
        x, weights, scale = ((each * 16).round() / 16 for each in (x, weights, scale))
        x[::7, ::5] = torch.nan
    x[pos_to_expert < 0], weights[token_topk_to_pos < 0] = torch.nan, torch.nan
    return {
        "x": (x, scale) if "scale" in factors else x,
        "topk_weights": weights if "weights" in factors else None,
        "token_topk_to_pos": token_topk_to_pos,
        "fp8_format": fmt,
        **({"sf": torch.tensor([384.0])} if "sf" in factors else {}),
    }


def _backward(tokens: int, hidden: int, dtype: str = "bf16", **mapping: Any) -> Arguments:
    arguments = _expansion(tokens, hidden, dtype, **mapping)
    x, weights = _rows(len(arguments["pos_to_expert"]), hidden, dtype), torch.rand(arguments["token_topk_to_pos"].shape)
    return {"grad": arguments.pop("x"), "x": x, "topk_weights": weights, **arguments}


def _rows(count: int, hidden: int, dtype: str) -> Tensor:
    return torch.randn(count, hidden, dtype=DTYPES[dtype])


def _expansion_formula(x: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor) -> Tensor:
    """For a layout with no padding and no empty slot."""
    owners = torch.arange(len(x), device=x.device).repeat_interleave(token_topk_to_pos.shape[1])
    return x.index_select(0, torch.empty_like(owners).scatter(0, token_topk_to_pos.flatten().long(), owners))


def _pair_formula(x: tuple[Tensor, Tensor], token_topk_to_pos: Tensor, pos_to_expert: Tensor, **_: Any) -> Any:
    return tuple(_expansion_formula(each, token_topk_to_pos, pos_to_expert) for each in x)


def _reduction_formula(x: Tensor, topk_weights: Tensor, token_topk_to_pos: Tensor, **_: Any) -> Tensor:
    """Likewise."""
    return (x[token_topk_to_pos].float() * topk_weights[..., None]).sum(1).to(x.dtype)


def _row_bytes(backend: str, dtype: str) -> Bound:
    most, size = ROW_BYTES.on(backend), {"uint8": 1} | {name: each.itemsize for name, each in DTYPES.items()}
    last, first = (dict(tokens=1, topk=2, hidden=most // size[dtype] + more) for more in (0, 1))
    return Bound(
        backend,
        f"rows of at most {most} bytes",
        lambda hidden, dtype=dtype, **_: hidden * size[dtype] > most,
        (last, first),
    )


_MAPS = ["pos_to_expert", "pos_to_token", "pos_to_token_topk", "token_topk_to_pos"]
_MAPS += ["expert_start", "expert_end", "num_tokens_per_expert"]
_PADDED: dict[str, Any] = {"experts": 11, "topk": 3, "alignment": 4, "fill": "uneven"}
_REDUCTION_LIMITS = [
    *at_most("topk", SLOTS, tokens=2, hidden=8),
    *(each for each in at_most("hidden", HIDDEN, tokens=2, topk=2) if each.backend == "ascend"),
]
_ROW_BENCHMARKS = [everywhere(tokens=2048, hidden=2048), everywhere(tokens=2048, hidden=7168, experts=256)]

OPERATORS = [
    Operator(
        get_fused_mapping,
        reference.get_fused_mapping,
        _mapping,
        results=_MAPS,
        unpack=lambda _, returned: dict(zip(_MAPS, returned[:-1], strict=True)),  # the list repeats the last
        dtype="int64",
        at_width=lambda width: {"tokens": 37, "experts": width, "alignment": 4},
        checks=[
            smoke(everywhere(tokens=0)),
            smoke(everywhere(tokens=0, rows="spare")),
            smoke(everywhere(tokens=1, experts=256)),
            smoke(everywhere(tokens=37, **_PADDED, rows="exact")),
            smoke(everywhere(tokens=400, experts=600, topk=6, alignment=16, fill="uneven", rows="spare")),
            everywhere(tokens=4200, experts=7, alignment=128),  # a block has more than one tile
            everywhere(tokens=5, experts=1, topk=1, alignment=3),
            everywhere("spaced", tokens=9),
            everywhere("transposed", tokens=9),
        ],
        benchmarks=[everywhere(tokens=4096, experts=256, alignment=16)],
        warmup=lambda model: grid(tokens=FEW_TOKENS if model.activations else ()),
        limits=at_most("experts", EXPERTS, tokens=3),
    ),
    Operator(
        expand_to_fused,
        reference.expand_to_fused,
        _expansion,
        formula=_expansion_formula,
        results=["expanded"],
        checks=[
            smoke(everywhere(tokens=0, hidden=200)),
            smoke(everywhere(tokens=0, hidden=200, rows="spare")),
            smoke(everywhere(tokens=1, hidden=7168)),
            smoke(everywhere(tokens=37, hidden=200, **_PADDED)),
            everywhere(tokens=160, hidden=1026, dtype="fp32", **_PADDED, rows="exact"),
            everywhere(tokens=9, hidden=77, **_PADDED),
            everywhere(tokens=9, hidden=333, dtype="uint8", **_PADDED),
            everywhere("spaced", tokens=9, hidden=200),
            everywhere("transposed", tokens=9, hidden=200),
        ],
        benchmarks=_ROW_BENCHMARKS,
        warmup=lambda model: grid(tokens=FEW_TOKENS, hidden=model.widths, dtype=model.activations),
        limits=[_row_bytes("ascend", "bf16")],
        free={"x": ["last size"], "token_topk_to_pos": ["last size"], "pos_to_expert": ["last size"]},
        differentiable=["x"],
    ),
    Operator(
        expand_to_fused_with_sf,
        reference.expand_to_fused_with_sf,
        _pair_expansion,
        formula=_pair_formula,
        results=["data", "sf"],
        dtype="e4m3",
        checks=[
            smoke(everywhere(tokens=0, hidden=512)),
            smoke(everywhere(tokens=37, hidden=496, **_PADDED)),
            everywhere(tokens=37, hidden=496, scales="fp32-col", experts=5, topk=1, fill="uneven"),
            everywhere(tokens=9, hidden=200, group=32, scales="packed-col", **_PADDED),
            everywhere("spaced", tokens=9, hidden=7168, scales="packed"),
            everywhere("transposed", tokens=9, hidden=512),
        ],
        benchmarks=[everywhere(tokens=2048, hidden=4096)],
        warmup=lambda model: grid(
            tokens=FEW_TOKENS if model.activations else (),
            hidden=model.widths,
            group=[32, 128],
            scales=["fp32", "packed"],
        ),
        limits=[_row_bytes("ascend", "uint8")],
        free={"token_topk_to_pos": ["last size"], "pos_to_expert": ["last size"]},
    ),
    Operator(
        reduce_fused,
        reference.reduce_fused,
        _reduction,
        formula=_reduction_formula,
        results=["out"],
        tolerance=1e-8,
        checks=[
            smoke(everywhere(tokens=0, hidden=200)),
            smoke(everywhere(tokens=1, hidden=7168)),
            smoke(everywhere(tokens=160, hidden=200, **_PADDED)),
            smoke(everywhere(tokens=9, hidden=200, factors="scale", **_PADDED)),
            everywhere(tokens=9, hidden=200, factors="none", topk=40),
            everywhere(tokens=9, hidden=77, dtype="fp32", factors="weights+scale", **_PADDED),
            everywhere(tokens=37, hidden=200, factors="weights+scale+sf", fmt="e4m3", **_PADDED),
            everywhere(tokens=9, hidden=200, fmt="e4m3"),
            everywhere("spaced", tokens=9, hidden=200, factors="weights+scale"),
            everywhere("transposed", tokens=9, hidden=200),
        ],
        benchmarks=_ROW_BENCHMARKS,
        warmup=lambda model: grid(tokens=FEW_TOKENS, hidden=model.widths, dtype=model.activations),
        limits=_REDUCTION_LIMITS,
        free={"x": ["last size"], "topk_weights": ["none"]},
        differentiable=["x", "topk_weights"],
    ),
    Operator(
        reduce_fused_backward,
        reference.reduce_fused_backward,
        _backward,
        formula=partial(reference.reduce_fused_backward, precision=torch.float32),
        results=["grad_x", "grad_weights"],
        tolerance=1e-8,
        checks=[
            smoke(everywhere(tokens=0, hidden=200, rows="spare")),
            smoke(everywhere(tokens=21, hidden=200, **_PADDED)),
            everywhere(tokens=160, hidden=2056, **_PADDED),
            everywhere("spaced", tokens=9, hidden=200),
            everywhere("transposed", tokens=9, hidden=200),
        ],
        benchmarks=_ROW_BENCHMARKS[:1],
        warmup=lambda model: grid(tokens=FEW_TOKENS, hidden=model.widths, dtype=model.activations),
        limits=_REDUCTION_LIMITS,
        backward_of=reduce_fused,
    ),
]
