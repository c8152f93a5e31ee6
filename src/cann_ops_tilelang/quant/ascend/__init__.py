"""Launchers of the quantization kernels for Ascend 950."""

from cann_ops_tilelang.quant.ascend.casts import compute_scales, quantize, round_trip
from cann_ops_tilelang.quant.ascend.inverse import dequantize, widen_losslessly

__all__ = ["compute_scales", "dequantize", "quantize", "round_trip", "widen_losslessly"]
