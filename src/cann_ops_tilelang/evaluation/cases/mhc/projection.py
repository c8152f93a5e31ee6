"""The cases of the projection onto the logits."""

from functools import partial

import torch

from cann_ops_tilelang import mhc
from cann_ops_tilelang.evaluation.case import DTYPES, Arguments, Operator, everywhere, on_cpu
from cann_ops_tilelang.mhc import reference

_RMS_WIDTH = 16384


def _merge_forward(width: int, logits: int = 24) -> Arguments:
    return {"fn": torch.randn(logits, width), "normw": torch.randn(width), "out_fn": torch.zeros(logits, width)}


def _merge_backward(width: int, logits: int = 24) -> Arguments:
    shapes = {"fn": (logits, width), "normw": (width,), "out_fn_grad": (logits, width)}
    shapes |= {"fn_grad": (logits, width), "normw_grad": (width,)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def _operands(tokens: int, width: int, logits: int, dtype: str) -> Arguments:
    return {"x": torch.randn(tokens, width, dtype=DTYPES[dtype]), "fn": torch.randn(logits, width) / width**0.5}


def _project_forward(tokens: int, width: int, logits: int = 24, dtype: str = "bf16") -> Arguments:
    results = {"out_mul_splitted": torch.zeros(1, tokens, 1, logits), "sqrsum_splitted": torch.zeros(1, tokens, 1)}
    return _operands(tokens, width, logits, dtype) | results


def _project_backward(tokens: int, width: int, logits: int = 24, dtype: str = "bf16") -> Arguments:
    """The three terms of `x_grad` are of one size, so that none can go missing unseen."""
    return {
        "out_mul_grad": torch.randn(tokens, 1, logits) * (width / logits) ** 0.5,
        "sqrsum_grad": torch.randn(tokens, 1),
        **_operands(tokens, width, logits, dtype),
        "x_grad": torch.randn(tokens, width, dtype=DTYPES[dtype]),
        "fn_grad": torch.zeros(logits, width),
    }


def _rmsnorm_forward(tokens: int, logits: int = 24, splits: int = 1, rms_eps: float = 1e-6) -> Arguments:
    return {
        "out_mul_splitted": torch.randn(splits, tokens, 1, logits),
        "sqrsum_splitted": (torch.rand(splits, tokens, 1) + 0.1) * _RMS_WIDTH,
        "out_mul": torch.zeros(tokens, 1, logits),
        "sqrsum": torch.zeros(tokens, 1),
        "out": torch.zeros(tokens, logits),
        "rms_group_size": _RMS_WIDTH,
        "rms_eps": rms_eps,
        "n_splits": splits,
    }


def _rmsnorm_backward(tokens: int, logits: int = 24, rms_eps: float = 1e-6) -> Arguments:
    return {
        "out_grad": torch.randn(tokens, logits),
        "out_mul": torch.randn(tokens, 1, logits),
        "sqrsum": (torch.rand(tokens, 1) + 0.1) * _RMS_WIDTH,
        "out_mul_grad": torch.zeros(tokens, 1, logits),
        "sqrsum_grad": torch.zeros(tokens, 1),
        "rms_group_size": _RMS_WIDTH,
        "rms_eps": rms_eps,
    }


_MERGE_CHECKS = [
    everywhere(width=256),
    everywhere(width=28672),
    everywhere("spaced", width=768),
    everywhere("transposed", width=256),
    everywhere(width=512, logits=4),
    on_cpu(width=2125, logits=15),
]
_PROJECT_CHECKS = [
    everywhere(tokens=0, width=256),
    everywhere(tokens=1, width=256),
    everywhere(tokens=157, width=2304),
    everywhere("spaced", tokens=9, width=256),
    everywhere("transposed", tokens=9, width=256),
    everywhere(tokens=19, width=28672),
    everywhere(tokens=33, width=512, logits=4),  # the head's
    on_cpu(tokens=5, width=3, logits=3),
    on_cpu(tokens=70, width=1101, logits=35, dtype="fp32"),
]
_PROJECT_BENCHMARKS = [
    everywhere(tokens=2048, width=16384),
    everywhere(tokens=2048, width=28672),
    everywhere(tokens=1, width=16384),
]
_RMSNORM_CHECKS = [
    everywhere(tokens=0),
    everywhere(tokens=1),
    everywhere(tokens=5001, rms_eps=0.5),
    everywhere("spaced", tokens=65),
    everywhere("transposed", tokens=65),
    everywhere(tokens=65, logits=4),
]

OPERATORS = [
    Operator(
        mhc.mhc_fn_normw_merge_forward,
        reference.mhc_fn_normw_merge_forward,
        _merge_forward,
        writes=["out_fn"],
        dtype="fp32",
        checks=_MERGE_CHECKS,
        benchmarks=[everywhere(width=16384)],
    ),
    Operator(
        mhc.mhc_fn_normw_merge_backward,
        reference.mhc_fn_normw_merge_backward,
        _merge_backward,
        formula=partial(reference.mhc_fn_normw_merge_backward, precision=torch.float32),
        updates=["fn_grad", "normw_grad"],
        tolerance=1e-8,
        dtype="fp32",
        checks=_MERGE_CHECKS,
        benchmarks=[everywhere(width=16384)],
    ),
    Operator(
        mhc.mhc_gemm_with_sqrsum_forward,
        reference.mhc_gemm_with_sqrsum_forward,
        _project_forward,
        formula=partial(reference.mhc_gemm_with_sqrsum_forward, precision=torch.float32),
        writes=["out_mul_splitted", "sqrsum_splitted"],
        tolerance=1e-8,
        multiplies=True,
        checks=_PROJECT_CHECKS,
        benchmarks=_PROJECT_BENCHMARKS,
    ),
    Operator(
        mhc.mhc_gemm_with_sqrsum_backward,
        reference.mhc_gemm_with_sqrsum_backward,
        _project_backward,
        formula=partial(reference.mhc_gemm_with_sqrsum_backward, precision=torch.float32),
        writes=["fn_grad"],
        updates=["x_grad"],
        tolerance=1e-7,
        multiplies=True,
        checks=_PROJECT_CHECKS,
        benchmarks=_PROJECT_BENCHMARKS,
    ),
    Operator(
        mhc.mhc_reduce_partials_and_rmsnorm_forward,
        reference.mhc_reduce_partials_and_rmsnorm_forward,
        _rmsnorm_forward,
        formula=partial(reference.mhc_reduce_partials_and_rmsnorm_forward, precision=torch.float32),
        writes=["out_mul", "sqrsum", "out"],
        tolerance=1e-8,
        dtype="fp32",
        checks=[*_RMSNORM_CHECKS, everywhere(tokens=130, splits=3), on_cpu(tokens=301, logits=35, splits=2)],
        benchmarks=[everywhere(tokens=8192)],
    ),
    Operator(
        mhc.mhc_reduce_partials_and_rmsnorm_backward,
        reference.mhc_reduce_partials_and_rmsnorm_backward,
        _rmsnorm_backward,
        formula=partial(reference.mhc_reduce_partials_and_rmsnorm_backward, precision=torch.float32),
        writes=["out_mul_grad", "sqrsum_grad"],
        tolerance=1e-7,
        dtype="fp32",
        checks=[*_RMSNORM_CHECKS, on_cpu(tokens=301, logits=35)],
        benchmarks=[everywhere(tokens=8192)],
    ),
]
