"""Quantized matrices, as users hold them and as kernels take them."""

from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang.quant.formats import Format

QuantTensor = tuple[Tensor, Tensor]
"""`(data, sf)`, where a value is its element of `data` times its block's entry of `sf`."""


class Quantized(NamedTuple):
    """A checked quantized matrix, with all that a kernel needs to address it."""

    data: Tensor
    """`(rows, columns / format.per_byte)`, one byte an entry."""
    sf: Tensor
    """2-D with any strides: fp32, or integer words of exponent bytes. Words run down the rows if `block[1] == 1`."""
    format: Format
    block: tuple[int, int]
    period: int
    """The rows after which blocks start afresh, each batch with its own words. All of them, but for batched MX."""
    mx: bool = False
    """Whether scale byte 0 means 2^-127, rather than zero."""

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of the values."""
        rows, width = self.data.shape
        return rows, width * self.format.per_byte
