"""The mHC operators' cases."""

from cann_ops_tilelang.evaluation.cases.mhc import ends, mixes, projection, streams

OPERATORS = [*ends.OPERATORS, *projection.OPERATORS, *mixes.OPERATORS, *streams.OPERATORS]
