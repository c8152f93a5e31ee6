"""Quantized matrices, as users hold them and as kernels take them."""

from typing import Literal, NamedTuple

from torch import Tensor

from cann_ops_tilelang.codec.formats import Format

QuantTensor = tuple[Tensor, Tensor]
"""`(data, sf)`, where a value is its element of `data` times its block's entry of `sf`."""


class Quantized(NamedTuple):
    """A checked quantized matrix, with all that a kernel needs to read it."""

    data: Tensor
    """`(rows, columns / format.per_byte)`, one byte an entry."""
    sf: Tensor
    """2-D with any strides: fp32, e4m3, or words of exponent bytes, which run down the rows if `block[1] == 1`."""
    format: Format
    block: tuple[int, int]
    period: int
    """The rows after which blocks start afresh, each batch with its own words. All of them, but for batched MX."""
    mx: bool = False
    """Whether scale byte 0 means 2^-127, rather than zero."""
    tensor_scale: Tensor | None = None
    """One fp32 number, by which each of NVFP4's e4m3 scales is multiplied."""

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of the values."""
        rows, width = self.data.shape
        return rows, width * self.format.per_byte


Writes = Literal["codes", "scales", "values"]
"""`"codes"`, with their scales unless those are given; only `"scales"`; or the `"values"` of the codes, in place."""


class Target(NamedTuple):
    """What a cast writes. The fields that `Quantized` has too mean the same."""

    shape: tuple[int, int]
    """The rows and columns of the values."""
    format: Format
    block: tuple[int, int]
    period: int
    data: Tensor | None
    """The contiguous codes. Without `sf` it is the matrix of values, which is rounded in place."""
    sf: Tensor | None
    sf_rows: int = 0
    """The rows of `sf` and of the padding below it, if it is written."""
    mx: bool = False
    tensor_scale: Tensor | None = None
    importance: Tensor | None = None
    """For a search: a contiguous fp32 factor for each column's squared error."""

    @property
    def search_arguments(self) -> tuple[Tensor, ...]:
        """The last arguments of a kernel that searches. Any other has none."""
        return () if self.importance is None else (self.importance,)

    @property
    def writes(self) -> Writes:
        return "values" if self.sf is None else "scales" if self.data is None else "codes"
