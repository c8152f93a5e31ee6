"""The cases of the optimizer's steps. A table has `tokens` rows and `hidden` columns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cann_ops_tilelang.engram import engram_sinkhorn as steps
from cann_ops_tilelang.engram import reference
from cann_ops_tilelang.evaluation.case import (
    DTYPES,
    FEW_TOKENS,
    Arguments,
    Operator,
    at_most,
    everywhere,
    grid,
    smoke,
    within_limits,
)


def _momentum(tokens: int, hidden: int, dtype: str = "fp32", buffer: str = "fp32", nesterov: bool = True) -> Arguments:
    grad, momentum_buffer = (torch.randn(tokens * hidden, dtype=DTYPES[name]) for name in (dtype, buffer))
    return {"grad": grad, "momentum_buffer": momentum_buffer, "beta1": 0.95, "nesterov": nesterov}


def _step(tokens: int, hidden: int, eps: float = 1e-20, zero_rows: bool = False) -> Arguments:
    """Some scales are negative. Those of `zero_rows` are near `eps`, so that their growth hides no other error."""
    matrix, row_scale = torch.randn(tokens, hidden), torch.randn(tokens)
    if zero_rows:
        matrix[::3], row_scale[::3] = 0, row_scale[::3] * eps
    return {"matrix": matrix, "row_scale": row_scale, "col_scale": torch.rand(hidden) + 0.5, "eps": eps}


def _finalize(**parameters: Any) -> Arguments:
    return _step(**parameters) | {"alpha": 0.7}


def _reduce(shards: int | None, hidden: int) -> Arguments:
    shape = (hidden,) if shards is None else (shards, hidden)
    return {"col_sumsq_partial": torch.rand(shape), "col_sumsq": torch.empty(hidden)}


def _operator(function: Callable[..., Any], arguments: Callable[..., Arguments], **fields: Any) -> Operator:
    plain = getattr(reference, function.__name__)
    shared: dict[str, Any] = {"formula": partial(plain, precision=torch.float32), "dtype": "fp32", "tolerance": 1e-10}
    return Operator(function, plain, arguments, tile_kernels=function.__name__, **shared | fields)


_BALANCING: dict[str, Any] = {
    "streaming": True,
    "checks": [
        smoke(everywhere(tokens=0, hidden=256)),
        smoke(everywhere(tokens=1, hidden=256)),
        smoke(everywhere(tokens=1301, hidden=256, zero_rows=True)),
        everywhere(tokens=37, hidden=203, eps=0.5),
        everywhere(tokens=19, hidden=5120, eps=0.0),
        everywhere("spaced", tokens=9, hidden=256),
        everywhere("transposed", tokens=9, hidden=256),
    ],
    "benchmarks": [everywhere(tokens=262144, hidden=256), within_limits(tokens=8192, hidden=5120)],
    "warmup": lambda model: grid(tokens=(*FEW_TOKENS, 100) if model.activations else (), hidden=model.widths),
    "limits": at_most("hidden", steps.COLUMNS, tokens=3),
}

OPERATORS = [
    _operator(
        steps.engram_sinkhorn_momentum_update,
        _momentum,
        results=["update"],
        updates=["momentum_buffer"],
        tolerance=1e-8,
        streaming=True,
        checks=[
            smoke(everywhere(tokens=0, hidden=256)),
            smoke(everywhere(tokens=1, hidden=3)),
            smoke(everywhere(tokens=101, hidden=203)),
            everywhere(tokens=101, hidden=203, nesterov=False),
            everywhere(tokens=101, hidden=203, buffer="bf16"),
            everywhere("spaced", tokens=9, hidden=256, dtype="bf16", buffer="bf16"),
        ],
        benchmarks=[everywhere(tokens=131072, hidden=256)],
        warmup=lambda model: [
            {"tokens": 3, "hidden": width, "dtype": dtype, "buffer": buffer, "nesterov": nesterov}
            for width in model.widths
            for dtype, buffer in ((own, other) for own in model.activations for other in (own, "fp32"))
            for nesterov in (True, False)
        ],
    ),
    _operator(
        steps.engram_sinkhorn_step, _step, results=["row_norm", "col_sumsq"], updates=["row_scale"], **_BALANCING
    ),
    _operator(
        steps.engram_sinkhorn_step_reduce,
        _reduce,
        writes=["col_sumsq"],
        checks=[
            smoke(everywhere(shards=0, hidden=203)),
            smoke(everywhere(shards=None, hidden=203)),
            smoke(everywhere(shards=97, hidden=1100)),
            everywhere("spaced", shards=3, hidden=256),
            everywhere("transposed", shards=3, hidden=256),
        ],
        benchmarks=[everywhere(shards=72, hidden=5120)],
        warmup=lambda model: grid(shards=[2] if model.activations else (), hidden=model.widths),
    ),
    _operator(steps.engram_sinkhorn_finalize, _finalize, results=["out"], **_BALANCING),
]
