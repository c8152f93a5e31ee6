"""The Engram operators' cases."""

from functools import partial
from typing import Any

import torch

from cann_ops_tilelang import engram
from cann_ops_tilelang.engram import reference
from cann_ops_tilelang.evaluation.case import DTYPES, Arguments, Operator, everywhere, on_cpu


def _weights(hidden: int, streams: int = 4, dtype: str = "bf16") -> Arguments:
    return {name: torch.randn(streams, hidden).to(DTYPES[dtype]) for name in ("weight_hidden", "weight_embed")}


def _reduce(partials: int, hidden: int, streams: int = 4, dtype: str = "bf16") -> Arguments:
    gradients = {name: torch.randn(streams, hidden) for name in ("grad_weight_hidden", "grad_weight_embed")}
    return {"grad_w_partial": torch.randn(partials, streams, hidden), **_weights(hidden, streams, dtype), **gradients}


def _forward(
    tokens: int,
    hidden: int,
    streams: int = 4,
    dtype: str = "bf16",
    kv_axes: int = 2,
    zero_rows: bool = False,
    clamp_value: float = 1e-6,
    **options: bool,
) -> Arguments:
    hidden_states = torch.randn(tokens, streams, hidden, dtype=DTYPES[dtype])
    kv = torch.randn(tokens, streams + 1, hidden, dtype=DTYPES[dtype])
    if zero_rows:
        hidden_states[0::3, 0] = 0
        kv[1::3, streams - 1] = 0
    return {
        "hidden_states": hidden_states,
        "kv": kv if kv_axes == 3 else kv.flatten(1),
        "weight_fused": reference.engram_fused_weight(**_weights(hidden, streams)),
        "eps": 1e-20,
        "clamp_value": clamp_value,
        **options,
    }


def _backward(**parameters: Any) -> Arguments:
    arguments = _forward(**parameters)
    output, *statistics = reference.engram_gate_fwd(**arguments, precision=torch.float32)
    del arguments["eps"]
    named = dict(zip(("dot", "gate_score", "rstd_x", "rstd_k"), statistics, strict=True))
    return {"grad_out": torch.randn_like(output), **arguments, **named}


def _hash(tokens: int, longest: int = 3, layers: int = 2, tables: int = 8, extreme: bool = False) -> Arguments:
    """`extreme` values are negative too, and overflow the products."""
    id_range, multiplier_range = ((-(2**31), 2**31), (-(2**63), 2**63 - 1)) if extreme else ((0, 129280), (1, 2**45))
    vocab_sizes = torch.randint(10**5, 10**7, (layers, longest - 1, tables), dtype=torch.int32)
    if extreme:
        vocab_sizes[0, 0, 0], vocab_sizes[-1, -1, -1] = 1, 2**31 - 1
    sizes = vocab_sizes.flatten(1)
    return {
        "ngram_token_ids": torch.randint(*id_range, (tokens, longest), dtype=torch.int32),
        "multipliers": torch.randint(*multiplier_range, (layers, longest)),
        "vocab_sizes": vocab_sizes,
        "offsets": sizes.cumsum(1).int() - sizes,
    }


_GATE_CHECKS = [
    everywhere(tokens=0, hidden=128),
    everywhere(tokens=1, hidden=128),
    everywhere(tokens=157, hidden=128, kv_axes=3),
    everywhere(tokens=41, hidden=576, zero_rows=True),
    everywhere(tokens=19, hidden=7168),
    everywhere(tokens=23, hidden=128, clamp_value=0.5),  # about half of the gates are clamped
    everywhere(tokens=23, hidden=128, residual=False),
    everywhere("spaced", tokens=9, hidden=128),
    everywhere("transposed", tokens=9, hidden=128),
    on_cpu(tokens=33, hidden=2 * 32 + 13, streams=3),  # whole vectors and a ragged one
    on_cpu(tokens=5, hidden=3, streams=1),
    on_cpu(tokens=70, hidden=1000, dtype="fp32", zero_rows=True),
]
_GATE_BENCHMARKS = [
    everywhere(tokens=2048, hidden=4096),
    everywhere(tokens=2048, hidden=7168),
    everywhere(tokens=1, hidden=4096),
]

OPERATORS = [
    Operator(
        engram.engram_fused_weight,
        reference.engram_fused_weight,
        _weights,
        formula=partial(reference.engram_fused_weight, precision=torch.float32),
        results=["weight_fused"],
        checks=[
            everywhere(hidden=0),
            everywhere(hidden=64),
            everywhere(hidden=7168),
            everywhere("spaced", hidden=576),
            everywhere("transposed", hidden=576),
            on_cpu(hidden=77, streams=3),
            on_cpu(hidden=1000, dtype="fp32"),
        ],
        benchmarks=[everywhere(hidden=4096)],
    ),
    Operator(
        engram.engram_gate_fwd,
        reference.engram_gate_fwd,
        _forward,
        formula=partial(reference.engram_gate_fwd, precision=torch.float32),
        results=["output", "dot", "gate_score", "rstd_x", "rstd_k"],
        tolerance=1e-8,
        streaming=True,
        checks=[*_GATE_CHECKS, everywhere(tokens=23, hidden=128, save_for_backward=False)],
        benchmarks=_GATE_BENCHMARKS,
    ),
    Operator(
        engram.engram_gate_bwd,
        reference.engram_gate_bwd,
        _backward,
        formula=partial(reference.engram_gate_bwd, precision=torch.float32),
        results=["grad_hidden_states", "grad_kv", "grad_w_partial"],
        partials=["grad_w_partial"],
        tolerance=1e-7,
        streaming=True,
        checks=_GATE_CHECKS,
        benchmarks=_GATE_BENCHMARKS,
    ),
    Operator(
        engram.engram_grad_w_reduce,
        reference.engram_grad_w_reduce,
        _reduce,
        formula=partial(reference.engram_grad_w_reduce, precision=torch.float32),
        updates=["grad_weight_hidden", "grad_weight_embed"],
        tolerance=1e-10,
        checks=[
            everywhere(partials=1, hidden=256),
            everywhere(partials=30, hidden=7168),
            everywhere("spaced", partials=3, hidden=256),
            everywhere("transposed", partials=3, hidden=256),
            on_cpu(partials=5, hidden=77, streams=3),
            on_cpu(partials=2, hidden=1000, dtype="fp32"),
        ],
        benchmarks=[everywhere(partials=30, hidden=4096)],
    ),
    Operator(
        engram.engram_hash,
        reference.engram_hash,
        _hash,
        results=["indices"],
        dtype="int32",
        checks=[
            everywhere(tokens=0),
            everywhere(tokens=1),
            everywhere(tokens=1001),
            everywhere(tokens=130, extreme=True),
            everywhere("spaced", tokens=9),
            everywhere("transposed", tokens=9),
            everywhere(tokens=70, longest=2, layers=1, tables=1),
            everywhere(tokens=77, longest=4, layers=3, tables=5, extreme=True),
        ],
        benchmarks=[everywhere(tokens=8001)],
    ),
]
