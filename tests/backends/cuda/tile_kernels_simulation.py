"""Runs the CUDA kernels of TileKernels 2.1 in the simulator, through its public operators on CPU tensors."""

import dataclasses
import re
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from cann_ops_tilelang import simulate
from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda.simulator.program import Program

H100 = SimpleNamespace(multi_processor_count=132, shared_memory_per_multiprocessor=228 << 10, major=9, minor=0)

# What the simulator does not take. None of these changes adds an access.
_REPLACEMENTS = {
    r"\bisfinite\(": "__builtin_isfinite(",
    r"\b__fmaf_rn\(": "__builtin_fmaf(",
    r"tl::__sync_thread_partial\(\(.*": "__syncthreads();",
    r"__device__ __forceinline__ int tk_prefetch_l2[^}]*}": "",
    r"tk_prefetch_l2\(.*": "",
    # One thread of the optimizer's step writes a scale that the others have read, with no barrier between.
    r"if \(.*\{\n *row_scale\[.*\] = ": r"__syncthreads();\n\g<0>",
    # The norm's backward ends at its partial sums, as our kernel does.
    r"#include <cooperative_groups.h>": "",
    r"(?s)cooperative_groups::this_grid.*": "\n}\n",
}


@contextmanager
def simulate_tile_kernels():
    """Yield the record of launches."""
    from tilelang.jit import JITImpl

    with (
        mock.patch.object(JITImpl, "compile", _simulate_instead),
        mock.patch("torch.cuda.current_device", return_value=0),
        mock.patch("torch.cuda.get_device_properties", return_value=H100),
        simulate("cuda") as record,
    ):
        yield record


def _simulate_instead(jit, *arguments, **keywords):
    prim_func = jit.get_tir(*arguments, **keywords)
    # Without TMA, the counts are those of the threads' own accesses, as ours are.
    without_tma = {"tl.disable_warp_specialized": True, "tl.disable_tma_lower": True}
    pass_configs = {**without_tma, **prim_func.attrs.get("tilelang_pass_configs", {}), **(jit.pass_configs or {})}
    with mock.patch("cann_ops_tilelang.backends.cuda.launch.Program", _adapted):
        return cuda.simulate_kernel(prim_func.with_attr("tilelang_pass_configs", pass_configs), jit.out_idx)


def _adapted(lowered):
    source = lowered.source
    for pattern, replacement in _REPLACEMENTS.items():
        source = re.sub(pattern, replacement, source)
    return Program(dataclasses.replace(lowered, source=source))
