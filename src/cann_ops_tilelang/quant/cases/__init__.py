"""The quantization operators' cases."""

from cann_ops_tilelang.quant.cases import casts, mx, nvfp4

OPERATORS = [*casts.OPERATORS, *mx.OPERATORS, *nvfp4.OPERATORS]
