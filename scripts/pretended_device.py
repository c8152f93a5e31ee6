"""Makes a test that was written for a GPU or an NPU find one, whose tensors are the CPU's."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "einsum"}
_H100 = SimpleNamespace(
    name="H100", major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=227 << 10
)
_ASCEND_950 = SimpleNamespace(cube_core_num=36, vector_core_num=72)


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, name = dict(keywords or {}), getattr(function, "__name__", "")
        if function is torch.device:
            return torch.device("cpu")
        if "device" in keywords:
            keywords["device"] = "cpu"
        if name == "to":
            arguments = ["cpu" if isinstance(each, str | torch.device) else each for each in arguments]
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        if name in _PRODUCTS and tensors and tensors[0].dtype in (torch.float16, torch.bfloat16):
            # As on a device, the sums are in fp32. Most processors would take minutes in 16 bits.
            widened = (each.float() if isinstance(each, torch.Tensor) else each for each in arguments)
            return function(*widened, **keywords).to(tensors[0].dtype)
        return function(*arguments, **keywords)


def _no_benchmark(function: Callable[..., Any], *_: Any, **__: Any) -> float:
    """A simulator has no times. The tests only print this number, or divide by it."""
    return float("nan")


@contextmanager
def pretended(backend: str) -> Iterator[None]:
    """Pretend to have an H100 for `"cuda"`, or an NPU for `"ascend"`."""
    import tilelang.testing

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    device = {
        "is_available": lambda: True,
        "synchronize": lambda device=None: None,
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "device": lambda device: nullcontext(),
        "empty_cache": lambda: None,
        "is_current_stream_capturing": lambda: False,
    }
    with ExitStack() as undo:

        def replace(owner: Any, **values: Any) -> None:
            undo.enter_context(mock.patch.multiple(owner, create=True, **values))

        if backend == "cuda":
            replace(torch.cuda, **device, get_device_name=lambda device=None: _H100.name)
            replace(torch.cuda, get_device_capability=lambda device=None: (9, 0))
            replace(torch.cuda, get_device_properties=lambda device=None: _H100)
            replace(torch.cuda, mem_get_info=lambda device=None: (80 << 30, 80 << 30), set_device=lambda device: None)
            replace(torch.Tensor, cuda=lambda tensor, *_, **__: tensor.clone())
            compute_version = tilelang.contrib.nvcc.get_target_compute_version
            replace(
                tilelang.contrib.nvcc,
                get_target_compute_version=lambda target=None: compute_version(target) if target else "9.0",
            )
            replace(tilelang.testing.requires_cuda, marks=lambda *_, **__: [])
        else:
            replace(torch, npu=SimpleNamespace(**device, set_op_timeout_ms=lambda milliseconds: None))
            replace(torch.npu, get_device_properties=lambda device=None: _ASCEND_950)
            replace(torch.Tensor, npu=lambda tensor, *_, **__: tensor.clone())
            sys.modules["torch_npu"] = ModuleType("torch_npu")
            undo.callback(sys.modules.pop, "torch_npu")
            replace(tilelang.testing.requires_ascend, marks=lambda *_, **__: [])
        for owner in (tilelang.profiler, tilelang.profiler.bench, tilelang.profiler.Profiler):
            replace(owner, do_bench=_no_benchmark)
        undo.enter_context(_OnCpu())
        yield
