"""The places where cases can run."""

import importlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import compiler
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.cuda.launch import architecture
from cann_ops_tilelang.backends.simulation import simulate
from cann_ops_tilelang.codec.reference import scales_as_on

TARGETS = ("cpu", "ascend", "ascend-sim", "cuda", "cuda-sim")
DEVICE_TYPES = {"ascend": "npu", "cuda": "cuda"}
"""Of the targets that need a device."""


@contextmanager
def running_on(target: str) -> Iterator[torch.device]:
    """Send operators to `target`, and yield the device on which their tensors belong."""
    if target not in TARGETS:
        raise ValueError(f"backend must be one of {', '.join(TARGETS)}, got {target!r}")
    if target == "ascend":
        try:
            importlib.import_module("torch_npu")
        except ImportError as error:
            raise RuntimeError(f"the ascend back end needs torch_npu ({error}); ascend-sim needs no device") from error
        config.clear_runtime_caches()
        config.require_ascend()
        yield config.get_device()
        return
    if target == "cuda":
        if not config.is_cuda_available():
            raise RuntimeError("the cuda back end needs an NVIDIA GPU that PyTorch can use; cuda-sim needs no device")
        architecture(torch.cuda.get_device_capability())
        with scales_as_on("cuda"):
            yield torch.device("cuda", torch.cuda.current_device())
        return
    compiler.find()  # one error here, rather than one for each case
    if simulator := simulator_of(target):
        with simulate(simulator):
            yield torch.device("cpu")
    else:
        isa.current()
        yield torch.device("cpu")


def backend_of(target: str) -> str:
    """Return the back end whose kernels a target runs."""
    return target.removesuffix("-sim")


def simulator_of(target: str) -> str | None:
    """Return the back end that a target simulates, or `None` if it is hardware."""
    return backend_of(target) if target.endswith("-sim") else None


def processor_name() -> str:
    """Return the CPU's model, or its architecture where PyTorch does not tell."""
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return capabilities.get("cpu_name") or platform.machine()
