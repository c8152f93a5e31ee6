"""The mHC kernels for Ascend 950. Token counts, widths and the core count are run-time arguments."""

from cann_ops_tilelang.mhc.ascend.launchers.ends import *  # noqa: F403
from cann_ops_tilelang.mhc.ascend.launchers.mixes import *  # noqa: F403
from cann_ops_tilelang.mhc.ascend.launchers.projection import *  # noqa: F403
from cann_ops_tilelang.mhc.ascend.launchers.streams import *  # noqa: F403
