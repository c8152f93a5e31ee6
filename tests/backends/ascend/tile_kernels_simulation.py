"""Runs the Ascend kernels of TileKernels 2.1 in the simulator, through its public operators on CPU tensors.

    with simulate_tile_kernels(vector_cores=72) as record:
        tile_kernels.quant.per_token_cast(x, "e4m3", 32)
    print(record.launches[0].counts)

A script finds it with PYTHONPATH=tests/backends/ascend.
"""

import dataclasses
import functools
import importlib
import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from cann_ops_tilelang.backends import ascend, simulation
from cann_ops_tilelang.backends.ascend.simulator.program import Program

# These choose their kernel by the tensor's device, where the others ask `is_ascend`.
_DEVICE_DISPATCHED = ("cast_back", "per_block_cast_lossless", "per_token_cast_and_cast_back")

# These import the vector instructions only if they find an NPU at that moment.
_WITHOUT_SIMD = ("moe.sqrt_softplus", "quant.rstd")

# What the simulator does not model, and what moves the same bytes in its place.
_REPLACEMENTS = {"ASC_LOCK_NON_BLOCK": "ASC_LOCK_BLOCK"}

_pointed_to = []  # shared by all blocks, because TileKernels keeps its compiled kernels


@contextmanager
def simulate_tile_kernels(vector_cores):
    """Yield the record of launches. `vector_cores` is even, since TileKernels counts AI cores."""
    if vector_cores < 2 or vector_cores % 2:
        raise ValueError(f"vector_cores must be even and positive, got {vector_cores}")
    import tile_kernels
    from tilelang.ascend.language import simd
    from tilelang.jit import JITImpl

    settings = tile_kernels.config
    recompute = importlib.import_module("tile_kernels.mhc.multilayer_recompute_kernel")
    with ExitStack() as stack:
        settings.is_ascend.cache_clear()
        with mock.patch("os.path.exists", return_value=True):
            settings.is_ascend()
        stack.callback(settings.is_ascend.cache_clear)
        stack.callback(_pointed_to.clear)
        stack.enter_context(mock.patch.object(settings, "_num_sms", vector_cores // 2))
        stack.enter_context(mock.patch.object(JITImpl, "compile", _simulate_instead))
        stack.enter_context(mock.patch.object(recompute, "_make_ptr_tables_batched", _pointer_tables))
        for name in _WITHOUT_SIMD:
            stack.enter_context(mock.patch(f"tile_kernels.{name}.S", simd, create=True))
        for name in _DEVICE_DISPATCHED:
            function = getattr(tile_kernels.quant, name)
            code = function.__code__
            constants = tuple("cpu" if constant == "npu" else constant for constant in code.co_consts)
            function.__code__ = code.replace(co_consts=constants)
            stack.callback(setattr, function, "__code__", code)
        stack.enter_context(ascend.keep_assertions())
        yield stack.enter_context(simulation.simulate("ascend"))


def _simulate_instead(jit, *arguments, **keywords):
    prim_func = jit.get_tir(*arguments, **keywords)
    pass_configs = {**prim_func.attrs.get("tilelang_pass_configs", {}), **(jit.pass_configs or {})}
    with mock.patch("cann_ops_tilelang.backends.ascend.launch.Program", _adapted):
        run = ascend.simulate_kernel(prim_func.with_attr("tilelang_pass_configs", pass_configs), jit.out_idx)
    return functools.partial(run, indirect=_pointed_to)


def _adapted(lowered):
    source = lowered.source
    for pattern, replacement in _REPLACEMENTS.items():
        source = re.sub(pattern, replacement, source)
    return Program(dataclasses.replace(lowered, source=source))


def _pointer_tables(tensor_lists, device):
    _pointed_to[:] = [tensor for tensors in tensor_lists for tensor in tensors]
    return [torch.tensor([tensor.data_ptr() for tensor in tensors], dtype=torch.int64) for tensors in tensor_lists]
