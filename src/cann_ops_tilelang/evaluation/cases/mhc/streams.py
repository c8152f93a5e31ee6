"""The cases of the operators that mix the streams themselves."""

from functools import partial
from typing import Any

import torch

from cann_ops_tilelang import mhc
from cann_ops_tilelang.evaluation.case import DTYPES, Arguments, Operator, everywhere, on_cpu
from cann_ops_tilelang.mhc import reference
from cann_ops_tilelang.mhc.pre_split_mixes import logit_count


def _apply_forward(tokens: int, hidden: int, streams: int = 4, dtype: str = "bf16") -> Arguments:
    x = torch.randn(tokens, streams, hidden, dtype=DTYPES[dtype])
    return {"x": x, "mix": torch.rand(tokens, streams), "o": x.new_zeros(tokens, hidden)}


def _apply_backward(**parameters: Any) -> Arguments:
    x, mix, o = _apply_forward(**parameters).values()
    return {"o_grad": torch.randn_like(o), "x": x, "mix": mix, "x_grad": torch.randn_like(x)}


def _post_forward(tokens: int, hidden: int, streams: int = 4, dtype: str = "bf16", batch: int = 1) -> Arguments:
    return {
        "x": torch.randn(batch, tokens, hidden, dtype=DTYPES[dtype]),
        "residual": torch.randn(batch, tokens, streams, hidden, dtype=DTYPES[dtype]),
        "post_layer_mix": 2 * torch.rand(batch, tokens, streams, 1),
        "comb_res_mix": torch.randn(batch, tokens, streams, streams).softmax(-2),  # far from symmetric
    }


def _post_backward(**parameters: Any) -> Arguments:
    arguments = _post_forward(**parameters)
    return arguments | {"d_o": torch.randn_like(arguments["residual"])}


def _big_fuse(tokens: int, hidden: int, streams: int = 4, dtype: str = "bf16", repeat: int = 10) -> Arguments:
    residual = torch.randn(tokens, streams, hidden, dtype=DTYPES[dtype])
    return {
        "gemm_out_mul": torch.randn(1, tokens, logit_count(streams)),
        "gemm_out_sqrsum": (torch.rand(1, tokens) + 0.1) * streams * hidden,
        "mhc_scale": torch.rand(3) + 0.5,
        "mhc_base": torch.randn(logit_count(streams)),
        "residual": residual,
        "post_mix": torch.zeros(tokens, streams),
        "comb_mix": torch.zeros(tokens, streams**2),
        "layer_input": residual.new_zeros(tokens, hidden),
        # Large and distinct, so that one cannot stand in for another.
        "rms_eps": 0.1,
        "mhc_pre_eps": 0.03,
        "mhc_sinkhorn_eps": 0.01,
        "mhc_post_mult_value": 2.0,
        "sinkhorn_repeat": repeat,
    }


def _recompute(
    tokens: int, hidden: int, streams: int = 4, dtype: str = "bf16", layers: int = 3, outputs: int | None = None
) -> Arguments:
    residual, outputs = (
        torch.randn(tokens, streams, hidden, dtype=DTYPES[dtype]),
        layers if outputs is None else outputs,
    )
    return {
        "initial_residual": residual,
        "pre_mix_list": [torch.rand(tokens, streams, 1) for _ in range(layers)],
        "layer_output_list": [torch.randn(tokens, hidden, dtype=residual.dtype) for _ in range(outputs)],
        "post_mix_list": [2 * torch.rand(tokens, streams, 1) for _ in range(outputs)],
        "comb_mix_list": [torch.randn(tokens, streams, streams).softmax(-2) for _ in range(outputs)],
        "layer_input_list": [residual.new_zeros(tokens, hidden) for _ in range(layers)],
        "residual_list": [torch.zeros_like(residual) for _ in range(outputs)],
    }


