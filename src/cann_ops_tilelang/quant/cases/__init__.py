"""The quantization operators' cases."""

from cann_ops_tilelang.quant.cases import casts, mx

OPERATORS = [*casts.OPERATORS, *mx.OPERATORS]
