"""How the kernels see a stack of weights and its rows. One weight is a stack of one, which owns every row.

Tensors are flat to these kernels, and one that a call lacks is `None`. So a single kernel serves the plain and the
grouped product, with or without a bias or a tensor scale.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.linear.weight import Experts, Weight


def unit_for(activations: Tensor, other: Tensor) -> isa.Unit:
    """Return the unit for a product with many rows. Codes may be decoded to bf16, but no wider float may be rounded."""
    is_bfloat = activations.dtype == torch.bfloat16 and other.dtype not in (torch.float16, torch.float32)
    return isa.bfloat_unit() if is_bfloat else "fp32"


def weight_arguments(weight: Weight, experts: Experts | None) -> tuple[Tensor | int | None, ...]:
    """Return a kernel's `codes, scales, tensor_scale, scale_parts, height, width`."""
    parts = 0 if weight.tensor_scale is None else weight.tensor_scale.numel() // (len(experts.ends) if experts else 1)
    return weight.codes, weight.scales, weight.tensor_scale, parts, weight.height, weight.width


def layout_arguments(experts: Experts | None, rows: int) -> tuple[Tensor | int | None, ...]:
    """Return a kernel's `ends, experts, alignment, rows`."""
    return (experts.ends, len(experts.ends), experts.alignment, rows) if experts else (None, 0, 1, rows)


@dataclass(frozen=True)
class Span:
    """An expert and its rows."""

    expert: V.Expr
    first: V.Expr
    rows: V.Expr


@dataclass(frozen=True)
class Layout:
    """The rows of the experts. With a count of zero, there is one weight for all rows."""

    ends: V.Buffer
    experts: V.Expr
    alignment: V.Expr
    rows: V.Expr


@T.macro
def span_of(layout: Layout, expert: V.Expr) -> Span:
    """Return an expert's rows."""
    bounds = T.alloc_local((2,), "int64")
    bounds[0] = 0
    bounds[1] = layout.rows
    if expert > 0:
        bounds[0] = V.ceil_div(T.cast(layout.ends[expert - 1], "int64"), layout.alignment) * layout.alignment
    if expert < layout.experts:
        bounds[1] = layout.ends[expert]
    return Span(expert, V.keep(bounds[0]), V.keep(bounds[1] - bounds[0]))


@T.macro
def span_around(layout: Layout, row: V.Expr) -> Span:
    """Return the rows of the first expert that ends after `row`, or else of the last."""
    bounds = T.alloc_local((2,), "int64")
    bounds[0] = 0
    bounds[1] = layout.experts - 1
    while bounds[0] < bounds[1]:
        middle = V.keep((bounds[0] + bounds[1]) >> 1)
        if layout.ends[middle] > row:
            bounds[1] = middle
        else:
            bounds[0] = middle + 1
    return span_of(layout, V.keep(bounds[0]))


@T.macro
def tensor_scale_of(tensor_scale: V.Buffer, parts: V.Expr, expert: V.Expr, height: V.Expr, n: V.Expr) -> V.Expr:
    """Return the factor of a weight's row."""
    factor = T.alloc_local((1,), "float32")
    factor[0] = 1.0
    if parts == 1:
        factor[0] = tensor_scale[expert]
    if parts > 1:
        factor[0] = tensor_scale[expert * parts + V.div(n * parts, height)]
    return V.keep(factor[0])


@T.macro
def tensor_scales(
    tensor_scale: V.Buffer, parts: V.Expr, expert: V.Expr, height: V.Expr, n: V.Expr, factors: V.Buffer
) -> None:
    """Put the factors of a vector's worth of rows into `factors[0]`."""
    lanes = V.lanes()
    factors[0] = V.splat(tensor_scale_of(tensor_scale, parts, expert, height, n))
    if parts > 1:  # noqa: SIM102 (`and` would divide either way)
        if V.div(n * parts, height) != V.div((n + lanes - 1) * parts, height):
            each = T.alloc_local((lanes,), "float32")
            for lane in T.serial(lanes):
                each[lane] = tensor_scale_of(tensor_scale, parts, expert, height, T.min(n + lane, height - 1))
            factors[0] = V.load(each[0], lanes)


@T.macro
def store_with_bias(first: T.Ref, values: V.Expr, first_bias: T.Ref, has_bias: V.Expr, count: V.Expr) -> None:
    """Store `count` results."""
    result = T.alloc_local((1,), V.FLOATS)
    result[0] = values
    if has_bias != 0:
        result[0] = result[0] + V.load(first_bias, count)
    V.store(first, result[0], count)
