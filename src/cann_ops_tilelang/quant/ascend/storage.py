"""Quantized pairs as the Ascend kernels take them. Launchers use this module, so it imports no TileLang."""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.quant.formats import E2M1, Format
from cann_ops_tilelang.quant.types import Quantized

LONGEST_SIDE = 2**31 - 2**12
"""The most rows or columns of a matrix. Indices along a side have 32 bits, and must reach the end of the last tile."""


class Storage(NamedTuple):
    """How a quantized matrix lies in memory. It is a parameter of a kernel."""

    format: Format
    block: tuple[int, int]
    packing: int
    """The scales in a word: 1 for fp32, else the word's bytes."""
    column_major: bool
    """Whether the kernel receives the scale tensor transposed."""
    mx: bool = False

    @property
    def is_exact_in_bf16(self) -> bool:
        """Whether codes convert to bf16 in one instruction, and every scale is a bf16 number too."""
        return self.format == E2M1 and self.packing > 1


def operands(pair: Quantized) -> tuple[Tensor, Tensor, Storage]:
    """Return the codes and scales of a pair with adjacent columns, and all but fp32 scales as bytes.

    They are views, unless the strides allow none. The results that a contract allocates always allow them.
    """
    sf = pair.sf
    packing = 1 if sf.dtype == torch.float32 else sf.itemsize
    if max(*pair.shape, packing * max(sf.shape)) > LONGEST_SIDE:
        raise NotImplementedError(
            f"Ascend takes at most {LONGEST_SIDE} values or scale bytes along a side, "
            f"got values of shape {pair.shape} and {sf.dtype} scales of shape {tuple(sf.shape)}"
        )
    # The test ignores stride(1) and the row count, so that one token takes the same kernel as many.
    column_major = sf.stride(0) == 1 and sf.shape[1] > 1
    words = in_rows(sf.T if column_major else sf)
    block = min(pair.block[0], LONGEST_SIDE), min(pair.block[1], LONGEST_SIDE)
    storage = Storage(pair.format, block, packing, column_major, pair.mx)
    return in_rows(pair.data.view(torch.uint8)), words if packing == 1 else words.view(torch.uint8), storage


def in_rows(matrix: Tensor) -> Tensor:
    """Return the matrix with strides `(pitch, 1)`, also along an axis of one element, and with disjoint rows."""
    rows, columns = matrix.shape
    if (columns > 1 and matrix.stride(1) != 1) or (rows > 1 and matrix.stride(0) < columns):
        matrix = matrix.contiguous()
    return matrix.as_strided((rows, columns), (matrix.stride(0) if rows > 1 else columns, 1))
