"""Launches a lowered kernel in a simulator's model."""

import ctypes
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import locks, simulation
from cann_ops_tilelang.backends.simulator import signature
from cann_ops_tilelang.backends.simulator.build import Model
from cann_ops_tilelang.backends.simulator.fault import SimulatorFault
from cann_ops_tilelang.backends.simulator.rewriting import ENTRY, SOURCE_NAME, with_entry

_Lowered = TypeVar("_Lowered", bound=signature.Generated)

_FLOAT_FORMATS = {"float32": "=f4x", "float64": "=d"}
_MOST_COUNTS = 8
_model_lock = locks.fork_safe()  # a model's state is global


# These three mirror driver.h.
class _Region(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        *((name, ctypes.c_uint64) for name in ("begin", "size", "version_size", "element_bits")),
    )


class _Request(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        ("tensors", ctypes.POINTER(_Region)),
        ("buffers", ctypes.POINTER(_Region)),
        ("dump", ctypes.POINTER(ctypes.c_char)),
        *((name, ctypes.c_int64) for name in ("tensor_count", "buffer_count", "memory_bytes")),
        *((name, ctypes.c_int64 * 3) for name in ("grid", "threads")),
    )


class _Outcome(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("core", "line", "dumped_bytes")),
        ("fault", ctypes.c_char_p),
        ("buffer", ctypes.c_char * 256),
        ("detail", ctypes.c_char * 1024),
        ("counts", ctypes.c_int64 * _MOST_COUNTS),
    )


class Region(NamedTuple):
    """The bytes of a tensor, or of a buffer on the chip."""

    name: str
    begin: int
    size: int
    version_size: int = 0
    """Of one copy, where a pipeline keeps several."""
    element_bits: int = 8


class Geometry(NamedTuple):
    """How one launch lies on the device."""

    grid: Sequence[int]
    threads: Sequence[int]
    memory_bytes: int
    buffers: Sequence[Region]
    counts: Mapping[str, int]
    """What the record says of it."""


class Program(ABC, Generic[_Lowered]):
    """A kernel built for a simulator."""

    model: ClassVar[Model]
    counted: ClassVar[Sequence[str]]
    """The counts in the model's outcome."""
    unit: ClassVar[str] = "core"
    """What a fault's `core` counts."""

    def __init__(self, lowered: _Lowered, instrumented: str, templates: Sequence[Path] = ()) -> None:
        self.lowered = lowered
        source = with_entry(instrumented, lowered.entry, len(lowered.entry_parameters))
        try:
            self._library = self.model.load_kernel(lowered.name, source, templates)
        except (RuntimeError, OSError) as error:
            if not (missing := _what_is_missing(str(error))):
                raise
            detail, line = missing
            raise SimulatorFault(
                lowered.name, "unmodelled", detail, lowered.source, line, None, None, b"", {}
            ) from None

    @abstractmethod
    def geometry(self, values: Mapping[str, Any]) -> Geometry:
        """Return that of a launch with these parameters and symbols."""

    def run(self, arguments: Sequence[Any], indirect: Sequence[torch.Tensor] = ()) -> None:
        """Run on CPU tensors and report the launch, or raise `SimulatorFault`."""
        self.launch(signature.bind(self.lowered.parameters, arguments), indirect)

    def launch(self, values: dict[str, Any], indirect: Sequence[torch.Tensor]) -> None:
        """Do the same, given the value of each parameter and symbol."""
        lowered = self.lowered
        geometry = self.geometry(values)
        if config.should_print_kernel_source():
            print(lowered.source)

        tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
        tensors.update({f"indirect[{index}]": tensor for index, tensor in enumerate(indirect)})
        dump = ctypes.create_string_buffer(geometry.memory_bytes)
        request = _Request(
            entry=ctypes.cast(self._library[ENTRY], ctypes.c_void_p),
            arguments=b"".join(_pack(parameter, values) for parameter in lowered.entry_parameters),
            tensors=_regions(_region_of(name, tensor) for name, tensor in tensors.items()),
            buffers=_regions(geometry.buffers),
            dump=dump,
            tensor_count=len(tensors),
            buffer_count=len(geometry.buffers),
            memory_bytes=geometry.memory_bytes,
            grid=tuple(geometry.grid),
            threads=tuple(geometry.threads),
        )
        outcome = _Outcome()
        launch = self.model.library()[f"{self.model.backend}_sim_launch"]
        with _model_lock:
            launch(ctypes.byref(request), ctypes.byref(outcome))
        if outcome.fault:
            memory = dump.raw[: outcome.dumped_bytes]
            layout = {name: range(offset, offset + size) for name, offset, size, *_ in geometry.buffers if memory}
            kind, detail = outcome.fault.decode(), outcome.detail.decode(errors="replace")
            place = lowered.source, outcome.line, outcome.core, outcome.buffer.decode() or None
            raise SimulatorFault(lowered.name, kind, detail, *place, memory, layout, self.unit)
        counts = {**geometry.counts, **dict(zip(self.counted, outcome.counts, strict=False))}
        simulation.report(simulation.Launch(lowered.name, lowered.source, counts))


