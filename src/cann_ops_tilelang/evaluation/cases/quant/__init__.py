"""The quantization operators' cases."""

from cann_ops_tilelang.evaluation.cases.quant import casts, mx

OPERATORS = [*casts.OPERATORS, *mx.OPERATORS]
