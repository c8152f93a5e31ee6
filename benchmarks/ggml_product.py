"""llama.cpp's matrix product, called through ctypes, as a rival for `quantized_products.py`."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

TYPES = {"Q8_0": 8, "MXFP4": 39}

_FP32 = 0
_CONTEXT_BYTES = 1 << 20
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_int64


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", _POINTER), ("has_no_data", ctypes.c_bool))


class Ggml:
    """The libraries of one build."""

    def __init__(self, folder: Path) -> None:
        ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self._backend = self._call("backend_cpu_init")
        self._call("backend_cpu_set_n_threads", self._backend, torch.get_num_threads())
        self._plain = self._call("backend_cpu_buffer_type")
        self._device = self._call("backend_get_device", self._backend)
        registry = self._call("backend_cpu_reg")
        address = self._call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
        further = ctypes.CFUNCTYPE(ctypes.POINTER(_POINTER), _POINTER)(address.value)(self._device)
        # llama.cpp prefers these, in which weights are repacked for the processor.
        self._buffer_types = []
        while entry := further[len(self._buffer_types)]:
            self._buffer_types.append(_POINTER(entry))
        self._buffer_types.append(self._plain)

    def weights(self, kind: str, matrix: torch.Tensor, copies: int) -> list[_POINTER]:
        """Quantize an fp32 matrix, and load that many copies as llama.cpp would."""
        height, width = matrix.shape
        data = torch.empty(matrix.nbytes, dtype=torch.uint8)
        self._call("quantize_chunk", TYPES[kind], matrix.data_ptr(), data.data_ptr(), 0, height, width, 0)
        return [self._loaded(TYPES[kind], height, width, data) for _ in range(copies)]

    def product(self, weight: _POINTER, x: torch.Tensor, height: int) -> Callable[[], torch.Tensor]:
        """Return a call that multiplies fp32 rows by a weight. Its graph and its result are made once, here."""
        context = self._context()
        rows = self._call("new_tensor_2d", context, _FP32, x.shape[1], len(x))
        y, graph = self._call("mul_mat", context, weight, rows), self._call("new_graph", context)
        self._call("build_forward_expand", graph, y)
        self._call("backend_alloc_ctx_tensors_from_buft", context, self._plain)
        self._call("backend_tensor_set", rows, x.data_ptr(), 0, x.nbytes)
        memory = (ctypes.c_float * (len(x) * height)).from_address(self._call("get_data", y).value or 0)
        result = torch.frombuffer(memory, dtype=torch.float32).view(len(x), height)
        compute, backend = self._library.ggml_backend_graph_compute, self._backend

        def run() -> torch.Tensor:
            compute(backend, graph)
            return result

        return run

    def _loaded(self, code: int, height: int, width: int, data: torch.Tensor) -> _POINTER:
        for buffer_type in self._buffer_types:
            context = self._context()
            weight = self._call("new_tensor_2d", context, code, width, height)
            buffer = self._call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
            trial = self._call("mul_mat", context, weight, self._call("new_tensor_2d", context, _FP32, width, 1))
            if self._call("backend_dev_supports_op", self._device, trial, result=ctypes.c_bool):
                self._call("backend_tensor_set", weight, data.data_ptr(), 0, self._call("nbytes", weight))
                return weight
            self._call("backend_buffer_free", buffer)
        raise ValueError(f"ggml has no product for a weight of {height} x {width}")

    def _context(self) -> _POINTER:
        return self._call("init", _ContextOptions(_CONTEXT_BYTES, None, True))

    def _call(self, name: str, *arguments: Any, result: Any = _POINTER) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = result
        returned = function(*(_SIZE(each) if isinstance(each, int) else each for each in arguments))
        return _POINTER(returned) if result is _POINTER else returned
