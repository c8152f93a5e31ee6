"""The type of a quantized pair."""

from cann_ops_tilelang.codec.quantized import QuantTensor

__all__ = ["QuantTensor"]
