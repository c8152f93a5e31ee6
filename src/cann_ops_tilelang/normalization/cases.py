"""The norms' cases."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from cann_ops_tilelang.evaluation import fused_casts
from cann_ops_tilelang.evaluation.case import (
    DTYPES,
    FEW_TOKENS,
    Arguments,
    Bound,
    Model,
    Operator,
    Parameters,
    Variant,
    at_most,
    everywhere,
    grid,
    smoke,
    within_limits,
)
from cann_ops_tilelang.normalization import reference
from cann_ops_tilelang.normalization.ascend.tiling import ROW_BYTES
from cann_ops_tilelang.normalization.norm import layer_norm_fn, norm_fn
from cann_ops_tilelang.normalization.norm_backward import norm_backward
from cann_ops_tilelang.normalization.norm_forward import norm_forward, norm_forward_and_per_token_cast
from cann_ops_tilelang.normalization.operands import HIDDEN


def _rows(
    tokens: int,
    hidden: int,
    dtype: str = "bf16",
    batches: int = 0,
    residual: bool = True,
    weight: bool | str = True,
    zero_row: bool = False,
    **options: Any,
) -> Arguments:
    shape = (batches, tokens, hidden) if batches else (tokens, hidden)
    x = torch.randn(shape, dtype=DTYPES[dtype]).add_(0.5)
    arguments = {
        "x": x,
        "weight": torch.randn(hidden).to(DTYPES.get(str(weight), x.dtype)) if weight else None,
        "eps": 1e-6,
        **options,
    }
    if residual:
        arguments["residual"] = torch.randn_like(x)
    for name in ("x", "residual")[: zero_row * (1 + residual)]:
        arguments[name][..., 0, :] = 0
    return arguments


def _forward(rstd: bool = True, **parameters: Any) -> Arguments:
    return _rows(**parameters, with_rstd=rstd)


def _fused(group: int = 32, scales: str = "round", **parameters: Any) -> Arguments:
    return _forward(**parameters) | {"fmt": "e4m3", "num_per_channels": group, **fused_casts.flags(scales)}


def _general(
    rms: bool = True, bias: bool = False, x2: bool = False, group: int = 0, scales: str = "round", **parameters: Any
) -> Arguments:
    arguments = _rows(**parameters)
    arguments = {"is_rms_norm": rms, "down_cast_before_norm": "residual" in arguments} | arguments
    arguments |= {
        name: torch.randn_like(arguments[like]) for name, like in [("bias", "weight")] * bias + [("x2", "x")] * x2
    }
    return arguments | ({"num_per_channels": group, **fused_casts.flags(scales)} if group else {})


def _norm_fn(batches: int = 1, result: str = "", **parameters: Any) -> Arguments:
    arguments = _general(batches=batches, **parameters)
    return (
        arguments | {"do_fp8_cast": "num_per_channels" in arguments} | ({"out_dtype": DTYPES[result]} if result else {})
    )


def _layer_norm_fn(**parameters: Any) -> Arguments:
    arguments = _general(**parameters)
    if "x2" in arguments:
        arguments["x"] = arguments["x"], arguments.pop("x2")
    return arguments | {"fmt": "e4m3" if "num_per_channels" in arguments else ""}


def _backward(adds_to: str = "", out_scale: float = 1.0, **parameters: Any) -> Arguments:
    forward = _rows(**parameters)
    x = forward["x"]
    rstd = (x.float().square().mean(1) + forward["eps"]).rsqrt()
    arguments = {"out_grad": torch.randn_like(x), "x": x, "weight": forward["weight"], "rstd": rstd}
    arguments |= {"residual_out_grad": forward.get("residual"), "out_scale": out_scale}
    return arguments | ({"weight_grad": torch.randn(x.shape[1]).to(DTYPES[adds_to])} if adds_to else {})


def _named(names: Callable[[Arguments], list[str]], arguments: Arguments, returned: Any) -> dict[str, Tensor]:
    """A `norm_input` that is `x` itself comes last, and has no name."""
    found, wanted = [each for each in tree_leaves(returned) if each is not None], names(arguments)
    is_x = "with_rstd" in arguments and "residual" not in arguments
    return dict(zip(wanted, found[: len(found) - is_x], strict=True))


def _results(arguments: Arguments) -> list[str]:
    flags = "with_out_bf16", "return_bf16", "return_origin_out"
    return [
        *(["data", "sf"] if "num_per_channels" in arguments else ["out"]),
        *["y"] * any(map(arguments.get, flags)),
        *["rstd"] * arguments.get("with_rstd", False),
        *["residual_out"] * ("residual" in arguments and "do_fp8_cast" not in arguments),
    ]


def _warmup(model: Model, **others: list[Any]) -> list[Parameters]:
    return grid(tokens=FEW_TOKENS, hidden=model.widths, dtype=model.activations, residual=[True, False], **others)


def _layer_warmup(model: Model) -> list[Parameters]:
    return _warmup(model, weight=[True, "fp32", False])


def _fused_warmup(model: Model) -> Iterator[Parameters]:
    for cast in fused_casts.of_model(model, e4m3_only=True):
        yield from _warmup(model, group=[cast["group"]], scales=[cast["scales"]], with_out_bf16=[False, True])


def _general_warmup(model: Model) -> list[Parameters]:
    layer_norm = {"rms": False, "bias": True}
    calls = [{**each, "down_cast_before_norm": False} for each in _warmup(model)]
    return [*_warmup(model), *calls, *(each | layer_norm for each in calls)]


_WIDEST_FP32 = ROW_BYTES // 4
_LIMITS = [
    *at_most("hidden", HIDDEN, tokens=2),
    Bound(
        "ascend",
        f"a hidden size of at most {_WIDEST_FP32} in fp32",
        lambda hidden, dtype="bf16", **_: dtype == "fp32" and hidden > _WIDEST_FP32,
        (dict(tokens=2, hidden=_WIDEST_FP32, dtype="fp32"), dict(tokens=2, hidden=_WIDEST_FP32 + 1, dtype="fp32")),
    ),
]


def _checks(*own: Variant) -> list[Variant]:
    return [
        smoke(everywhere(tokens=0, hidden=64)),
        smoke(everywhere(tokens=83, hidden=4064, zero_row=True)),
        everywhere(tokens=1, hidden=7168, residual=False),
        everywhere(tokens=157, hidden=128, out_scale=0.3),
        everywhere("spaced", tokens=9, hidden=128),
        everywhere("transposed", tokens=9, hidden=128),
        *own,
    ]


_RAGGED, _FP32 = within_limits(tokens=33, hidden=77), within_limits(tokens=9, hidden=1000, dtype="fp32")
_PACKED: dict[str, Any] = {"group": 128, "scales": "packed-col"}
_GENERAL = [
    _RAGGED,
    everywhere(tokens=21, hidden=200, rms=False, bias=True, down_cast_before_norm=False, zero_row=True),
    everywhere(tokens=5, hidden=2056, batches=3, x2=True, rms=False),
    everywhere(tokens=5, hidden=2176, batches=2, group=32, scales="round-col"),
    everywhere(tokens=7, hidden=384, batches=3, **_PACKED),
]
_BENCHMARKS = [everywhere(tokens=4096, hidden=4096), within_limits(tokens=4096, hidden=7168, residual=False)]


def _entry(function: Callable[..., Any], arguments: Callable[..., Arguments], **fields: Any) -> Operator:
    plain = getattr(reference, function.__name__)
    usual: dict[str, Any] = {
        "formula": partial(plain, precision=torch.float32),
        "results": ["out", "data", "sf", "y", "rstd", "residual_out"],
        "unpack": partial(_named, _results),
        "benchmarks": _BENCHMARKS,
        "limits": _LIMITS,
        "free": {"weight": ["none"], "residual": ["none"], "residual_out_grad": ["none"]},
    }
    return Operator(function, plain, arguments, tolerance=1e-8, streaming=True, **usual | fields)


_general_entry = partial(
    _entry,
    warmup=_general_warmup,
    limits=[*_LIMITS, *fused_casts.limits(0, tokens=2, edges=False)],
    free={"residual": ["none"]},
    fuses_cast=True,
    differentiable=["x", "weight", "residual"],
    benchmarks=_BENCHMARKS[:1],
)

OPERATORS = [
    _entry(
        norm_forward,
        _forward,
        checks=_checks(_RAGGED, everywhere(tokens=5, hidden=64, batches=3, weight=False, rstd=False), _FP32),
        warmup=_layer_warmup,
        differentiable=["x", "weight", "residual"],
        tile_kernels="quant.norm_forward",
    ),
    _entry(
        norm_forward_and_per_token_cast,
        _fused,
        checks=_checks(_RAGGED, everywhere(tokens=7, hidden=2176, batches=3, with_out_bf16=True, **_PACKED)),
        warmup=_fused_warmup,
        limits=[*_LIMITS, *fused_casts.limits(32, tokens=2)],
        fuses_cast=True,
        tile_kernels="quant.norm_forward_and_per_token_cast",
    ),
    _entry(
        norm_backward,
        _backward,
        results=["x_grad", "weight_grad"],
        unpack=None,
        optional_updates=["weight_grad"],
        checks=_checks(
            _RAGGED,
            everywhere(tokens=300, hidden=200, adds_to="fp32"),
            everywhere(tokens=0, hidden=64, adds_to="bf16"),
            everywhere(tokens=5, hidden=576, weight=False),
            _FP32,
        ),
        warmup=_layer_warmup,
        backward_of=norm_forward,
        tile_kernels="quant.norm_backward",
    ),
    _general_entry(
        norm_fn,
        _norm_fn,
        checks=_checks(
            *_GENERAL,
            everywhere(tokens=5, hidden=576, x_scale=0.7, residual=False, bias=True, out_scale=1.5),
            everywhere(tokens=5, hidden=64, dtype="fp32", result="bf16", return_origin_out=True),
        ),
    ),
    _general_entry(
        layer_norm_fn,
        _layer_norm_fn,
        checks=_checks(*_GENERAL, everywhere(tokens=5, hidden=64, group=32, return_bf16=True)),
    ),
]
