"""Quantized pairs as the Ascend kernels take them."""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.codec.formats import E2M1, Format
from cann_ops_tilelang.codec.quantized import Quantized, Target
from cann_ops_tilelang.runtime import Call

LONGEST_SIDE = 2**31 - 2**12
"""The most rows or columns of a matrix. Indices along a side have 32 bits, and must reach the end of the last tile."""


class Storage(NamedTuple):
    """How a quantized matrix lies in memory. It is a parameter of a kernel."""

    format: Format
    block: tuple[int, int]
    packing: int
    """The scales in a word: 1 for fp32, e4m3 and the single bytes of an MX weight, else the word's bytes."""
    column_major: bool
    """Whether the kernel receives the scale tensor transposed."""
    mx: bool = False
    is_e4m3: bool = False
    """Whether the scales are."""
    has_tensor_scale: bool = False

    @property
    def is_fp32(self) -> bool:
        """Whether the scales are. All others are read and written as bytes."""
        return self.packing == 1 and not (self.is_e4m3 or self.mx)

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest dtype to which the decoder takes the values exactly."""
        return torch.bfloat16 if self.is_exact_in_bf16 else torch.float32

    @property
    def is_exact_in_bf16(self) -> bool:
        """Whether codes convert to bf16 in one instruction, and every scale is a bf16 number too."""
        return self.format == E2M1 and not (self.is_fp32 or self.is_e4m3)


def operands(call: Call, pair: Quantized) -> tuple[Tensor, Tensor, Storage]:
    """Return the codes and scales of a pair with adjacent columns, and all but fp32 scales as bytes."""
    return in_rows(pair.data.view(torch.uint8)), *scale_operands(call, pair, pair.sf)


def scale_operands(call: Call, matrix: Quantized | Target, sf: Tensor) -> tuple[Tensor, Storage]:
    """Return a view of the scales, or a copy if the strides allow none. Those that a cast writes always allow one."""
    packing = 1 if sf.dtype == torch.float32 else sf.itemsize
    require_sides(call, *matrix.shape, packing * max(sf.shape))
    # This chooses only how the tensor is read. It ignores stride(1) and the row count, so that one token takes the same
    # kernel as many.
    column_major = sf.stride(0) == 1 and sf.shape[1] > 1
    words = in_rows(sf.T if column_major else sf)
    block = min(matrix.block[0], LONGEST_SIDE), min(matrix.block[1], LONGEST_SIDE)
    is_e4m3, has_tensor_scale = sf.dtype == torch.float8_e4m3fn, matrix.tensor_scale is not None
    storage = Storage(matrix.format, block, packing, column_major, matrix.mx, is_e4m3, has_tensor_scale)
    return words if storage.is_fp32 else words.view(torch.uint8), storage


def tensor_scale_of(matrix: Quantized | Target) -> tuple[Tensor, ...]:
    """Return the arguments for `windows.tensor_scale_parameter`."""
    return () if matrix.tensor_scale is None else (matrix.tensor_scale,)


def require_sides(call: Call, *sides: int) -> None:
    """Refuse a matrix of values or of scale bytes that 32 bits cannot index."""
    call.require_at_most("row or column count", max(sides), LONGEST_SIDE)


def in_rows(matrix: Tensor) -> Tensor:
    """Return the matrix with strides `(pitch, 1)`, also along an axis of one element, and with disjoint rows."""
    rows, columns = matrix.shape
    if (columns > 1 and matrix.stride(1) != 1) or (rows > 1 and matrix.stride(0) < columns):
        matrix = matrix.contiguous()
    return matrix.as_strided((rows, columns), (matrix.stride(0) if rows > 1 else columns, 1))
