"""Process-wide settings. A change applies from the next call, also of a function that is already compiled."""

import functools
import math
import os
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

__all__ = [
    "clear_runtime_caches",
    "get_amax_clamp_for_quant",
    "get_cpu_pool_limit",
    "get_device",
    "get_num_ai_cores",
    "get_num_vector_cores",
    "get_token_alignment",
    "is_ascend_available",
    "is_compilation_allowed",
    "is_cuda_available",
    "require_ascend",
    "reset_runtime_config",
    "set_amax_clamp_for_quant",
    "set_compilation_allowed",
    "set_cpu_pool_limit",
    "set_num_ai_cores",
    "set_token_alignment",
    "should_print_kernel_source",
]

_Function = TypeVar("_Function", bound=Callable[..., object])

_VECTOR_CORES_VARIABLE = "OPS_TILELANG_NUM_VECTOR_CORES"
_SIMULATED_CORES = {"ascend": 36, "cuda": 132}
_DEFAULT_CLAMPS = {"e4m3": 1e-4, "e2m1": 6 * 2.0**-126}
_DEFAULT_E4M3_SF_CLAMPS = {"e4m3": 448 * 2.0**-9, "e2m1": 6 * 2.0**-9}


class _Settings:
    def __init__(self) -> None:
        self.ai_cores: int | None = None
        self.token_alignment = 128
        self.clamps = dict(_DEFAULT_CLAMPS)
        self.e4m3_sf_clamps = dict(_DEFAULT_E4M3_SF_CLAMPS)
        self.cpu_pool_limit = 1 << 30
        self.may_compile = True


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # Set by `simulate`. Dynamo traces and guards a thread-local attribute, but not a ContextVar.
        self.simulated: str | None = None


_settings = _Settings()
thread_state = _ThreadState()


def _constant_when_compiled(function: _Function) -> _Function:
    """Do what `torch.compiler.assume_constant_result` does, without its import of Dynamo, which takes seconds."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@functools.cache
def _has_ascend() -> bool:
    return os.path.exists("/dev/davinci_manager") and hasattr(torch, "npu")


@_constant_when_compiled
def is_ascend_available() -> bool:
    """Tell whether this machine has an Ascend driver and `torch_npu` is loaded."""
    return _has_ascend()


@_constant_when_compiled
def is_cuda_available() -> bool:
    """Tell whether PyTorch has an NVIDIA GPU."""
    return torch.version.hip is None and torch.cuda.is_available()


def require_ascend() -> None:
    """Raise `RuntimeError` unless `is_ascend_available()`."""
    if not is_ascend_available():
        raise RuntimeError("no Ascend runtime: it needs the driver (/dev/davinci_manager), CANN and torch_npu")


def get_device() -> torch.device:
    """Return the current NPU or GPU with its index, or the CPU in a simulation and on a machine without one."""
    if thread_state.simulated is None and is_ascend_available():
        return torch.device("npu", _current_npu())
    if thread_state.simulated is None and is_cuda_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def get_num_ai_cores(device_index: int | None = None) -> int:
    """Return the AI cores of the NPU or the SMs of the GPU, real or simulated, else PyTorch's thread count.

    The override of `set_num_ai_cores` applies only when `device_index` is `None`.
    """
    if device_index is None and _settings.ai_cores is not None:
        return _settings.ai_cores
    return _hardware_cores(device_index)


def set_num_ai_cores(num_ai_cores: int) -> None:
    """Use at most this many AI cores, SMs or CPU threads. It may not exceed what the hardware has."""
    _require_int("num_ai_cores", num_ai_cores)
    available = _hardware_cores(None)
    if not 1 <= num_ai_cores <= available:
        raise ValueError(f"num_ai_cores must be from 1 to {available}, got {num_ai_cores}")
    _settings.ai_cores = num_ai_cores


def get_num_vector_cores(device_index: int | None = None) -> int:
    """Return `OPS_TILELANG_NUM_VECTOR_CORES` if it is set, else twice `get_num_ai_cores(device_index)`."""
    return _vector_cores(get_num_ai_cores(device_index))


def npu_vector_cores(device_index: int) -> int:
    """Return the vector cores that kernels use on one NPU. The override holds for the current device alone."""
    if not is_ascend_available():  # only fake tensors get this far
        return _vector_cores(_settings.ai_cores or _SIMULATED_CORES["ascend"])
    is_current = device_index == torch.get_device_module("npu").current_device()
    return _vector_cores((_settings.ai_cores if is_current else None) or _npu_cores(device_index))


def gpu_cores(device_index: int) -> int:
    """Return the SMs of one GPU over which sums are spread. The override holds for the current device alone."""
    if not is_cuda_available():  # only fake tensors get this far
        return _settings.ai_cores or _SIMULATED_CORES["cuda"]
    if _settings.ai_cores is not None and device_index == torch.cuda.current_device():
        return _settings.ai_cores
    return _gpu_cores(device_index)


def cpu_threads() -> int:
    """Return the threads that CPU kernels may use: PyTorch's count, lowered by either core setting."""
    threads = torch.get_num_threads()
    cores = _settings.ai_cores or threads
    return min(threads, cores, _vector_cores(cores))


