"""The cases of attention."""

from cann_ops_tilelang.attention.cases import rope, sparse

OPERATORS = [*rope.OPERATORS, *sparse.OPERATORS]
