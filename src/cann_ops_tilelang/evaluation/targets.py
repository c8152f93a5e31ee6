"""The places where cases can run."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import compiler
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.simulation import simulate

TARGETS = ("cpu", "ascend", "ascend-sim")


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
    compiler.find()  # one error here, rather than one for each case
    if target == "cpu":
        isa.current()
        yield torch.device("cpu")
    else:
        with simulate(target.removesuffix("-sim")):
            yield torch.device("cpu")