_PORTABLE = [
    everywhere(tokens=0, hidden=1280),
    everywhere(tokens=1, hidden=1280),
    everywhere(tokens=157, hidden=192),
    everywhere("spaced", tokens=9, hidden=576),
    everywhere("transposed", tokens=9, hidden=576),
    everywhere(tokens=19, hidden=7168),
    everywhere(tokens=37, hidden=192, streams=2),
]
_RAGGED = [
    on_cpu(tokens=33, hidden=77, streams=1),
    on_cpu(tokens=70, hidden=1101, streams=3, dtype="fp32"),
]
_ANY_STREAMS = [*_PORTABLE, everywhere(tokens=11, hidden=2560, streams=8)]
_POST_CHECKS = [*_ANY_STREAMS, *(everywhere(batch=batch, tokens=5, hidden=192) for batch in (0, 3)), *_RAGGED]
_BENCHMARKS = [
    everywhere(tokens=2048, hidden=4096),
    everywhere(tokens=2048, hidden=7168),
    everywhere(tokens=1, hidden=4096),
]

OPERATORS = [
    Operator(
        mhc.mhc_pre_apply_mix_forward,
        reference.mhc_pre_apply_mix_forward,
        _apply_forward,
        formula=partial(reference.mhc_pre_apply_mix_forward, precision=torch.float32),
        writes=["o"],
        tolerance=1e-8,
        streaming=True,
        checks=[*_ANY_STREAMS, *_RAGGED],
        benchmarks=_BENCHMARKS,
    ),
    Operator(
        mhc.mhc_pre_apply_mix_backward,
        reference.mhc_pre_apply_mix_backward,
        _apply_backward,
        formula=partial(reference.mhc_pre_apply_mix_backward, precision=torch.float32),
        results=["mix_grad"],
        updates=["x_grad"],
        tolerance=1e-7,
        streaming=True,
        checks=[*_ANY_STREAMS, *_RAGGED],
        benchmarks=_BENCHMARKS,
    ),
    Operator(
        mhc.mhc_post_forward,
        reference.mhc_post_forward,
        _post_forward,
        formula=partial(reference.mhc_post_forward, precision=torch.float32),
        results=["out"],
        tolerance=1e-8,
        streaming=True,
        checks=_POST_CHECKS,
        benchmarks=_BENCHMARKS,
    ),
    Operator(
        mhc.mhc_post_backward,
        reference.mhc_post_backward,
        _post_backward,
        formula=partial(reference.mhc_post_backward, precision=torch.float32),
        results=["grad_x", "grad_residual", "grad_post_layer_mix", "grad_comb_res_mix"],
        tolerance=1e-7,
        streaming=True,
        checks=_POST_CHECKS,
        benchmarks=_BENCHMARKS,
    ),
    Operator(
        mhc.mhc_pre_big_fuse,
        reference.mhc_pre_big_fuse,
        _big_fuse,
        formula=partial(reference.mhc_pre_big_fuse, precision=torch.float32),
        writes=["post_mix", "comb_mix", "layer_input"],
        tolerance=1e-8,
        streaming=True,
        checks=[*_PORTABLE, *(everywhere(tokens=70, hidden=192, repeat=repeat) for repeat in (1, 20)), *_RAGGED],
        benchmarks=_BENCHMARKS,
    ),
    Operator(
        mhc.mhc_multilayer_recompute,
        reference.mhc_multilayer_recompute,
        _recompute,
        formula=partial(reference.mhc_multilayer_recompute, precision=torch.float32),
        writes=["layer_input_list", "residual_list"],
        tolerance=1e-8,
        streaming=True,
        checks=[
            *_ANY_STREAMS,
            everywhere(tokens=23, hidden=1280, layers=10, outputs=9),
            everywhere(tokens=23, hidden=192, layers=1, outputs=0),
            *_RAGGED,
        ],
        benchmarks=[
            everywhere(tokens=2048, hidden=4096, layers=2),
            everywhere(tokens=2048, hidden=4096, layers=10, outputs=9),
        ],
    ),
]
