"""The arguments that all four SwiGLU operators share."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.runtime import Call, check, experts

FORMATS = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Rows(NamedTuple):
    """Which rows are real, and what each one's weight and clamp are, as the kernels take that."""

    psum_num_tokens_per_expert: Tensor | None
    alignment: int
    topk_weights: Tensor | None
    routed_scaling_factor: float
    clamp_value: float

    @property
    def experts(self) -> int:
        """Zero if every row is real."""
        return 0 if self.psum_num_tokens_per_expert is None else len(self.psum_num_tokens_per_expert)


def checked(
    call: Call,
    count: int,
    psum_num_tokens_per_expert: Tensor | None,
    alignment: int,
    topk_weights: Tensor | None,
    routed_scaling_factor: float | None,
    clamp_value: float | None,
) -> Rows:
    """Check the arguments for this many rows."""
    if topk_weights is not None:
        check.tensor("topk_weights", topk_weights, check.FP32, (count,))
    if routed_scaling_factor is not None:
        check.finite("routed_scaling_factor", routed_scaling_factor)
        if topk_weights is None:
            raise ValueError("routed_scaling_factor multiplies topk_weights, so it needs them")
    if clamp_value is not None:
        check.positive("clamp_value", clamp_value)
    check.count("alignment", alignment)
    if psum_num_tokens_per_expert is not None:
        experts.require_layout(call, psum_num_tokens_per_expert, count, alignment)
    factor = 1.0 if routed_scaling_factor is None else routed_scaling_factor
    clamp = math.inf if clamp_value is None else clamp_value
    return Rows(psum_num_tokens_per_expert, alignment, topk_weights, factor, clamp)


def halves(name: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """Require an even width, and return the shape of one half."""
    if shape[1] % 2:
        raise ValueError(f"{name} must have an even width, the gate and then the value, got shape {tuple(shape)}")
    return shape[0], shape[1] // 2


def float_format(fmt: str) -> torch.dtype:
    """Return the dtype of a result that is not quantized."""
    check.one_of("fmt", fmt, FORMATS)
    return FORMATS[fmt]


def without_batches(x: Any) -> Any:
    """Make `(batch, tokens, width)` a matrix. Anything else is left to the operator's checks."""
    return x.flatten(0, 1) if isinstance(x, Tensor) and x.ndim == 3 else x
