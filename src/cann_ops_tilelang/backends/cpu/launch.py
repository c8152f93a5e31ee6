"""Building, loading and launching CPU kernels."""

import ctypes
import functools
import json
import platform
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ParamSpec

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import cache, compiler, dry_run, locks, sources, toolchain
from cann_ops_tilelang.backends.cpu import batches, headers, isa, openmp, replay
from cann_ops_tilelang.backends.cpu.signature import Signature
from cann_ops_tilelang.backends.definition import Definition

_Parameters = ParamSpec("_Parameters")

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

_LARGEST_CLEARED_BY_ONE_THREAD = 1 << 20
_RANGE = struct.Struct("Pq")


class Kernel:
    """A loaded kernel."""

    def __init__(self, definition: Definition, instructions: isa.InstructionSet) -> None:
        with _fetch(definition, instructions) as entry:
            self.source = (entry / "kernel.cc").read_text()
            signature = Signature(*json.loads((entry / "signature.json").read_bytes()))
            self._launch = compiler.load_library(entry / "kernel.so").launch
        self._dense, self._tensors = signature.positions("dense"), signature.positions("dense", "strided")
        self._sizes, self._strides = signature.sizes, signature.strides
        self._pack = struct.Struct(f"Pqq{signature.struct_format()}").pack
        self._parallel = openmp.parallel_entry()
        self._launch.restype = None

    def __call__(self, tasks: int, traffic: int, *arguments: Any) -> None:
        """Run tasks 0 to `tasks - 1`, which move about `traffic` bytes between them.

        A tensor that the kernel declares dense is copied if it is not. One that it does not use may be `None`.
        """
        if config.should_print_kernel_source():
            print(self.source)
        with replay.unwatched():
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
        replay.launch(self._launch, self._pack, header + values, [len(header) + each for each in self._tensors])


def clear(tensor: torch.Tensor) -> None:
    """Zero a contiguous tensor. A small one is zeroed as a launch, so that its call can be replayed."""
    if tensor.nbytes > _LARGEST_CLEARED_BY_ONE_THREAD:
        tensor.zero_()
    elif tensor.nbytes:
        with replay.unwatched():
            address = tensor.data_ptr()
        replay.launch(_clear, _RANGE.pack, [address, tensor.nbytes], [0])


def _clear(packed: bytes) -> None:
    address, size = _RANGE.unpack(packed)
    ctypes.memset(address, 0, size)


def threads_for(tasks: int, traffic: int) -> int:
    """Return how many threads a launch uses."""
    return min(config.cpu_threads(), tasks, traffic // _BYTES_PER_THREAD) or 1


def should_stream(result: torch.Tensor, row_bytes: int, *others: torch.Tensor, reads_little: bool = False) -> bool:
    """Tell whether a kernel should write its largest result, and any `others`, past the caches.

    That takes rows of whole cache lines.
    """
    smallest = _SMALLEST_STREAMED_WITH_FEW_READS if reads_little else _SMALLEST_STREAMED
    if result.nbytes < smallest or row_bytes % replay.CACHE_LINE:
        return False
    with replay.unwatched():  # a call is repeated only on tensors that are aligned alike
        return all(each.data_ptr() % replay.CACHE_LINE == 0 for each in (result, *others))


def kernel(factory: Callable[_Parameters, Any]) -> Callable[_Parameters, Callable[..., None]]:
    """Decorate a function that returns a `T.prim_func`, so that it returns that as a `Kernel`, built or cached."""
    define: Any = functools.lru_cache(maxsize=None, typed=True)(functools.partial(Definition.of, factory))

    @functools.wraps(factory)
    def load(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> Callable[..., None]:
        definition = define(*arguments, **keywords)
        if (wanted := dry_run.state.wanted) is not None:
            return lambda *_: wanted.append(definition)
        return _load(definition, isa.current())

    return load


@functools.cache
def _load(definition: Definition, instructions: isa.InstructionSet) -> Kernel:
    if batches.forecasts and _is_awaited(definition, instructions) and (batch := batches.foreseen_with(definition)):
        _build_together(batch, instructions)
    return Kernel(definition, instructions)


# No batch takes a kernel twice. If it failed, or the cache does not keep it, every further miss would start another.
_batched: set[tuple[Definition, isa.InstructionSet]] = set()


def _is_awaited(definition: Definition, instructions: isa.InstructionSet) -> bool:
    return (definition, instructions) not in _batched and cache.would_build(*_identity(definition, instructions))


def _build_together(batch: batches.Batch, instructions: isa.InstructionSet) -> None:
    def build_one(definition: Definition) -> None:
        with _fetch(definition, instructions):
            pass

    missing = [each for each in batch.kernels if _is_awaited(each, instructions)]
    if len(missing) > 1:
        prepare = functools.partial(headers.precompile, compiler.find(), _flags(instructions))
        batches.build(batch._replace(kernels=missing), prepare, build_one)
        _batched.update((each, instructions) for each in missing)


def _fetch(definition: Definition, instructions: isa.InstructionSet) -> AbstractContextManager[Path]:
    def build(folder: Path) -> None:
        toolchain.load()
        with locks.tilelang:
            from cann_ops_tilelang.backends.cpu.lowering import lower

            source, signature = lower(definition, instructions.lanes)
        (folder / "kernel.cc").write_text(source)
        (folder / "signature.json").write_text(json.dumps(signature))
        cxx, flags = compiler.find(), _flags(instructions)
        cxx.build_library([folder / "kernel.cc"], folder / "kernel.so", [*flags, *headers.search_flags(cxx, flags)])

    return cache.fetch(*_identity(definition, instructions), build)


def _flags(instructions: isa.InstructionSet) -> tuple[str, ...]:
    return (*_FLAGS, *instructions.flags, f"-DTL_REGISTER_LANES={instructions.lanes // 2}")


def _identity(definition: Definition, instructions: isa.InstructionSet) -> tuple[str, dict[str, object]]:
    """Return a kernel's name and key in the cache."""
    # The flags name every extension that the code may use, so processors of one level can share a cache.
    processor = platform.system(), platform.machine(), platform.libc_ver(), isa.supported()[0].name
    key = {
        "headers": sources.folder_digest(headers.FOLDER, "**/*"),
        "compiler": compiler.find(),
        "flags": _flags(instructions),
        "processor": processor,
    }
    return f"cpu-{definition.function}", definition.key() | key
