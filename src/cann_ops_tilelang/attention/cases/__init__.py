"""The cases of attention."""

from cann_ops_tilelang.attention.cases import compression, rope, spans, sparse

OPERATORS = [*rope.OPERATORS, *sparse.OPERATORS, *compression.OPERATORS, *spans.OPERATORS]
