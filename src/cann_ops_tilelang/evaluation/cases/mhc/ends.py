"""The cases of the entry and the head."""

from functools import partial

import torch

from cann_ops_tilelang import mhc
from cann_ops_tilelang.evaluation.case import DTYPES, Arguments, Operator, everywhere, on_cpu
from cann_ops_tilelang.mhc import reference


def _expand_forward(tokens: int, hidden: int, streams: int = 4, dtype: str = "bf16") -> Arguments:
    x = torch.randn(tokens, hidden, dtype=DTYPES[dtype])
    return {"x": x, "output": x.new_zeros(tokens, streams, hidden)}


def _expand_backward(tokens: int, hidden: int, streams: int = 4, dtype: str = "bf16") -> Arguments:
    output_grad = torch.randn(tokens, streams, hidden, dtype=DTYPES[dtype])
    return {"output_grad": output_grad, "x_grad": output_grad.new_zeros(tokens, hidden)}


def _head(tokens: int, streams: int, spread: float) -> Arguments:
    input_mix = spread * torch.randn(tokens, streams)
    return {"input_mix": input_mix, "mhc_scale": torch.rand(1) + 0.5, "mhc_base": torch.randn(streams)}


def _head_forward(tokens: int, streams: int = 4, spread: float = 1) -> Arguments:
    return {**_head(tokens, streams, spread), "output_mix": torch.zeros(tokens, streams), "mhc_pre_eps": 1e-2}


def _head_backward(tokens: int, streams: int = 4, spread: float = 1, partials: int = 1) -> Arguments:
    return {
        "output_mix_grad": torch.randn(tokens, streams),
        **_head(tokens, streams, spread),
        "input_mix_grad": torch.zeros(tokens, streams),
        "mhc_scale_grad_partial": torch.zeros(partials, 1),
        "mhc_base_grad_partial": torch.zeros(partials, streams),
        "num_vec_cores": partials,
    }


_EXPAND_CHECKS = [
    everywhere(tokens=0, hidden=128),
    everywhere(tokens=1, hidden=128),
    everywhere(tokens=129, hidden=1280),
    everywhere(tokens=19, hidden=7168, streams=8),
    everywhere("spaced", tokens=9, hidden=128),
    everywhere("transposed", tokens=9, hidden=128),
    on_cpu(tokens=33, hidden=77, streams=1),
    on_cpu(tokens=70, hidden=1001, streams=3, dtype="fp32"),
]
_EXPAND_BENCHMARKS = [everywhere(tokens=2048, hidden=4096), everywhere(tokens=4096, hidden=7168)]

_HEAD_CHECKS = [
    everywhere(tokens=0),
    everywhere(tokens=1),
    everywhere(tokens=7),
    everywhere(tokens=20001),
    everywhere(tokens=513, spread=60),  # the sigmoid saturates, and a naive exponential overflows
    everywhere("spaced", tokens=65),
    everywhere("transposed", tokens=65),
    on_cpu(tokens=1001, streams=3),
]

OPERATORS = [
    Operator(
        mhc.expand_to_mhc_forward,
        reference.expand_to_mhc_forward,
        _expand_forward,
        writes=["output"],
        streaming=True,
        checks=_EXPAND_CHECKS,
        benchmarks=_EXPAND_BENCHMARKS,
    ),
    Operator(
        mhc.expand_to_mhc_backward,
        reference.expand_to_mhc_backward,
        _expand_backward,
        writes=["x_grad"],
        streaming=True,
        checks=_EXPAND_CHECKS,
        benchmarks=_EXPAND_BENCHMARKS,
    ),
    Operator(
        mhc.mhc_head_compute_mix_forward,
        reference.mhc_head_compute_mix_forward,
        _head_forward,
        formula=partial(reference.mhc_head_compute_mix_forward, precision=torch.float32),
        writes=["output_mix"],
        tolerance=1e-8,
        dtype="fp32",
        checks=_HEAD_CHECKS,
        benchmarks=[everywhere(tokens=8192)],
    ),
    Operator(
        mhc.mhc_head_compute_mix_backward,
        reference.mhc_head_compute_mix_backward,
        _head_backward,
        formula=partial(reference.mhc_head_compute_mix_backward, precision=torch.float32),
        writes=["input_mix_grad", "mhc_scale_grad_partial", "mhc_base_grad_partial"],
        partials=["mhc_scale_grad_partial", "mhc_base_grad_partial"],
        tolerance=1e-7,
        dtype="fp32",
        checks=[*_HEAD_CHECKS, *(everywhere(tokens=tokens, partials=16) for tokens in (0, 3, 20001))],
        benchmarks=[everywhere(tokens=8192, partials=4)],
    ),
]
