"""The Engram operators' cases."""

from cann_ops_tilelang.engram.cases import layers, optimizer

OPERATORS = [*layers.OPERATORS, *optimizer.OPERATORS]
