"""Launchers of the kernels that read a quantized pair and take no maximum of its values."""

from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.quant.ascend.storage import operands
from cann_ops_tilelang.quant.types import Quantized
from cann_ops_tilelang.runtime import Call

_DEQUANTIZE, _LOSSLESS = (f"{__package__}.{module}" for module in ("dequantizing", "lossless"))


def dequantize(call: Call, source: Quantized, result: Tensor) -> None:
    data, sf, storage = operands(source)
    kernel = ascend.kernel(_DEQUANTIZE, "dequantize", storage, result.dtype)
    kernel(data, sf, result, result.shape[0] // source.period, source.period, call.cores)


def widen_losslessly(call: Call, source: Quantized, target: Quantized) -> None:
    raise NotImplementedError("widen_losslessly has no Ascend kernel")
