"""PyTorch's OpenMP runtime, on whose threads kernels run."""

import ctypes
import functools
import os

import torch

_PAUSE_SOFT = 1


@functools.cache
def parallel_entry() -> int | None:
    """Return the address of `GOMP_parallel`. GNU's runtime, LLVM's and Intel's all have it."""
    if not torch.backends.openmp.is_available():
        raise RuntimeError("CPU kernels need a build of PyTorch that uses OpenMP")
    return ctypes.cast(_runtime().GOMP_parallel, ctypes.c_void_p).value


@functools.cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


def _dismiss_threads() -> None:
    """End the calling thread's team. With GNU's runtime, a forked child would wait for those threads for ever.

    Parent and child each start a new team at their next parallel region.
    """
    if pause := getattr(_runtime(), "omp_pause_resource_all", None):
        pause(_PAUSE_SOFT)


os.register_at_fork(before=_dismiss_threads)
