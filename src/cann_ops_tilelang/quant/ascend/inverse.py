"""Launchers of the kernels that read a quantized pair and take no maximum."""

from torch import Tensor

from cann_ops_tilelang.quant.types import Quantized
from cann_ops_tilelang.runtime import Call


def dequantize(call: Call, source: Quantized, result: Tensor) -> None:
    raise NotImplementedError("dequantize has no Ascend kernel")


def widen_losslessly(call: Call, source: Quantized, target: Quantized) -> None:
    raise NotImplementedError("widen_losslessly has no Ascend kernel")