def _what_is_missing(output: str) -> tuple[str, int] | None:
    """Return what the compiler or the loader did not find in the model, and the line that needs it, or 0."""
    if symbol := re.search(r"undefined symbol: (\w+)", output):
        return f"{symbol[1]} is not modelled", 0
    if line := re.search(
        rf"{SOURCE_NAME}:(\d+):\d+: +(?:(?:fatal )?error|required from|note: in instantiation)", output
    ):
        return _first_error(output), int(line[1])
    if line := re.search(rf"from {SOURCE_NAME}:(\d+)", output):
        return "the header of this line is not modelled", int(line[1])
    return None


def _first_error(compiler_output: str) -> str:
    """Name what the compiler's first error is about."""
    error = compiler_output.partition("error: ")[2].partition("\n")[0].replace("‘", "'").replace("’", "'")
    if assertion := re.match(r"static.assert\w* failed(?: due to .*')?:? (.*)", error):
        return assertion[1]
    if header := re.match(r"'?([\w./]+)(?:: No such file|' file not found)", error):
        return f"the header {header[1]} is not modelled"
    if call := re.search(r"call (?:to|of overloaded) '([^(']+)", error):
        return f"{call[1]} is not modelled for these arguments"
    if name := re.search(r"(?:named|identifier|name) '(.+?)'", error) or re.match(
        r"'([\w:]+)' (?:is|was|in|does|has) ", error
    ):
        return f"{name[1]} is not modelled"
    return "an operation of this line is not modelled for its types"


def _pack(parameter: signature.Parameter, values: dict[str, Any]) -> bytes:
    """Return an argument of the generated function as eight bytes."""
    if parameter.name not in values:
        raise ValueError(f"no argument gives the value of {parameter.name}")
    value = values[parameter.name]
    if value is None:
        raise TypeError(f"{parameter.name} must be a tensor, because the kernel uses it, got None")
    if isinstance(value, torch.Tensor):
        return struct.pack("=Q", value.data_ptr())
    if "float" not in parameter.dtype:
        return struct.pack("=Q", value % 2**64)
    if parameter.dtype not in _FLOAT_FORMATS:
        raise TypeError(f"the simulator takes no scalar argument of type {parameter.dtype}, as {parameter.name} is")
    return struct.pack(_FLOAT_FORMATS[parameter.dtype], value)


def _region_of(name: str, tensor: torch.Tensor) -> Region:
    """Return the bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return Region(name, tensor.data_ptr(), size, size, 8 * tensor.element_size())


def _regions(rows: Iterable[Region]) -> ctypes.Array[_Region]:
    regions = [_Region(name.encode(), *numbers) for name, *numbers in rows]
    return (_Region * len(regions))(*regions)
