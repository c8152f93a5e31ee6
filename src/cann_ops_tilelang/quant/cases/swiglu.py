"""SwiGLU's cases."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.evaluation import fused_casts
from cann_ops_tilelang.evaluation.case import (
    DTYPES,
    FEW_TOKENS,
    Arguments,
    Bound,
    Model,
    Operator,
    Parameters,
    everywhere,
    grid,
    smoke,
    within_limits,
)
from cann_ops_tilelang.quant import reference
from cann_ops_tilelang.quant.cases import formulas
from cann_ops_tilelang.quant.swiglu_backward import swiglu_backward, swiglu_backward_and_per_token_cast
from cann_ops_tilelang.quant.swiglu_forward import swiglu_forward, swiglu_forward_and_per_token_cast


def _forward(
    tokens: int,
    hidden: int,
    dtype: str = "bf16",
    fmt: str = "",
    experts: tuple[int, ...] | None = None,
    weights: bool = True,
    clamp: float | None = None,
    counts: bool = False,
    spread: int = 1,
) -> Arguments:
    """`experts` has each one's tokens. The rows that none has hold NaN, and so show if they are read."""
    x, topk_weights = torch.randn(tokens, 2 * hidden, dtype=DTYPES[dtype]).mul_(spread), torch.randn(tokens)
    arguments: Arguments = {"x": x, "fmt": fmt or dtype, "clamp_value": clamp}
    if experts is not None:
        ends, start, alignment = [], 0, config.get_token_alignment()
        for count in experts:
            ends.append(end := start + count)
            start = -(-end // alignment) * alignment
            x[end:start] = topk_weights[end:start] = math.nan
        x[start:] = topk_weights[start:] = math.nan
        arguments["psum_num_tokens_per_expert"] = torch.tensor(ends, dtype=torch.int32)
    if weights:
        arguments |= {"topk_weights": topk_weights, "routed_scaling_factor": 2.5}
    return arguments | ({"clamped_count": torch.tensor([1, 2, 3, 2**40])} if counts else {})


def _backward(recompute: bool = False, batches: int = 0, **parameters: Any) -> Arguments:
    arguments = _forward(**parameters)
    x = arguments["x"]
    grad = torch.randn(len(x), x.shape[1] // 2, dtype=x.dtype).masked_fill_(x[:, :1].isnan(), math.nan)
    shaped = {"x": x, "act_x_grad": grad}
    if batches:
        shaped = {name: tensor.unflatten(0, (batches, -1)) for name, tensor in shaped.items()}
    return arguments | shaped | {"do_recompute": recompute}


def _fused_forward(fmt: str = "e4m3", group: int = 32, scales: str = "round", **parameters: Any) -> Arguments:
    return _forward(fmt=fmt, **parameters) | {"num_per_channels": group, **fused_casts.flags(scales)}


def _fused_backward(group: int = 32, scales: str = "round", x_scales: str = "round", **parameters: Any) -> Arguments:
    arguments: Arguments = _backward(fmt="e4m3", **parameters) | {
        "num_per_channels": group,
        **fused_casts.flags(scales),
    }
    x = arguments["x"]
    data, sf = reference.per_token_cast(x.flatten(0, -2), "e4m3", group, **fused_casts.flags(x_scales))
    return arguments | {"x": (data.view(x.shape), sf)}


def _name_gradients(arguments: Arguments, returned: tuple[Any, ...]) -> dict[str, Tensor]:
    x_grad, *others = returned
    pair = dict(zip(("data", "sf"), others.pop(0), strict=True)) if "num_per_channels" in arguments else {}
    names = ["weight_grad"] * ("topk_weights" in arguments) + ["act_out"] * arguments["do_recompute"]
    return {"x_grad": x_grad, **pair, **dict(zip(names, others, strict=True))}


def _warmup(model: Model, **others: list[bool]) -> list[Parameters]:
    return grid(tokens=FEW_TOKENS, hidden=model.widths, dtype=model.activations, weights=[True, False], **others)


def _fused_warmup(model: Model, is_backward: bool) -> Iterator[Parameters]:
    for cast in fused_casts.of_model(model, e4m3_only=is_backward):
        for parameters in _warmup(model, **({"recompute": [False, True]} if is_backward else {})):
            if not parameters["hidden"] % (cast["group"] if is_backward else 1 + (cast["fmt"] == "e2m1")):
                yield {**parameters, **{name: cast[name] for name in cast if name != "fmt" or not is_backward}}


def _shares_a_word(hidden: int, group: int = 32, scales: str = "round", x_scales: str = "round", **_: Any) -> bool:
    return "packed" in scales + x_scales and hidden % (2 * group) != 0


_EXPERTS = 70, 0, 128, 3  # a gap, an empty expert, a full one, and then a tail
_CHECKS = [
    smoke(everywhere(tokens=0, hidden=64)),
    smoke(everywhere(tokens=389, hidden=608, experts=_EXPERTS, clamp=0.5)),
    everywhere(tokens=1, hidden=64),
    everywhere(tokens=9, hidden=3584, weights=False),
    everywhere(tokens=5, hidden=64, experts=(0, 0)),
    # The exponential overflows and vanishes. fp32 then gives zeros that float64 does not, so only `diff` can judge the
    # results, and that needs many of them.
    everywhere(tokens=1033, hidden=96, spread=40),
    everywhere("spaced", tokens=9, hidden=128),
    everywhere("transposed", tokens=9, hidden=128, experts=(7,)),
]
_ODD_WIDTHS = [within_limits(tokens=7, hidden=77, clamp=0.5), within_limits(tokens=2, hidden=2**16 + 3)]
_FP32 = within_limits(tokens=37, hidden=520, dtype="fp32", clamp=1.3)
_COUNTED = everywhere(tokens=389, hidden=608, experts=_EXPERTS, clamp=0.5, counts=True)
_PACKED: dict[str, Any] = {"group": 128, "scales": "packed-col"}
_BENCHMARKS = [everywhere(tokens=4096, hidden=2048), everywhere(tokens=4096, hidden=3584, clamp=10.0)]

_swiglu = partial(Operator, streaming=True, tolerance=1e-8, free={"act_x_grad": ["rank"]})
_forward_entry = partial(_swiglu, free={"x": ["last size"]}, optional_updates=["clamped_count"])

OPERATORS = [
    _forward_entry(
        swiglu_forward,
        reference.swiglu_forward,
        _forward,
        formula=partial(reference.swiglu_forward, precision=torch.float32),
        results=["y"],
        checks=[*_CHECKS, _COUNTED, *_ODD_WIDTHS, everywhere(tokens=9, hidden=88, fmt="fp32"), _FP32],
        benchmarks=_BENCHMARKS,
        warmup=_warmup,
        differentiable=["x", "topk_weights"],
        tile_kernels="swiglu_forward",
    ),
    _swiglu(
        swiglu_backward,
        reference.swiglu_backward,
        _backward,
        formula=partial(reference.swiglu_backward, precision=torch.float32),
        results=["x_grad", "weight_grad", "act_out"],
        unpack=_name_gradients,
        checks=[
            *_CHECKS,
            *_ODD_WIDTHS,
            everywhere(tokens=389, hidden=288, experts=_EXPERTS, clamp=0.5, recompute=True),
            everywhere(tokens=12, hidden=88, batches=3, weights=False, recompute=True),
            _FP32,
        ],
        benchmarks=_BENCHMARKS,
        warmup=partial(_warmup, recompute=[False, True]),
        backward_of=swiglu_forward,
        tile_kernels="swiglu_backward",
    ),
    _forward_entry(
        swiglu_forward_and_per_token_cast,
        reference.swiglu_forward_and_per_token_cast,
        _fused_forward,
        formula=formulas.swiglu_forward_and_per_token_cast,
        results=["data", "sf"],
        fuses_cast=True,
        checks=[
            *_CHECKS,
            *_ODD_WIDTHS,
            everywhere(tokens=389, hidden=2112, experts=_EXPERTS, clamp=0.5, counts=True, **_PACKED),
            within_limits(tokens=9, hidden=64, fmt="e2m1", group=128, scales="exact"),
        ],
        benchmarks=_BENCHMARKS,
        warmup=partial(_fused_warmup, is_backward=False),
        limits=fused_casts.limits(32, tokens=2),
        tile_kernels="swiglu_forward_and_per_token_cast",
    ),
    _swiglu(
        swiglu_backward_and_per_token_cast,
        reference.swiglu_backward_and_per_token_cast,
        _fused_backward,
        formula=formulas.swiglu_backward_and_per_token_cast,
        results=["x_grad", "data", "sf", "weight_grad", "act_out"],
        unpack=_name_gradients,
        fuses_cast=True,
        checks=[
            *_CHECKS,
            everywhere(tokens=12, hidden=2080, batches=3, weights=False, recompute=True),
            within_limits(tokens=389, hidden=768, experts=_EXPERTS, recompute=True, x_scales="exact", **_PACKED),
            within_limits(tokens=3, hidden=384, x_scales="exact", **_PACKED),
        ],
        benchmarks=_BENCHMARKS,
        warmup=partial(_fused_warmup, is_backward=True),
        limits=[
            *fused_casts.limits(32, tokens=2),
            Bound("ascend", "packed scales only where each half has whole words of them", _shares_a_word),
        ],
        backward_of=swiglu_forward_and_per_token_cast,
        tile_kernels="swiglu_backward_and_per_token_cast",
    ),
]
