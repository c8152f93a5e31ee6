"""What the contracts hand to a launcher."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.codec.weight_format import WHOLE, WeightFormat
from cann_ops_tilelang.runtime import Call

_BYTES = {torch.int8: torch.uint8, torch.float8_e8m0fnu: torch.uint8}
_LARGEST_USUAL_BLOCK = 128


class Weight(NamedTuple):
    """A checked weight `(height, width)`, or a stack of them."""

    codes: Tensor
    """Or the values of a plain weight."""
    scales: Tensor | None
    tensor_scale: Tensor | None
    block: tuple[int, int] | None
    height: int
    width: int

    @property
    def format(self) -> WeightFormat:
        """What chooses the kernels. All blocks that span a tensor or a row share theirs."""
        if self.scales is None or self.block is None:
            return WeightFormat(self.codes.dtype)
        dtypes = [_BYTES.get(each.dtype, each.dtype) for each in (self.codes, self.scales)]
        sizes = zip(self.block, (self.height, self.width), strict=True)
        rows, columns = (WHOLE if block >= size and block > _LARGEST_USUAL_BLOCK else block for block, size in sizes)
        return WeightFormat(dtypes[0], dtypes[1], rows, columns)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the decoded values."""
        return *self.codes.shape[:-1], self.width

    @property
    def parts(self) -> tuple[int, int]:
        """How many tensor scales each weight has, and how many rows share one."""
        if self.tensor_scale is None:
            return 0, self.height
        parts = self.tensor_scale.numel() // math.prod(self.codes.shape[:-2])
        return parts, self.height // parts

    def stored(self, call: Call, bias: Tensor | None, bias_dtype: torch.dtype) -> list[Tensor]:
        """Return an accelerator's codes, scales, tensor scale and bias: 8-bit types as bytes, and none missing."""
        tensors = self.codes, self.scales, self.tensor_scale, bias
        dtypes = self.codes.dtype, torch.float32, torch.float32, bias_dtype
        given = [
            call.empty((1, 1), dtype) if each is None else each for each, dtype in zip(tensors, dtypes, strict=True)
        ]
        return [each.view(torch.uint8) if each.itemsize == 1 else each for each in given]


class Experts(NamedTuple):
    """Which rows belong to which weight of a stack. `runtime.experts` describes the layout."""

    ends: Tensor
    alignment: int
