"""Where each buffer of a kernel lies in UB, and in the Cube's memories.

TileLang merges the buffers of a memory into one array and keeps no map. Its plan depends only on the allocations, so
the map comes from merging a copy of the kernel in which each allocation is followed by a pointer to its first byte.
"""

import math
from dataclasses import dataclass
from typing import Any

from cann_ops_tilelang.backends.simulator.signature import Expression, describe
from cann_ops_tilelang.backends.simulator.tir import nodes

_MERGE_PASS = "tl.MergeUBAllocations"
_MARKER = "first_byte"
_MEMORIES = {
    "shared": "UB",
    "shared.l1": "L1",
    "shared.l0a": "L0A",
    "shared.l0b": "L0B",
    "shared.l0c": "L0C",
    "shared.ss": "SS",
}


@dataclass(frozen=True)
class UbBuffer:
    """A buffer's bytes in UB. Buffers that are never live together may overlap."""

    name: str
    offset: Expression
    size: Expression
    version_size: Expression  # of one copy, where a pipeline keeps several
    element_bits: int = 8


@dataclass(frozen=True)
class CubeBuffer:
    """A buffer's bytes in L1, L0A, L0B or L0C, or in SS, through which the Cube and its vector cores pass scalars."""

    memory: str
    name: str
    offset: Expression
    size: Expression
    element_bits: int = 8


class LayoutRecorder:
    """Watches one lowering, and then holds each kernel's `buffers` in UB and `cube_buffers`, and the `simt_kernels`."""

    def __init__(self, prim_func: Any) -> None:
        self.buffers: dict[str, list[UbBuffer]] = {}
        self.cube_buffers: dict[str, list[CubeBuffer]] = {}
        self.simt_kernels: set[str] = set()
        declared = [node.buffer for node in nodes(prim_func.body, "AllocBuffer")]
        declared += [buffer for block in nodes(prim_func.body, "SBlock") for buffer in block.alloc_buffers]
        self._declared = [buffer for buffer in declared if _memory(buffer) == "UB"]

    def instrument(self) -> Any:
        """Return the instrument to give to the lowering's `PassContext`."""
        from tilelang import tvm

        recorder = self

        @tvm.instrument.pass_instrument
        class Instrument:
            def run_before_pass(self, module: Any, info: Any) -> None:
                if info.name == _MERGE_PASS:
                    for name, function in module.functions.items():
                        recorder._record(name.name_hint, function)

        return Instrument()

    def _record(self, kernel: str, function: Any) -> None:
        if any(block.name_hint == "SIMT_VF" for block in nodes(function.body, "SBlock")):
            self.simt_kernels.add(kernel)
        self.buffers[kernel], self.cube_buffers[kernel] = [], []
        for buffer, offset in _placed(function):
            name, memory, size, bits = buffer.data.name, _memory(buffer), _bytes(buffer), buffer.dtype.bits
            if memory == "UB":
                self.buffers[kernel].append(UbBuffer(name, offset, size, self._version_size(name, size), bits))
            elif memory:
                self.cube_buffers[kernel].append(CubeBuffer(memory, name, offset, size, bits))

    def _version_size(self, name: str, size: Expression) -> Expression:
        declared = [_bytes(buffer) for buffer in self._declared if buffer.data.name == name]
        largest = max((one for one in declared if isinstance(one, int)), default=0)
        return size // max(1, size // largest) if isinstance(size, int) and largest else size


def _placed(function: Any) -> list[tuple[Any, Expression]]:
    """Return each buffer on the chip with its offset in bytes."""
    from tilelang import tvm
    from tilelang.ascend import pipeline, transform

    tirx, buffers = tvm.tirx, []

    def mark(allocation: Any) -> Any:
        if not _memory(allocation.buffer):
            return None
        buffers.append(allocation.buffer)
        pointer = tirx.call_intrin("handle", "tirx.tvm_access_ptr", tirx.const(0, "uint8"), buffers[-1].data, 0, 1, 1)
        return tirx.SeqStmt([allocation, tirx.Evaluate(tirx.call_extern("int32", _MARKER, len(buffers) - 1, pointer))])

    marked = function.with_body(tirx.stmt_functor.ir_transform(function.body, None, mark, ["tirx.AllocBuffer"]))
    if not buffers:
        return []
    merge = transform.MergeUBAllocations(pipeline._MERGE_UB_ALIGNMENT, pipeline.should_disable_shared_memory_reuse())
    with tvm.transform.PassContext():  # without the instrument
        merged = merge(tvm.IRModule({"marked": marked}))["marked"]
    calls = [node.value.args for node in nodes(merged.body, "Evaluate") if isinstance(node.value, tirx.Call)]
    markers = [call for call in calls if call and isinstance(call[0], tirx.StringImm) and call[0].value == _MARKER]
    return [(buffers[int(index)], _simplified(pointer.args[2])) for _, index, pointer in markers]


def _memory(buffer: Any) -> str | None:
    return _MEMORIES.get(buffer.scope().removesuffix(".dyn"))


def _bytes(buffer: Any) -> Expression:
    bits = math.prod(buffer.shape, start=buffer.dtype.bits * buffer.dtype.lanes)
    return _simplified((bits + 7) // 8)


def _simplified(expression: Any) -> Expression:
    from tilelang import tvm

    return describe(expression if isinstance(expression, int) else tvm.arith.Analyzer().simplify(expression))
