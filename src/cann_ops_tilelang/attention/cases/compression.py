"""The cases of the compression."""

from functools import partial
from typing import Any

import torch

from cann_ops_tilelang.attention import reference
from cann_ops_tilelang.attention.compression import compress_backward, compress_forward
from cann_ops_tilelang.evaluation.case import DTYPES, Arguments, Operator, everywhere, grid, smoke


def _forward(
    tokens: int, batch: int = 1, width: int = 77, size: int = 4, overlap: bool = True, dtype: str = "fp32"
) -> Arguments:
    """Each further sequence has more padding, so that its last groups are short or empty."""
    groups, columns = -(-tokens // size), width * (1 + overlap)
    members = torch.full((batch, groups * size), -1)
    for sequence, row in enumerate(members):
        real = (torch.rand(tokens) >= sequence / batch).nonzero()[:, 0]
        row[: len(real)] = real
    values, gates = (torch.randn(batch, tokens, columns, dtype=DTYPES[dtype]) for _ in "vg")
    bias = torch.randn(size, columns)
    return {
        "values": values,
        "gates": gates * 3,
        "bias": bias,
        "members": members.view(batch, groups, size),
        "overlap": overlap,
    }


def _backward(**parameters: Any) -> Arguments:
    arguments = _forward(**parameters)
    return {"grad_entries": torch.randn_like(reference.compress_forward(**arguments)), **arguments}


_operator = partial(
    Operator,
    checks=[
        everywhere(tokens=0),
        smoke(everywhere(tokens=37, batch=3, width=76)),
        everywhere(tokens=37, batch=3),
        everywhere(tokens=1, width=1, size=1),
        everywhere("spaced", tokens=300, batch=2, width=128, size=128, overlap=False),
        everywhere(tokens=30, batch=2, width=600, size=11),  # tiles of columns and of places, both ragged
        everywhere("transposed", tokens=37, batch=2, dtype="bf16"),
    ],
    benchmarks=[everywhere(tokens=2048, width=512), everywhere(tokens=2048, width=512, size=128, overlap=False)],
    warmup=lambda model: grid(tokens=[3], width=[128], dtype=model.activations),
    tolerance=1e-8,
    dtype="fp32",
)

OPERATORS = [
    _operator(
        compress_forward,
        reference.compress_forward,
        _forward,
        formula=partial(reference.compress_forward, precision=torch.float32),
        results=["entries"],
        differentiable=["values", "gates", "bias"],
    ),
    _operator(
        compress_backward,
        reference.compress_backward,
        _backward,
        formula=partial(reference.compress_backward, precision=torch.float32),
        results=["grad_values", "grad_gates", "grad_bias"],
        backward_of=compress_forward,
    ),
]
