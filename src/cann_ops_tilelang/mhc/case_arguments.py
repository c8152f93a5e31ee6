"""The arguments of the mHC operators' cases, from each variant's parameters."""

from typing import Any

import torch

from cann_ops_tilelang.evaluation.case import DTYPES, Arguments
from cann_ops_tilelang.mhc import reference
from cann_ops_tilelang.mhc.logits import logit_count

MIXES = ("pre_layer_mix", "post_layer_mix", "comb_res_mix")

_RMS_WIDTH = 16384


def expand_forward(tokens: int, hidden: int, streams: int = 4, dtype: str = "bf16") -> Arguments:
    x = torch.randn(tokens, hidden, dtype=DTYPES[dtype])
    return {"x": x, "output": x.new_zeros(tokens, streams, hidden)}


def expand_backward(tokens: int, hidden: int, streams: int = 4, dtype: str = "bf16") -> Arguments:
    output_grad = torch.randn(tokens, streams, hidden, dtype=DTYPES[dtype])
    return {"output_grad": output_grad, "x_grad": output_grad.new_zeros(tokens, hidden)}


def _head(tokens: int, streams: int, spread: float) -> Arguments:
    input_mix = spread * torch.randn(tokens, streams)
    return {"input_mix": input_mix, "mhc_scale": torch.rand(1) + 0.5, "mhc_base": torch.randn(streams)}


def head_forward(tokens: int, streams: int = 4, spread: float = 1) -> Arguments:
    return {**_head(tokens, streams, spread), "output_mix": torch.zeros(tokens, streams), "mhc_pre_eps": 1e-2}


def head_backward(tokens: int, streams: int = 4, spread: float = 1, partials: int = 1) -> Arguments:
    return {
        "output_mix_grad": torch.randn(tokens, streams),
        **_head(tokens, streams, spread),
        "input_mix_grad": torch.zeros(tokens, streams),
        "mhc_scale_grad_partial": torch.zeros(partials, 1),
        "mhc_base_grad_partial": torch.zeros(partials, streams),
        "num_vec_cores": partials,
    }


def merge_forward(width: int, logits: int = 24) -> Arguments:
    return {"fn": torch.randn(logits, width), "normw": torch.randn(width), "out_fn": torch.zeros(logits, width)}


def merge_backward(width: int, logits: int = 24) -> Arguments:
    shapes = {"fn": (logits, width), "normw": (width,), "out_fn_grad": (logits, width)}
    shapes |= {"fn_grad": (logits, width), "normw_grad": (width,)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def _operands(tokens: int, width: int, logits: int, dtype: str) -> Arguments:
    return {"x": torch.randn(tokens, width, dtype=DTYPES[dtype]), "fn": torch.randn(logits, width) / width**0.5}


def project_forward(tokens: int, width: int, logits: int = 24, dtype: str = "bf16") -> Arguments:
    results = {"out_mul_splitted": torch.zeros(1, tokens, 1, logits), "sqrsum_splitted": torch.zeros(1, tokens, 1)}
    return _operands(tokens, width, logits, dtype) | results


def project_backward(tokens: int, width: int, logits: int = 24, dtype: str = "bf16") -> Arguments:
    """The three terms of `x_grad` are of one size, so that none can go missing unseen."""
    return {
        "out_mul_grad": torch.randn(tokens, 1, logits) * (width / logits) ** 0.5,
        "sqrsum_grad": torch.randn(tokens, 1),
        **_operands(tokens, width, logits, dtype),
        "x_grad": torch.randn(tokens, width, dtype=DTYPES[dtype]),
        "fn_grad": torch.zeros(logits, width),
    }


def rmsnorm_forward(tokens: int, logits: int = 24, splits: int = 1, rms_eps: float = 1e-6) -> Arguments:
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


def rmsnorm_backward(tokens: int, logits: int = 24, rms_eps: float = 1e-6) -> Arguments:
    return {
        "out_grad": torch.randn(tokens, logits),
        "out_mul": torch.randn(tokens, 1, logits),
        "sqrsum": (torch.rand(tokens, 1) + 0.1) * _RMS_WIDTH,
        "out_mul_grad": torch.zeros(tokens, 1, logits),
        "sqrsum_grad": torch.zeros(tokens, 1),
        "rms_group_size": _RMS_WIDTH,
        "rms_eps": rms_eps,
    }


def split_forward(tokens: int, streams: int = 4, spread: float = 1, post_mult: float = 2.0) -> Arguments:
    return {
        "input_mixes": spread * torch.randn(tokens, logit_count(streams)),
        "mhc_scale": torch.rand(3) + 0.5,
        "mhc_base": torch.randn(logit_count(streams)),
        **{name: torch.zeros(tokens, size) for name, size in zip(MIXES, (streams, streams, streams**2), strict=True)},
        "mhc_post_mult_value": post_mult,
        "mhc_pre_eps": 1e-2,
    }


def split_backward(**parameters: Any) -> Arguments:
    arguments = split_forward(**parameters)
    reference.mhc_pre_split_mixes_forward(**arguments)
    arguments |= {f"{name}_grad": torch.randn_like(arguments[name]) for name in MIXES}
    arguments |= {
        f"{name}_grad": torch.zeros_like(arguments[name]) for name in ("input_mixes", "mhc_scale", "mhc_base")
    }
    del arguments["mhc_base"], arguments["comb_res_mix"]
    return arguments


def sinkhorn_forward(
    tokens: int, streams: int = 4, repeat: int = 10, eps: float = 1e-6, spread: float = 1, shift: float = 0
) -> Arguments:
    logits = spread * torch.randn(tokens, streams, streams) + shift
    return {"comb_res_mix": logits, "comb_res_mix_out": torch.zeros_like(logits), "repeat": repeat, "eps": eps}


def sinkhorn_backward(**parameters: Any) -> Arguments:
    logits, zeros, repeat, eps = sinkhorn_forward(**parameters).values()
    return {"grad_output": torch.randn_like(logits), "x": logits, "grad_input": zeros, "repeat": repeat, "eps": eps}


def apply_forward(tokens: int, hidden: int, streams: int = 4, dtype: str = "bf16") -> Arguments:
    x = torch.randn(tokens, streams, hidden, dtype=DTYPES[dtype])
    return {"x": x, "mix": torch.rand(tokens, streams), "o": x.new_zeros(tokens, hidden)}


def apply_backward(**parameters: Any) -> Arguments:
    x, mix, o = apply_forward(**parameters).values()
    return {"o_grad": torch.randn_like(o), "x": x, "mix": mix, "x_grad": torch.randn_like(x)}


def post_forward(tokens: int, hidden: int, streams: int = 4, dtype: str = "bf16", batch: int = 1) -> Arguments:
    return {
        "x": torch.randn(batch, tokens, hidden, dtype=DTYPES[dtype]),
        "residual": torch.randn(batch, tokens, streams, hidden, dtype=DTYPES[dtype]),
        "post_layer_mix": 2 * torch.rand(batch, tokens, streams, 1),
        "comb_res_mix": torch.randn(batch, tokens, streams, streams).softmax(-2),  # far from symmetric
    }


def post_backward(**parameters: Any) -> Arguments:
    arguments = post_forward(**parameters)
    return arguments | {"d_o": torch.randn_like(arguments["residual"])}


def big_fuse(tokens: int, hidden: int, streams: int = 4, dtype: str = "bf16", repeat: int = 10) -> Arguments:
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


def recompute(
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
