"""The cases of the cross entropy."""

import math
from functools import partial

import torch

from cann_ops_tilelang.evaluation.case import DTYPES, FEW_TOKENS, Arguments, Operator, everywhere, grid, smoke
from cann_ops_tilelang.loss import reference
from cann_ops_tilelang.loss.cross_entropy import cross_entropy_forward


def _cross_entropy(
    tokens: int,
    vocabulary: int,
    dtype: str = "bf16",
    reduction: str = "none",
    ignore_index: int | None = None,
    fill: str = "normal",
) -> Arguments:
    """With an `ignore_index`, every third row has it. `"masked"` logits are far from zero, and mostly -inf."""
    logits, targets = torch.randn(tokens, vocabulary).mul_(3), torch.randint(vocabulary, (tokens,))
    if fill == "masked":
        is_masked = (torch.rand(tokens, vocabulary) < 0.8).scatter_(1, targets[:, None], False)
        logits = logits.add_(torch.randn(tokens, 1) * 1e4).masked_fill_(is_masked, -math.inf)
    arguments = {"logits": logits.to(DTYPES[dtype]), "targets": targets, "reduction": reduction}
    if ignore_index is not None:
        targets[1::3] = arguments["ignore_index"] = ignore_index
    return arguments


OPERATORS = [
    Operator(
        cross_entropy_forward,
        reference.cross_entropy_forward,
        _cross_entropy,
        formula=partial(reference.cross_entropy_forward, precision=torch.float32),
        results=["loss"],
        differentiable=["logits"],
        free={"logits": ["last size"]},
        tolerance=1e-8,
        scratch=lambda arguments: 8 * len(arguments["targets"]),
        checks=[
            smoke(everywhere(tokens=0, vocabulary=1000)),
            smoke(everywhere(tokens=77, vocabulary=1000, ignore_index=-100)),
            smoke(everywhere(tokens=3, vocabulary=50257, reduction="mean", ignore_index=0)),  # several pieces, ragged
            everywhere(tokens=0, vocabulary=1000, reduction="mean"),
            everywhere(tokens=5, vocabulary=1),
            everywhere("spaced", tokens=9, vocabulary=1001, reduction="sum"),
            everywhere("transposed", tokens=9, vocabulary=1000),
            everywhere(tokens=1, vocabulary=129280, fill="masked"),
            everywhere(tokens=9, vocabulary=2051, fill="masked", dtype="fp32"),
        ],
        benchmarks=[
            everywhere(tokens=2048, vocabulary=32000),
            everywhere(tokens=512, vocabulary=129280),
            everywhere(tokens=2048, vocabulary=32000, dtype="fp32"),
        ],
        # `nn.linear_cross_entropy` may have fp32 logits, whatever the model's dtype.
        warmup=lambda model: grid(tokens=FEW_TOKENS, vocabulary=[1000], dtype=sorted({*model.dtypes, "fp32"})),
    )
]
