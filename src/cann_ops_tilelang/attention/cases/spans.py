"""The cases of attention over spans."""

from functools import partial
from typing import Any

import torch

from cann_ops_tilelang.attention import reference
from cann_ops_tilelang.attention.span_attention import HEAD_SIZE, span_attention_backward, span_attention_forward
from cann_ops_tilelang.evaluation.case import DTYPES, Arguments, Operator, at_most, everywhere, grid, smoke


def _forward(
    tokens: int,
    batch: int = 1,
    heads: int = 4,
    key_heads: int = 2,
    size: int = 37,
    value_size: int = 0,
    history: int = 0,
    spans: str = "causal",
    dtype: str = "fp32",
) -> Arguments:
    """`spans` are `"causal"`, a `"window"`, or `"any"`, of which many are empty."""
    rows, make = tokens + history, partial(torch.randn, dtype=DTYPES[dtype])
    ends = torch.arange(history + 1, rows + 1).expand(batch, -1)
    bounds = torch.stack([(ends - (90 if spans == "window" else rows)).clamp(min=0), ends], -1)
    return {
        "q": make(batch, tokens, heads, size),
        "k": make(batch, rows, key_heads, size),
        "v": make(batch, rows, key_heads, value_size or size),
        "spans": (torch.randint_like(bounds, rows + 1) if spans == "any" else bounds).int(),
    }


def _backward(**parameters: Any) -> Arguments:
    arguments = _forward(**parameters)
    out, lse = reference.span_attention_forward(**arguments, precision=torch.float32)
    return {"grad_out": torch.randn_like(out), "out": out, "lse": lse, **arguments}


_operator = partial(
    Operator,
    checks=[
        everywhere(tokens=0, history=3),
        smoke(everywhere(tokens=150, batch=2, spans="any")),
        everywhere(tokens=1, heads=1, key_heads=1, size=1, history=200),
        everywhere(tokens=401, size=64, spans="window"),
        everywhere("spaced", tokens=129, batch=2, size=192, value_size=128, history=16),
        everywhere("transposed", tokens=9, batch=2, size=256, value_size=255),
        everywhere(tokens=131, heads=3, key_heads=1, size=70, dtype="bf16"),
    ],
    benchmarks=[
        everywhere(tokens=1024, heads=8, size=64),
        everywhere(tokens=1024, heads=8, size=128, dtype="bf16"),
    ],
    warmup=lambda model: grid(tokens=[3], dtype=model.activations),
    backends=["cpu"],
    limits=at_most("size", HEAD_SIZE, tokens=3)[:1],
    tolerance=1e-8,
    dtype="fp32",
)

OPERATORS = [
    _operator(
        span_attention_forward,
        reference.span_attention_forward,
        _forward,
        formula=partial(reference.span_attention_forward, precision=torch.float32),
        results=["out", "lse"],
        differentiable=["q", "k", "v"],
        free={"v": ["last size"]},
    ),
    _operator(
        span_attention_backward,
        reference.span_attention_backward,
        _backward,
        formula=partial(reference.span_attention_backward, precision=torch.float32),
        results=["grad_q", "grad_k", "grad_v"],
        backward_of=span_attention_forward,
        scratch=lambda arguments: 8 * arguments["q"].numel(),
    ),
]
