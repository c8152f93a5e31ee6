"""Converting safetensors checkpoints to and from FP8, MX and NVFP4, on the CPU."""

from cann_ops_tilelang.checkpoint.api import dequantize, quantize
from cann_ops_tilelang.checkpoint.conversion import Report

__all__ = ["Report", "dequantize", "quantize"]