def cpu_settings() -> tuple[object, ...]:
    """Return a value that changes with every setting that a CPU launch reads, but for PyTorch's thread count."""
    # The dictionary behind `os.environ`, whose own look-up of a missing name takes as long as a small kernel.
    read = vars(os.environ)["_data"].get
    return (
        _settings.ai_cores,
        read(b"OPS_TILELANG_CPU_ISA"),
        read(b"OPS_TILELANG_NUM_VECTOR_CORES"),
        read(b"OPS_TILELANG_PRINT_KERNEL_SOURCE"),
    )


def should_print_kernel_source() -> bool:
    """Tell whether `OPS_TILELANG_PRINT_KERNEL_SOURCE` asks for the generated source at each launch."""
    return _is_on("OPS_TILELANG_PRINT_KERNEL_SOURCE")


def is_quiet() -> bool:
    """Tell whether `OPS_TILELANG_QUIET` asks for no word of the builds that a call waits for."""
    return _is_on("OPS_TILELANG_QUIET")


def is_compilation_allowed() -> bool:
    """Tell whether a kernel that no cache holds may be built. `OPS_TILELANG_NO_COMPILE` forbids it too."""
    return _settings.may_compile and not _is_on("OPS_TILELANG_NO_COMPILE")


def set_compilation_allowed(allowed: bool) -> None:
    """With `False`, a call that would have to build a kernel raises `RuntimeError` instead."""
    if not isinstance(allowed, bool):
        raise TypeError(f"allowed must be a bool, got {type(allowed).__name__}")
    _settings.may_compile = allowed


def get_token_alignment() -> int:
    """Return the multiple to which callers pad token counts. No operator requires it."""
    return _settings.token_alignment


def set_token_alignment(token_alignment: int) -> None:
    """Set the value of `get_token_alignment`."""
    _require_int("token_alignment", token_alignment)
    if token_alignment <= 0:
        raise ValueError(f"token_alignment must be positive, got {token_alignment}")
    _settings.token_alignment = token_alignment


def get_amax_clamp_for_quant(fmt: str, use_e4m3_sf: bool = False) -> float:
    """Return the floor on a block's largest magnitude in casts to `fmt`, `"e4m3"` or `"e2m1"`.

    Casts with e4m3 scales have a floor of their own.
    """
    _require_format(fmt)
    return (_settings.e4m3_sf_clamps if use_e4m3_sf else _settings.clamps)[fmt]


def set_amax_clamp_for_quant(fmt: str, clamp_min_value: float, *, use_e4m3_sf: bool = False) -> None:
    """Set the value of `get_amax_clamp_for_quant(fmt, use_e4m3_sf)`."""
    _require_format(fmt)
    value = float(clamp_min_value)
    if not (math.isfinite(value) and value > 0):
        raise ValueError(f"clamp_min_value must be finite and positive, got {clamp_min_value!r}")
    (_settings.e4m3_sf_clamps if use_e4m3_sf else _settings.clamps)[fmt] = value


def get_cpu_pool_limit() -> int:
    """Return how many bytes of freed CPU results are kept for reuse."""
    return _settings.cpu_pool_limit


def set_cpu_pool_limit(num_bytes: int) -> None:
    """Keep at most `num_bytes` of freed CPU results for reuse. With 0, results come from PyTorch's allocator."""
    _require_int("num_bytes", num_bytes)
    if num_bytes < 0:
        raise ValueError(f"num_bytes must not be negative, got {num_bytes}")
    _settings.cpu_pool_limit = num_bytes


def clear_runtime_caches() -> None:
    """Forget what was asked of the hardware. Settings and built kernels stay."""
    _has_ascend.cache_clear()
    _query_npu_cores.cache_clear()


def reset_runtime_config() -> None:
    """Restore every default and clear the caches. The environment is untouched."""
    vars(_settings).update(vars(_Settings()))
    clear_runtime_caches()


def _hardware_cores(device_index: int | None) -> int:
    if thread_state.simulated is not None:
        return _SIMULATED_CORES[thread_state.simulated]
    if is_ascend_available():
        return _npu_cores(_current_npu() if device_index is None else device_index)
    if is_cuda_available():
        return _gpu_cores(torch.cuda.current_device() if device_index is None else device_index)
    return _torch_threads()


def _vector_cores(ai_cores: int) -> int:
    text = os.environ.get(_VECTOR_CORES_VARIABLE)
    if text is None:
        return 2 * ai_cores
    if not (text.strip().isdecimal() and 1 <= int(text) <= 2 * ai_cores):
        raise ValueError(f"{_VECTOR_CORES_VARIABLE} must be an integer from 1 to {2 * ai_cores}, got {text!r}")
    return int(text)


@_constant_when_compiled  # Dynamo guards every graph on the thread count
def _torch_threads() -> int:
    return torch.get_num_threads()


def _current_npu() -> int:
    return torch.get_device_module("npu").current_device()


@_constant_when_compiled
def _npu_cores(device_index: int) -> int:
    return _query_npu_cores(device_index)


@functools.cache
def _query_npu_cores(device_index: int) -> int:
    cores = getattr(torch.get_device_module("npu").get_device_properties(device_index), "cube_core_num", None)
    if not cores:
        raise RuntimeError(f"torch_npu reports no cube_core_num for device {device_index}")
    return int(cores)


@_constant_when_compiled
def _gpu_cores(device_index: int) -> int:
    return torch.cuda.get_device_properties(device_index).multi_processor_count


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def _require_int(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")


def _require_format(fmt: str) -> None:
    if fmt not in _DEFAULT_CLAMPS:
        raise ValueError(f"fmt must be 'e4m3' or 'e2m1', got {fmt!r}")
