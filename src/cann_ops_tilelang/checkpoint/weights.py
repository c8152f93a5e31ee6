"""A quantized weight in a model's files, whatever its format: codes, and a scale for each block of them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from cann_ops_tilelang import quant
from cann_ops_tilelang.checkpoint.cpu.sums import squares
from cann_ops_tilelang.checkpoint.shards import DTYPES, Entry, Stored
from cann_ops_tilelang.quant.cast_back import OUTPUT_DTYPES

Block = tuple[int, int]

MX_BLOCK, NVFP4_BLOCK = (1, 32), (1, 16)
ROW_PART = 1, 128
"""A row that has one scale is cast in these, so that all widths share a kernel."""

OUTPUT_NAMES = {dtype: name for name, dtype in OUTPUT_DTYPES.items()}


def grid(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """Return the shape of the scales of a matrix or a stack of them. Blocks at the edges may be partial."""
    *stack, rows, columns = shape
    return *stack, -(-rows // block[0]), -(-columns // block[1])


def decode(codes: Tensor, scales: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """Multiply codes by their scales. As uint8, codes are pairs of e2m1 and scales are E8M0."""
    is_packed = codes.dtype == torch.uint8
    if scales.dtype == torch.uint8 and block == MX_BLOCK:
        pairs = (torch.nn.functional.pad(scales, (0, 1)) if scales.shape[1] % 2 else scales).unflatten(1, (-1, 2))
        element = torch.float4_e2m1fn_x2 if is_packed else codes.dtype
        return quant.dynamic_mx_dequant(codes, pairs, src_type=element, out_dtype=dtype)
    return quant.cast_back(
        (codes.view(torch.int8) if is_packed else codes, _floats(scales)), OUTPUT_NAMES[dtype], block
    )


def spread(row_scales: Tensor, rows: int, columns: int) -> Tensor:
    """Repeat a scale for each row, or one for all, for each `ROW_PART` of a matrix."""
    return _floats(row_scales).expand(grid((rows, columns), ROW_PART)).contiguous()


def _floats(scales: Tensor) -> Tensor:
    """The casts' own packed bytes would not do for E8M0, since there 0 means zero."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


@dataclass(frozen=True)
class Quantized(Entry):
    """As an entry it describes the plain weight, which `rows` computes."""

    codes: Stored
    """`(..., N, K)` in e4m3, or `(..., N, K/2)` bytes of e2m1."""
    scales: Stored
    """The `grid` of `block`. One without leading dimensions serves every matrix of a stack."""
    block: Block
    tensor_scale: Stored | None = None
    """NVFP4's: one number, or one for each matrix."""
    divides: bool = False
    """Whether the blocks' scales are divided by `tensor_scale`, and not multiplied."""
    is_transposed: bool = False
    """Whether the plain weight is `(..., K, N)`."""

    def __str__(self) -> str:
        return str(self.codes)

    @property
    def inputs(self) -> tuple[Stored, ...]:
        return self.codes, self.scales, *([self.tensor_scale] if self.tensor_scale else [])

    def rows(self, first: int, count: int) -> Tensor:
        """Return a run of rows of one matrix. Those of a stack count on."""
        matrix, row = divmod(first, self.shape[-2])
        if self.is_transposed:
            rows = self._decoded(matrix, 0, self.shape[-1]).T[row : row + count].contiguous()
        else:
            rows = self._decoded(matrix, row, count)
        if not math.isfinite(squares(rows, rows)[0]):
            raise ValueError(
                f"{self} dequantizes to {not_finite(rows, first, self)}: its code or its scale in "
                f"{self.scales.name} is not finite, or their product is too large for {rows.dtype}"
            )
        return rows

    def _decoded(self, matrix: int, row: int, count: int) -> Tensor:
        height, block = self.codes.shape[-2], self.block
        first_scale = (matrix * self.scales.shape[-2] if len(self.scales.shape) > 2 else 0) + row // block[0]
        is_whole_row = self.scales.shape[-1] == 1 and (block[0] == 1 or self.scales.shape[-2] == 1)
        lead = 0 if is_whole_row else row % block[0]
        codes = self.codes.rows(matrix * height + row - lead, lead + count)
        scales = self.scales.rows(first_scale, -(-(lead + count) // block[0]))
        if self.tensor_scale is not None:
            factor = self.tensor_scale.rows(matrix % self.tensor_scale.shape[0], 1).float()
            scales = scales.float() / factor if self.divides else scales.float() * factor
        if is_whole_row and codes.dtype != torch.uint8:
            scales, block = spread(scales, *codes.shape), ROW_PART
        return decode(codes, scales, block, DTYPES[self.dtype])[lead:]


@dataclass(frozen=True)
class Part(Entry):
    """A matrix that is a run of the rows of a stack, such as one expert's."""

    whole: Stored | Quantized
    first_row: int

    def __str__(self) -> str:
        return f"{self.name}, a part of {self.whole},"

    @property
    def inputs(self) -> tuple[Stored, ...]:
        return self.whole.inputs

    def rows(self, first: int, count: int) -> Tensor:
        return self.whole.rows(self.first_row + first, count)


Weight = Stored | Quantized | Part


def not_finite(rows: Tensor, first: int, weight: Entry) -> str:
    """Describe the first such element in a run of a weight's rows, if it has one."""
    is_finite = rows.isfinite()
    if is_finite.all():
        return ""
    row, column = divmod(int(is_finite.byte().argmin()), rows.shape[1])
    matrix, row_in_matrix = divmod(first + row, weight.shape[-2])
    place = f"{float(rows[row, column])} at [{row_in_matrix}, {column}]"
    return f"{place} of matrix {matrix}" if len(weight.shape) > 2 else place
