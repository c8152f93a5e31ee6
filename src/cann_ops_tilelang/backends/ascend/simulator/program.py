"""Launches a lowered kernel in the model."""

import ctypes
import re
import struct
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import simulation
from cann_ops_tilelang.backends.ascend.lowering import Lowered
from cann_ops_tilelang.backends.ascend.simulator import build
from cann_ops_tilelang.backends.ascend.simulator.instrument import ENTRY, SOURCE_NAME, instrument
from cann_ops_tilelang.backends.simulator import signature
from cann_ops_tilelang.backends.simulator.fault import SimulatorFault

_COUNTS = ("gm_read_bytes", "gm_written_bytes", "copies", "vector_instructions", "simt_threads")
_FLOAT_FORMATS = {"float32": "=f4x", "float64": "=d"}
_model_lock = threading.Lock()  # the model's state is global


# These three mirror model/launch.h.
class _Region(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), *((name, ctypes.c_uint64) for name in ("begin", "size", "version_size")))


class _Request(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        ("tensors", ctypes.POINTER(_Region)),
        ("buffers", ctypes.POINTER(_Region)),
        ("ub_dump", ctypes.POINTER(ctypes.c_char)),
        *((name, ctypes.c_int64) for name in ("tensor_count", "buffer_count", "ub_bytes", "cores")),
    )


class _Outcome(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in (*_COUNTS, "core", "line", "dumped_bytes")),
        ("fault", ctypes.c_char_p),
        ("buffer", ctypes.c_char * 256),
        ("detail", ctypes.c_char * 1024),
    )


class Program:
    """A kernel built for the simulator."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered = lowered
        source = instrument(lowered.source, lowered.entry, len(lowered.entry_parameters))
        try:
            self._library = build.load_kernel(lowered.name, source)
        except RuntimeError as error:
            # The compiler finds the instructions that the model does not declare.
            line = re.search(rf"{SOURCE_NAME}:(\d+):\d+: +(?:error|required from|note: in instantiation)", str(error))
            reason = re.search(r"error: (.*)", str(error))
            if line is None or reason is None:
                raise
            raise self._fault("unmodelled", reason[1], int(line[1])) from error

    def run(self, arguments: Sequence[Any], indirect: Sequence[torch.Tensor] = ()) -> None:
        """Run every core on CPU tensors and report the launch, or raise `SimulatorFault`."""
        lowered = self.lowered
        values = signature.bind(lowered.parameters, arguments)
        cores = signature.evaluate(lowered.cores, values)
        if cores < 0:
            raise ValueError(f"{lowered.name} cannot run on {cores} cores")
        if config.should_print_kernel_source():
            print(lowered.source)

        tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
        tensors.update({f"indirect[{index}]": tensor for index, tensor in enumerate(indirect)})
        ub_dump = ctypes.create_string_buffer(lowered.ub_bytes)
        request = _Request(
            entry=ctypes.cast(self._library[ENTRY], ctypes.c_void_p),
            arguments=b"".join(_pack(parameter, values) for parameter in lowered.entry_parameters),
            tensors=_regions((name, tensor.data_ptr(), _span(tensor), 0) for name, tensor in tensors.items()),
            buffers=_regions((ub.name, ub.offset, ub.size, ub.version_size) for ub in lowered.ub_buffers),
            ub_dump=ub_dump,
            tensor_count=len(tensors),
            buffer_count=len(lowered.ub_buffers),
            ub_bytes=lowered.ub_bytes,
            cores=cores,
        )
        outcome = _Outcome()
        with _model_lock:
            build.load_model().ascend_sim_launch(ctypes.byref(request), ctypes.byref(outcome))
        if outcome.fault:
            raise self._fault(
                outcome.fault.decode(),
                outcome.detail.decode(errors="replace"),
                outcome.line,
                outcome.core,
                outcome.buffer.decode() or None,
                ub_dump.raw[: outcome.dumped_bytes],
            )
        counts = {"cores": cores, "ub_bytes": lowered.ub_bytes, **{name: getattr(outcome, name) for name in _COUNTS}}
        simulation.report(simulation.Launch(lowered.name, lowered.source, counts))

    def _fault(
        self, kind: str, detail: str, line: int, core: int | None = None, buffer: str | None = None, ub: bytes = b""
    ) -> SimulatorFault:
        layout = {each.name: range(each.offset, each.offset + each.size) for each in self.lowered.ub_buffers if ub}
        return SimulatorFault(self.lowered.name, kind, detail, self.lowered.source, line, core, buffer, ub, layout)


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
        raise TypeError(f"Ascend takes no scalar argument of type {parameter.dtype}, as {parameter.name} is")
    return struct.pack(_FLOAT_FORMATS[parameter.dtype], value)


def _span(tensor: torch.Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _regions(rows: Iterable[tuple[str, int, int, int]]) -> ctypes.Array[_Region]:
    regions = [_Region(name.encode(), *numbers) for name, *numbers in rows]
    return (_Region * len(regions))(*regions)
