"""Building, loading and launching CPU kernels."""

import ctypes
import functools
import json
import platform
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import cache, compiler, dry_run, locks
from cann_ops_tilelang.backends.cpu import isa, openmp, replay
from cann_ops_tilelang.backends.cpu.signature import Signature
from cann_ops_tilelang.backends.definition import Definition

_FOLDER = Path(__file__).parent
_FLAGS = (
    "-std=c++17",
    "-O3",
    "-w",
    "-ffp-contract=off",  # a product is fused only where the kernel says so
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-fwrapv",
)

# Below this much traffic for each, waking another thread costs more than it saves.
_BYTES_PER_THREAD = 96 << 10

# A smaller result is likely to be still cached when the next operator reads it.
_SMALLEST_STREAMED = 8 << 20
# Streaming goes at the speed of memory. A kernel that reads little is faster without it while a usual L3 holds both.
_SMALLEST_STREAMED_WITH_FEW_READS = 20 << 20


class Kernel:
    """A loaded kernel."""

    def __init__(self, definition: Definition, instructions: isa.InstructionSet) -> None:
        entry = _fetch(definition, instructions)
        self.source = (entry / "kernel.cc").read_text()
        signature = Signature(*json.loads((entry / "signature.json").read_bytes()))
        self._dense, self._tensors = signature.positions("dense"), signature.positions("dense", "strided")
        self._sizes, self._strides = signature.sizes, signature.strides
        self._pack = struct.Struct(f"Pqq{signature.struct_format()}").pack
        self._parallel = openmp.parallel_entry()
        self._launch = ctypes.CDLL(str(entry / "kernel.so")).launch
        self._launch.restype = None

    def __call__(self, tasks: int, traffic: int, *arguments: Any) -> None:
        """Run tasks 0 to `tasks - 1`, which move about `traffic` bytes between them.

        A tensor that the kernel declares dense is copied if it is not. One that it does not use may be `None`.
        """
        if config.should_print_kernel_source():
            print(self.source)
        tensors = list(arguments)  # keeps the copies alive
        for position in self._dense:
            if tensors[position] is not None:
                tensors[position] = tensors[position].contiguous()
        values = tensors.copy()
        for position in self._tensors:
            values[position] = 0 if tensors[position] is None else tensors[position].data_ptr()
        for position, axis in self._sizes:
            values.append(tensors[position].shape[axis])
        for position, axis in self._strides:
            values.append(tensors[position].stride(axis))
        header = [self._parallel, threads_for(tasks, traffic), tasks]
        if replay.recording.launches is not None:
            pointers = [len(header) + position for position in self._tensors if tensors[position] is not None]
            replay.recording.launches.append(replay.Launch(self._launch, self._pack, header + values, pointers))
        self._launch(self._pack(*header, *values))


def threads_for(tasks: int, traffic: int) -> int:
    """Return how many threads a launch uses."""
    return min(config.cpu_threads(), tasks, traffic // _BYTES_PER_THREAD) or 1


def should_stream(result: torch.Tensor, row_bytes: int, reads_little: bool = False) -> bool:
    """Tell whether a kernel should write `result` past the caches, which takes rows of whole cache lines."""
    smallest = _SMALLEST_STREAMED_WITH_FEW_READS if reads_little else _SMALLEST_STREAMED
    return result.nbytes >= smallest and row_bytes % 64 == 0 and result.data_ptr() % 64 == 0


def kernel(module: str, function: str, *parameters: Any) -> Callable[..., None]:
    """Return the `Kernel` that `module.function(*parameters)` defines, building it if the cache lacks it."""
    if (wanted := dry_run.state.wanted) is not None:
        return lambda *_: wanted.append(Definition(module, function, parameters))
    return _load(module, function, parameters, isa.current())


@functools.cache
def _load(module: str, function: str, parameters: tuple[Any, ...], instructions: isa.InstructionSet) -> Kernel:
    return Kernel(Definition(module, function, parameters), instructions)


def _fetch(definition: Definition, instructions: isa.InstructionSet) -> Path:
    cxx = compiler.find()
    flags = (*_FLAGS, *instructions.flags, f"-DTL_REGISTER_LANES={instructions.lanes // 2}")

    def build(folder: Path) -> None:
        with locks.tilelang:
            from cann_ops_tilelang.backends.cpu.lowering import lower

            source, signature = lower(definition, instructions.lanes)
        (folder / "kernel.cc").write_text(source)
        (folder / "signature.json").write_text(json.dumps(signature))
        cxx.build_library([folder / "kernel.cc"], folder / "kernel.so", [*flags, f"-I{_FOLDER / 'include'}"])

    # The flags name every extension that the code may use, so processors of one level can share a cache.
    processor = platform.system(), platform.machine(), platform.libc_ver(), isa.supported()[0].name
    key = definition.key(_FOLDER) | {"compiler": cxx, "flags": flags, "processor": processor}
    return cache.fetch(f"cpu-{definition.function}", key, build)
