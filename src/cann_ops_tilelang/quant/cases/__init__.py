"""The quantization operators' cases."""

from cann_ops_tilelang.quant.cases import casts, conversions, mx, nvfp4, swiglu

OPERATORS = [*casts.OPERATORS, *mx.OPERATORS, *nvfp4.OPERATORS, *conversions.OPERATORS, *swiglu.OPERATORS]
