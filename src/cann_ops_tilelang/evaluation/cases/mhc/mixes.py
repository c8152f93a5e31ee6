"""The cases of the steps from logits to mixes."""

from functools import partial
from typing import Any

import torch

from cann_ops_tilelang import mhc
from cann_ops_tilelang.evaluation.case import Arguments, Operator, everywhere, on_cpu
from cann_ops_tilelang.mhc import reference
from cann_ops_tilelang.mhc.pre_split_mixes import logit_count

_MIXES = ("pre_layer_mix", "post_layer_mix", "comb_res_mix")


def _split_forward(tokens: int, streams: int = 4, spread: float = 1, post_mult: float = 2.0) -> Arguments:
    return {
        "input_mixes": spread * torch.randn(tokens, logit_count(streams)),
        "mhc_scale": torch.rand(3) + 0.5,
        "mhc_base": torch.randn(logit_count(streams)),
        **{name: torch.zeros(tokens, size) for name, size in zip(_MIXES, (streams, streams, streams**2), strict=True)},
        "mhc_post_mult_value": post_mult,
        "mhc_pre_eps": 1e-2,
    }


def _split_backward(**parameters: Any) -> Arguments:
    arguments = _split_forward(**parameters)
    reference.mhc_pre_split_mixes_forward(**arguments)
    arguments |= {f"{name}_grad": torch.randn_like(arguments[name]) for name in _MIXES}
    arguments |= {
        f"{name}_grad": torch.zeros_like(arguments[name]) for name in ("input_mixes", "mhc_scale", "mhc_base")
    }
    del arguments["mhc_base"], arguments["comb_res_mix"]
    return arguments


def _sinkhorn_forward(
    tokens: int, streams: int = 4, repeat: int = 10, eps: float = 1e-6, spread: float = 1, shift: float = 0
) -> Arguments:
    logits = spread * torch.randn(tokens, streams, streams) + shift
    return {"comb_res_mix": logits, "comb_res_mix_out": torch.zeros_like(logits), "repeat": repeat, "eps": eps}


def _sinkhorn_backward(**parameters: Any) -> Arguments:
    logits, zeros, repeat, eps = _sinkhorn_forward(**parameters).values()
    return {"grad_output": torch.randn_like(logits), "x": logits, "grad_input": zeros, "repeat": repeat, "eps": eps}


_SPLIT_CHECKS = [
    everywhere(tokens=0),
    everywhere(tokens=1),
    everywhere(tokens=20001),
    everywhere(tokens=513, spread=60, post_mult=-0.5),  # the sigmoids saturate
    everywhere("spaced", tokens=65),
    everywhere("transposed", tokens=65),
    everywhere(tokens=130, streams=2),
    on_cpu(tokens=33, streams=1),
    on_cpu(tokens=1001, streams=5),
]
_SINKHORN_CHECKS = [
    everywhere(tokens=0),
    everywhere(tokens=1),
    everywhere(tokens=1001, eps=1e-2),
    everywhere(tokens=65, shift=100),  # a naive softmax overflows
    everywhere(tokens=65, shift=-100, eps=0),
    everywhere(tokens=130, spread=8, repeat=20),
    everywhere(tokens=65, repeat=1),
    everywhere("spaced", tokens=65),
    everywhere("transposed", tokens=65),
    everywhere(tokens=130, streams=2),
    on_cpu(tokens=77, streams=5, repeat=3),
]
_BENCHMARKS = [everywhere(tokens=8192)]

OPERATORS = [
    Operator(
        mhc.mhc_pre_split_mixes_forward,
        reference.mhc_pre_split_mixes_forward,
        _split_forward,
        formula=partial(reference.mhc_pre_split_mixes_forward, precision=torch.float32),
        writes=_MIXES,
        tolerance=1e-8,
        dtype="fp32",
        checks=_SPLIT_CHECKS,
        benchmarks=_BENCHMARKS,
    ),
    Operator(
        mhc.mhc_pre_split_mixes_backward,
        reference.mhc_pre_split_mixes_backward,
        _split_backward,
        formula=partial(reference.mhc_pre_split_mixes_backward, precision=torch.float32),
        writes=["input_mixes_grad", "mhc_scale_grad", "mhc_base_grad"],
        tolerance=1e-7,
        dtype="fp32",
        checks=_SPLIT_CHECKS,
        benchmarks=_BENCHMARKS,
    ),
    Operator(
        mhc.mhc_sinkhorn_forward,
        reference.mhc_sinkhorn_forward,
        _sinkhorn_forward,
        formula=partial(reference.mhc_sinkhorn_forward, precision=torch.float32),
        writes=["comb_res_mix_out"],
        tolerance=1e-8,
        dtype="fp32",
        checks=_SINKHORN_CHECKS,
        benchmarks=_BENCHMARKS,
    ),
    Operator(
        mhc.mhc_sinkhorn_backward,
        reference.mhc_sinkhorn_backward,
        _sinkhorn_backward,
        formula=partial(reference.mhc_sinkhorn_backward, precision=torch.float32),
        writes=["grad_input"],
        tolerance=1e-7,
        dtype="fp32",
        checks=_SINKHORN_CHECKS,
        benchmarks=_BENCHMARKS,
    ),
]
