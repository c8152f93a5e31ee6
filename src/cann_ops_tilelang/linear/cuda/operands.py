"""What the kernels share: their parameters, the product of two tiles, and the last step of a result.

Sizes are passed at launch, and a tensor that a call lacks is a placeholder. So one kernel serves any shape, one weight
or a stack, with or without a bias and a tensor scale.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.cuda.tensor_cores import OCTET, WORDS, piece_pairs
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.cuda import weights
from cann_ops_tilelang.codec.cuda.weights import Matrix, Reading, TensorScale
from cann_ops_tilelang.codec.weight_format import WeightFormat
from cann_ops_tilelang.linear.row_tiles import RowTile
from cann_ops_tilelang.linear.weight import Weight
from cann_ops_tilelang.runtime import Call


def reading_for(dtype: torch.dtype, weight_format: WeightFormat, width: int, other_width: int, run: int) -> Reading:
    """Return how to read a weight of this width and activations of the other: if they allow it, in runs this long."""
    if width % OCTET or other_width % OCTET:
        return Reading(dtype, OCTET, is_ragged=True)
    is_long = dtype != torch.float32 and width % run == 0 and weight_format.block_columns % (2 * OCTET) == 0
    return Reading(dtype, run if is_long else OCTET, is_ragged=False)


def blocks_per_sm(reading: Reading) -> int:
    """With two, one multiplies while the other decodes or waits. Short runs need too many registers for that."""
    return 2 if reading.run > OCTET else 1


def flat(name: str, dtype: str) -> C.Buffer:
    """Declare a tensor of any size."""
    return T.Tensor(C.sizes(f"{name}_size"), dtype)


def activations(reading: Reading, values: C.Buffer, top: C.Expr, rows: C.Expr, width: C.Expr) -> Matrix:
    return Matrix(WeightFormat(reading.dtype), reading, values, top, rows, width)


@dataclass(frozen=True)
class Stack:
    """A kernel's parameters that describe the weights."""

    format: WeightFormat
    reading: Reading
    is_transposed: bool
    codes: C.Buffer
    scales: C.Buffer
    tensor_scale: C.Buffer
    bias: C.Buffer
    parts: C.Expr
    part_rows: C.Expr
    has_bias: C.Expr
    height: C.Expr
    width: C.Expr

    @property
    def scales_late(self) -> bool:
        """Whether the tensor scale multiplies the sums. It cannot if it varies along them, nor if fp16 needs it."""
        return not self.is_transposed and self.reading.dtype != torch.float16

    def factors(self, expert: C.Expr) -> TensorScale:
        return TensorScale(self.tensor_scale, expert * self.parts, self.parts, self.part_rows)

    def matrix(self, expert: C.Expr) -> Matrix:
        early = None if self.scales_late or self.format.is_plain else self.factors(expert)
        top = expert * self.height
        return Matrix(self.format, self.reading, self.codes, top, self.height, self.width, self.scales, expert, early)

    def terms(self, tile: RowTile, n: C.Expr) -> tuple[C.Expr, C.Expr]:
        """Return the factor and the addend that make the forward's results of the sums of a weight's row."""
        factor = self.factors(tile.expert).of(n) if self.scales_late else 1.0
        bias = T.cast(self.bias[weights.flat_index(tile.expert, self.height, n)], "float32")
        has_bias = T.And(self.has_bias != 0, T.Not(tile.is_gap))
        return T.if_then_else(tile.is_gap, 0.0, factor), T.if_then_else(has_bias, bias, 0.0)


def stack_arguments(call: Call, weight: Weight, bias: Tensor | None, bias_dtype: torch.dtype) -> tuple[Any, ...]:
    """Return the values for `stack_parameters`."""
    tensors = weight.stored(call, bias, bias_dtype)
    return *(each.reshape(-1) for each in tensors), *weight.parts, int(bias is not None), weight.height, weight.width


def stack_parameters(
    weight_format: WeightFormat, reading: Reading, bias_dtype: torch.dtype, is_transposed: bool = False
) -> Stack:
    """Append a `Stack` to the kernel that is being traced."""
    types = {
        "codes": C.element(weight_format.item),
        "scales": weight_format.scale_storage,
        "tensor_scale": "float32",
        "bias": C.element(bias_dtype),
    }
    tensors = [builder.arg(name, flat(name, dtype)) for name, dtype in types.items()]
    counts = [builder.arg(name, T.int32()) for name in ("parts", "part_rows", "has_bias", "height", "width")]
    return Stack(weight_format, reading, is_transposed, *tensors, *counts)


@T.macro
def add_product(reading: Reading, sums: C.Buffer, at: C.Expr, a: C.Buffer, b: C.Buffer, b_at: C.Expr) -> None:
    """Do what `C.multiply_tiles` does, for operands whose pieces are `WORDS` apart."""
    if reading.pieces == 1:
        C.multiply_tiles(sums[at], a[0], b[b_at], reading.dtype)
    else:
        own = C.floats(4)  # tensor cores truncate each sum, which over a long row would cost fp32 its last bits
        T.clear(own)
        for i, j in piece_pairs(reading.pieces):
            C.multiply_tiles(own[0], a[i * WORDS], b[b_at + j * WORDS])
        for k in T.unroll(4):
            sums[at + k] += own[k]
