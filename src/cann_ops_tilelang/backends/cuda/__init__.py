"""NVIDIA GPUs: kernels run on `cuda` tensors through TileLang's JIT, and on CPU tensors in the simulator."""

from cann_ops_tilelang.backends.cuda.launch import (
    Kernel,
    aligned,
    copy_back,
    is_aligned,
    kernel,
    shared_memory_limit,
    simulate_kernel,
    sized_like,
)
from cann_ops_tilelang.backends.simulator.fault import SimulatorFault

__all__ = [
    "Kernel",
    "SimulatorFault",
    "aligned",
    "copy_back",
    "is_aligned",
    "kernel",
    "shared_memory_limit",
    "simulate_kernel",
    "sized_like",
]
