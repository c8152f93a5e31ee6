"""The CPU back end. Launchers use the names here; kernels use `dialect`, which imports TileLang."""

from cann_ops_tilelang.backends.cpu.kernel import Kernel, kernel, should_stream, threads_for
from cann_ops_tilelang.backends.cpu.memory import empty

__all__ = ["Kernel", "empty", "kernel", "should_stream", "threads_for"]
