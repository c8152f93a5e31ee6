"""The cases of expert routing."""

from cann_ops_tilelang.moe.cases import rows

OPERATORS = [*rows.OPERATORS]
