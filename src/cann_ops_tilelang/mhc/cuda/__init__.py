"""The mHC kernels for CUDA. Token counts are run-time arguments."""

from cann_ops_tilelang.mhc.cuda.launchers.ends import *  # noqa: F403
from cann_ops_tilelang.mhc.cuda.launchers.mixes import *  # noqa: F403
from cann_ops_tilelang.mhc.cuda.launchers.projection import *  # noqa: F403
from cann_ops_tilelang.mhc.cuda.launchers.streams import *  # noqa: F403
