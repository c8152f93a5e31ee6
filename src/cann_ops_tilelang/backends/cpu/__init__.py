"""The CPU back end. Launchers use the names here; kernels use `dialect`, which imports TileLang."""

from cann_ops_tilelang.backends.cpu.kernel import Kernel, kernel, should_stream, threads_for
from cann_ops_tilelang.backends.cpu.memory import empty
from cann_ops_tilelang.backends.cpu.replay import check_values

__all__ = ["Kernel", "check_values", "empty", "kernel", "should_stream", "threads_for"]
