"""The CPU back end. Launchers use the names here, and kernels use `language` and `dialect`."""

from cann_ops_tilelang.backends.cpu.launch import Kernel, clear, kernel, should_stream, threads_for
from cann_ops_tilelang.backends.cpu.replay import check_report, check_values, empty

__all__ = ["Kernel", "check_report", "check_values", "clear", "empty", "kernel", "should_stream", "threads_for"]
