"""Launchers of the quantizing kernels."""

from torch import Tensor

from cann_ops_tilelang.quant.formats import Format, Recipe
from cann_ops_tilelang.quant.types import Quantized
from cann_ops_tilelang.runtime import Call


def quantize(call: Call, source: Tensor | Quantized, target: Quantized, how: Recipe) -> None:
    raise NotImplementedError("quantize has no Ascend kernel")


def compute_scales(call: Call, x: Tensor, sf: Tensor, element: Format, block: tuple[int, int], how: Recipe) -> None:
    raise NotImplementedError("compute_scales has no Ascend kernel")


def round_trip(call: Call, x: Tensor, element: Format, group: int, how: Recipe) -> None:
    raise NotImplementedError("round_trip has no Ascend kernel")
