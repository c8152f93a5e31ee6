"""The mHC kernels for the CPU. Token counts and widths are run-time arguments."""

from cann_ops_tilelang.mhc.cpu.launchers.ends import *  # noqa: F403
from cann_ops_tilelang.mhc.cpu.launchers.mixes import *  # noqa: F403
from cann_ops_tilelang.mhc.cpu.launchers.projection import *  # noqa: F403
from cann_ops_tilelang.mhc.cpu.launchers.streams import *  # noqa: F403
