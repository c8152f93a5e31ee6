"""The cases of expert routing."""

from cann_ops_tilelang.moe.cases import gates, rows

OPERATORS = [*gates.OPERATORS, *rows.OPERATORS]
