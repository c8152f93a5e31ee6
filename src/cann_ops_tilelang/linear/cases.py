"""The products' entries in the case list."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.evaluation.case import (
    DTYPES,
    Arguments,
    Bound,
    Model,
    Operator,
    Parameters,
    Variant,
    everywhere,
    grid,
    smoke,
)
from cann_ops_tilelang.linear import reference
from cann_ops_tilelang.linear.grouped_linear import (
    grouped_linear,
    grouped_linear_backward,
    grouped_linear_weight_backward,
)
from cann_ops_tilelang.linear.quantized_linear import quantized_linear, quantized_linear_backward
from cann_ops_tilelang.linear.row_tiles import LONGEST_SIDE

SCHEME_BLOCKS = {"fp8-block": (128, 128), "mxfp8": (1, 32), "mxfp4": (1, 32), "nvfp4": (1, 16)}


def random_weight(
    scheme: str,
    *shape: int,
    block: tuple[int, int] | None = None,
    parts: int = 0,
    fits_bfloat: bool = False,
    e8m0: bool = False,
) -> Arguments:
    """Return the `codes` and so on of a weight or a stack, whose scales vary widely.

    With `fits_bfloat` each decoded weight is a bf16, so that a kernel which rounds to those loses nothing. With
    `e8m0`, the scales of `fp8-block` are such bytes.
    """
    *stack, height, width = shape
    block = block or SCHEME_BLOCKS[scheme]
    blocks = (*stack, -(-height // block[0]), -(-width // block[1]))
    draw = partial(torch.randint, dtype=torch.uint8)

    def factors(*sizes: int) -> Tensor:
        exponents = -8 - 4 * torch.rand(sizes)
        return (exponents.round() if fits_bfloat else exponents).exp2()

    if scheme.endswith("fp4"):
        codes = draw(256, (*stack, height, width // 2))
    else:
        codes = (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    if scheme == "fp8-block" and not e8m0:
        scales = factors(*blocks)
    else:
        scales = draw(60, 127, blocks).view(torch.float8_e4m3fn) if scheme == "nvfp4" else draw(114, 120, blocks)
    tensor_scale = factors(*stack, parts) if parts else factors(*stack) if scheme == "nvfp4" else None
    return {"codes": codes, "scales": scales, "block": block, "tensor_scale": tensor_scale}


def _activations(tokens: int, width: int, dtype: str, fill: str | None) -> Tensor:
    x = torch.randn(tokens, width)
    if fill == "outliers":
        x[torch.rand(tokens, width) < 0.01] *= 1000
    return x.to(DTYPES[dtype])


def _linear(
    tokens: int,
    n: int,
    k: int,
    scheme: str,
    dtype: str = "bf16",
    has_bias: bool = True,
    fill: str | None = None,
    **weight: Any,
) -> Arguments:
    bias = torch.randn(n, dtype=DTYPES[dtype]) if has_bias else None
    codes = random_weight(scheme, n, k, fits_bfloat=dtype == "bf16", **weight)
    return {"x": _activations(tokens, k, dtype, fill), **codes, "bias": bias}


def _linear_backward(tokens: int, n: int, k: int, scheme: str, dtype: str = "bf16", **weight: Any) -> Arguments:
    codes = random_weight(scheme, n, k, fits_bfloat=dtype == "bf16", **weight)
    return {"grad_y": _activations(tokens, n, dtype, None), **codes}


def _layout(tokens: int, experts: int | tuple[int, ...], alignment: int = 1) -> Arguments:
    """`experts` is their number, for even shares, or each one's count of rows. The rows left over are a tail."""
    if isinstance(experts, int):
        ends = [each.stop for each in _even_shares(tokens, experts)]
    else:
        ends = list(itertools.accumulate(experts, lambda end, count: -(-end // alignment) * alignment + count))
    return {"psum_num_tokens_per_expert": torch.tensor(ends, dtype=torch.int32), "alignment": alignment}


def _even_shares(tokens: int, experts: int) -> list[slice]:
    return [slice(expert * tokens // experts, (expert + 1) * tokens // experts) for expert in range(experts)]


def _stack(count: int, n: int, k: int, dtype: str, scheme: str = "plain", **options: Any) -> Arguments:
    if scheme == "plain":
        return {"weight": torch.randn(count, n, k, dtype=DTYPES[dtype]) / 16}
    weight = random_weight(scheme, count, n, k, fits_bfloat=dtype == "bf16", **options)
    return {"weight": weight.pop("codes"), **weight}


def _grouped_backward(
    tokens: int, experts: Any, n: int, k: int, dtype: str = "bf16", alignment: int = 1, **weight: Any
) -> Arguments:
    layout = _layout(tokens, experts, alignment)
    stack = _stack(len(layout["psum_num_tokens_per_expert"]), n, k, dtype, **weight)
    return {"grad_y": _activations(tokens, n, dtype, None), **stack, **layout}


def _grouped(tokens: int, k: int, has_bias: bool = False, **others: Any) -> Arguments:
    arguments = _grouped_backward(tokens=tokens, k=k, **others)
    like = arguments.pop("grad_y")
    bias = torch.randn(arguments["weight"].shape[:2], dtype=like.dtype) if has_bias else None
    return {"x": torch.randn(tokens, k, dtype=like.dtype), **arguments, "bias": bias}


def _grouped_weight_backward(
    tokens: int, experts: Any, n: int, k: int, dtype: str = "bf16", alignment: int = 1
) -> Arguments:
    grad_y, x = (_activations(tokens, width, dtype, None) for width in (n, k))
    return {"grad_y": grad_y, "x": x, **_layout(tokens, experts, alignment), "out_dtype": x.dtype}


# The rivals know on the host that the shares are even, which spares them reading the counts.
def _grouped_formula(x: Tensor, weight: Tensor, is_transposed: bool = False, **others: Any) -> Tensor:
    values = reference.decoded_weight(
        weight, others.get("scales"), others.get("block"), others.get("tensor_scale"), torch.float32
    )
    shares = zip(_even_shares(len(x), len(weight)), values if is_transposed else values.mT, strict=True)
    return torch.cat([x[rows].float() @ matrix for rows, matrix in shares]).to(x.dtype)


def _grouped_backward_formula(grad_y: Tensor, **others: Any) -> Tensor:
    return _grouped_formula(grad_y, is_transposed=True, **others)


def _weight_backward_formula(grad_y: Tensor, x: Tensor, psum_num_tokens_per_expert: Tensor, **_: Any) -> Tensor:
    shares = _even_shares(len(x), len(psum_num_tokens_per_expert))
    return torch.stack([grad_y[rows].float().T @ x[rows].float() for rows in shares]).to(x.dtype)


def _warmup(schemes: Any, model: Model, **others: Any) -> Iterator[Parameters]:
    for call in grid(tokens=(1, 3, 128), n=[16], k=model.widths, scheme=schemes, dtype=model.dtypes, **others):
        # The converter takes the largest of these that divides the model's widths.
        side = next((side for side in (128, 64, 32) if call["k"] % side == 0), 128)
        if call["scheme"] == "fp8-block":
            yield from ({**call, "block": (side, side), **scales} for scales in ({}, {"e8m0": True}))
        else:
            yield call


def _of_each_scheme(**parameters: Any) -> Iterator[Variant]:
    return (everywhere(**parameters, scheme=scheme) for scheme in SCHEME_BLOCKS)


_RAGGED: Parameters = {"n": 133, "k": 608}
"""No multiple of a tile, a block of 128 or an e2m1 step."""
_SMALL_MODEL: Parameters = {"n": 1536, "k": 576}
_UNEVEN: Parameters = {"tokens": 420, "experts": (0, 1, 2, 0, 3, 7, 13, 300, 25, 0), **_RAGGED}
"""Experts for each kernel and each size of tile, one that takes two passes, and a tail."""
_GROUPED_BENCHMARK: Parameters = {"experts": 8, "n": 256, "k": 512}
_LAYER: Parameters = {"n": 7168, "k": 4096}
_EXPERTS: Parameters = {"experts": 8, "n": 2048, "k": 4096}

_SIDES = [
    Bound(backend, f"a row or column count of at most {LONGEST_SIDE}, for all experts together", lambda **_: False)
    for backend in ("ascend", "cuda")
]

_product = partial(Operator, limits=_SIDES, tolerance=1e-8, truncates_sums=True)

OPERATORS = [
    _product(
        quantized_linear,
        reference.quantized_linear,
        _linear,
        checks=[
            everywhere(tokens=0, **_RAGGED, scheme="fp8-block"),
            smoke(everywhere(tokens=3, **_RAGGED, scheme="nvfp4", dtype="fp32")),
            smoke(everywhere(tokens=37, **_RAGGED, scheme="fp8-block")),
            *_of_each_scheme(tokens=1, **_RAGGED, has_bias=False, dtype="fp32"),
            *_of_each_scheme(tokens=7, **_RAGGED, fill="outliers", dtype="fp32"),
            *_of_each_scheme(tokens=70, n=45, k=1050, dtype="fp32"),
            everywhere("spaced", tokens=2, n=36, k=333, scheme="fp8-block", parts=3),
            everywhere("transposed", tokens=300, n=402, k=77, scheme="fp8-block", parts=2),
            everywhere(tokens=1, n=1, k=2, scheme="mxfp4", dtype="fp32"),
        ],
        benchmarks=[
            *_of_each_scheme(tokens=1, **_SMALL_MODEL),
            everywhere(tokens=512, **_SMALL_MODEL, scheme="fp8-block"),
        ],
        device_benchmarks=[
            *_of_each_scheme(tokens=1, **_LAYER),
            *(everywhere(tokens=tokens, **_LAYER, scheme="fp8-block") for tokens in (16, 1024)),
            everywhere(tokens=1024, **_LAYER, scheme="mxfp4"),
        ],
        warmup=partial(_warmup, SCHEME_BLOCKS),
        formula=partial(reference.quantized_linear, precision=torch.float32),
        results=["y"],
        differentiable=["x", "bias"],
        free={"x": ["rank"], "bias": ["none"]},
    ),
    _product(
        quantized_linear_backward,
        reference.quantized_linear_backward,
        _linear_backward,
        checks=[
            everywhere(tokens=0, **_RAGGED, scheme="fp8-block"),
            smoke(everywhere(tokens=37, **_RAGGED, scheme="fp8-block")),
            everywhere(tokens=37, **_RAGGED, scheme="nvfp4", dtype="fp32"),
            everywhere("spaced", tokens=1, n=1000, k=77, scheme="fp8-block", parts=2),
            everywhere(tokens=400, n=45, k=270, scheme="nvfp4", dtype="fp32"),
        ],
        benchmarks=[everywhere(tokens=512, **_SMALL_MODEL, scheme="fp8-block")],
        device_benchmarks=[everywhere(tokens=1024, **_LAYER, scheme="fp8-block")],
        warmup=partial(_warmup, SCHEME_BLOCKS),
        formula=partial(reference.quantized_linear_backward, precision=torch.float32),
        results=["grad_x"],
        backward_of=quantized_linear,
        free={"grad_y": ["rank"]},
    ),
    _product(
        grouped_linear,
        reference.grouped_linear,
        _grouped,
        checks=[
            everywhere(tokens=0, experts=3, **_RAGGED),
            smoke(everywhere(**_UNEVEN, has_bias=True)),
            everywhere("spaced", **_UNEVEN, alignment=6, scheme="fp8-block"),
            everywhere(**_UNEVEN, scheme="nvfp4", parts=7, has_bias=True, dtype="fp32"),
            everywhere(tokens=5, experts=(0, 0, 1, 0, 2, 0, 0, 1, 0), **_RAGGED, scheme="mxfp4", dtype="fp32"),
            everywhere(tokens=4, experts=(0, 1, 0, 0, 1, 0), alignment=2, **_RAGGED, scheme="mxfp8", dtype="fp32"),
        ],
        benchmarks=[
            everywhere(tokens=512, **_GROUPED_BENCHMARK),
            everywhere(tokens=8, **_GROUPED_BENCHMARK, scheme="mxfp4"),
        ],
        device_benchmarks=[
            everywhere(tokens=8, **_EXPERTS, scheme="mxfp4"),
            *(everywhere(tokens=2000, **_EXPERTS, scheme=scheme) for scheme in ("plain", "mxfp4")),
        ],
        warmup=partial(_warmup, ["plain", *SCHEME_BLOCKS], experts=[2]),
        formula=_grouped_formula,
        results=["y"],
        differentiable=["x", "weight"],
        scratch=lambda arguments: 2 * arguments["x"].nbytes,
    ),
    _product(
        grouped_linear_backward,
        reference.grouped_linear_backward,
        _grouped_backward,
        checks=[
            everywhere(tokens=0, experts=3, **_RAGGED),
            smoke(everywhere(**_UNEVEN)),
            everywhere("spaced", **_UNEVEN, alignment=6, scheme="nvfp4", parts=7, dtype="fp32"),
        ],
        benchmarks=[everywhere(tokens=512, **_GROUPED_BENCHMARK)],
        device_benchmarks=[everywhere(tokens=2000, **_EXPERTS)],
        warmup=partial(_warmup, ["plain", *SCHEME_BLOCKS], experts=[2]),
        formula=_grouped_backward_formula,
        free={"weight": ["last size"]},
        results=["grad_x"],
        backward_of=grouped_linear,
    ),
    _product(
        grouped_linear_weight_backward,
        reference.grouped_linear_weight_backward,
        _grouped_weight_backward,
        checks=[
            everywhere(tokens=0, experts=3, n=5, k=7),
            smoke(everywhere("spaced", **_UNEVEN, alignment=6)),
            everywhere(tokens=1700, experts=2, n=400, k=40),
        ],
        benchmarks=[everywhere(tokens=512, **_GROUPED_BENCHMARK)],
        device_benchmarks=[everywhere(tokens=2000, **_EXPERTS)],
        warmup=lambda model: grid(tokens=[3], experts=[2], n=[16], k=model.widths, dtype=model.dtypes),
        formula=_weight_backward_formula,
        free={name: ["last size"] for name in ("grad_y", "x", "psum_num_tokens_per_expert")},
        results=["grad_weight"],
        backward_of=grouped_linear,
    ),
]
