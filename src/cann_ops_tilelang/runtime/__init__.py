"""What every operator's contract is built from: registration, argument checks and the choice of back end."""

from cann_ops_tilelang.runtime import check
from cann_ops_tilelang.runtime.call import Call
from cann_ops_tilelang.runtime.registration import operator

__all__ = ["Call", "check", "operator"]
