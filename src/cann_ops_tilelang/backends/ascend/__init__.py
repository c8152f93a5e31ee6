"""Ascend 950: kernels run on `npu` tensors through TileLang's JIT, and on CPU tensors in the simulator."""

from cann_ops_tilelang.backends.ascend.launch import Kernel, flat, kernel, simulate_kernel, without_pto
from cann_ops_tilelang.backends.ascend.limits import BLOCK_BYTES, UB_BYTES, UB_BYTES_WITH_SIMT, VECTOR_BYTES
from cann_ops_tilelang.backends.ascend.lowering import Lowered, keep_assertions
from cann_ops_tilelang.backends.simulator.fault import SimulatorFault

__all__ = [
    "BLOCK_BYTES",
    "UB_BYTES",
    "UB_BYTES_WITH_SIMT",
    "VECTOR_BYTES",
    "Kernel",
    "Lowered",
    "SimulatorFault",
    "flat",
    "keep_assertions",
    "kernel",
    "simulate_kernel",
    "without_pto",
]
