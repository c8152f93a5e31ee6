"""A lowered kernel in the model of Ascend."""

import functools
import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cann_ops_tilelang.backends.ascend.limits import CUBE_BYTES
from cann_ops_tilelang.backends.ascend.lowering import Lowered
from cann_ops_tilelang.backends.ascend.simulator.instrument import instrument
from cann_ops_tilelang.backends.simulator import driver, signature
from cann_ops_tilelang.backends.simulator.build import Model

# The model and a fault's dump have all memories in one range of addresses. This mirrors model/memory.h.
_START = {memory: index * 512 * 1024 for index, memory in enumerate(("UB", "L1", "L0A", "L0B", "L0C", "SS"))}
_VECTOR_CORES_AND_CUBES = {"vector": (1, 0), "cube": (0, 1), "mix": (2, 1)}


class Program(driver.Program[Lowered]):
    """It is built with TileLang's own Ascend templates."""

    model = Model("ascend", Path(__file__).parent)
    counted = (
        *("gm_read_bytes", "gm_written_bytes", "copies", "vector_instructions", "simt_threads"),
        *("l0_loaded_bytes", "matrix_instructions", "multiply_adds"),
    )

    def __init__(self, lowered: Lowered) -> None:
        spec = importlib.util.find_spec("tilelang")
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError("the simulator needs the headers of the package tilelang")
        super().__init__(lowered, instrument(lowered.source), [Path(spec.origin).parent / "src"])

    def geometry(self, values: Mapping[str, Any]) -> driver.Geometry:
        lowered = self.lowered
        cores = signature.evaluate(lowered.cores, values)
        if cores < 0:
            raise ValueError(f"{lowered.name} cannot run on {cores} cores")
        lowered.require_buffers_fit(values)
        ub_bytes, buffers = signature.evaluate(lowered.ub_bytes, values), self._buffers(values)
        memory_bytes = max([ub_bytes, *(buffer.begin + buffer.size for buffer in buffers)])
        (kind,) = re.findall(rf"__global__ __(\w+)__.* {lowered.entry}\(", lowered.source)
        units = _VECTOR_CORES_AND_CUBES[kind]
        return driver.Geometry([cores], units, memory_bytes, buffers, {"cores": cores, "ub_bytes": ub_bytes})

    def _buffers(self, values: Mapping[str, Any]) -> list[driver.Region]:
        value = functools.partial(signature.evaluate, values=values)
        buffers = [
            driver.Region(ub.name, value(ub.offset), value(ub.size), value(ub.version_size), ub.element_bits)
            for ub in self.lowered.ub_buffers
        ]
        for buffer in self.lowered.cube_buffers:
            begin, size = _START[buffer.memory] + value(buffer.offset), value(buffer.size)
            buffers.append(driver.Region(buffer.name, begin, size, size, buffer.element_bits))
        if "gemm_l1<" in self.lowered.source:  # a product of buffers in L1 takes L0A and L0B without allocating them
            buffers += [driver.Region(l0, _START[l0], CUBE_BYTES[l0], CUBE_BYTES[l0]) for l0 in ("L0A", "L0B")]
        return sorted((buffer for buffer in buffers if buffer.size > 0), key=lambda buffer: buffer.begin)
