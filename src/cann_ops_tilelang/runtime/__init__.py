"""What every operator's contract is built from: registration, gradients, argument checks and launching."""

from cann_ops_tilelang.runtime import check
from cann_ops_tilelang.runtime.call import Call, Launchers, Limit
from cann_ops_tilelang.runtime.registration import gradient_of, operator

__all__ = ["Call", "Launchers", "Limit", "check", "gradient_of", "operator"]
