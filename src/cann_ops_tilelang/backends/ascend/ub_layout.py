"""Where each buffer of a kernel lies in UB.

TileLang merges the buffers into one array and keeps no map. Its pass only adds a constant to each index, so the map
follows from the accesses before and after it.
"""

import math
from dataclasses import dataclass
from typing import Any

_MERGE_PASS = "tl.MergeUBAllocations"
_UB_SCOPES = ("shared", "shared.dyn")


@dataclass(frozen=True)
class UbBuffer:
    """A buffer's bytes in UB. Buffers that are never live together may overlap."""

    name: str
    offset: int
    size: int
    version_size: int  # of one copy, where a pipeline keeps several


class LayoutRecorder:
    """Watches one lowering, and then holds each kernel's `buffers`, and the names of the `simt_kernels`."""

    def __init__(self, prim_func: Any) -> None:
        self.buffers: dict[str, list[UbBuffer]] = {}
        self.simt_kernels: set[str] = set()
        self._declared = _allocations(prim_func)
        self._before: Any = None

    def instrument(self) -> Any:
        """Return the instrument to give to the lowering's `PassContext`."""
        from tilelang import tvm

        recorder = self

        @tvm.instrument.pass_instrument
        class Instrument:
            def run_before_pass(self, module: Any, info: Any) -> None:
                if info.name == _MERGE_PASS:
                    recorder._before = dict(module.functions.items())

            def run_after_pass(self, module: Any, info: Any) -> None:
                if info.name == _MERGE_PASS:
                    for name, function in recorder._before.items():
                        recorder._compare(name.name_hint, function, module[name.name_hint])

        return Instrument()

    def _compare(self, kernel: str, before: Any, after: Any) -> None:
        from tilelang import tvm

        if any(block.name_hint == "SIMT_VF" for block in _nodes(before, "SBlock")):
            self.simt_kernels.add(kernel)
        buffers = self.buffers[kernel] = []
        sizes = _allocations(before)
        analyzer = tvm.arith.Analyzer()
        placed = set()
        for (data, dtype, old), (_, _, new) in zip(_accesses(before), _accesses(after), strict=True):
            if data not in placed:
                placed.add(data)
                offset = (
                    int(analyzer.simplify(_first(new, analyzer) - _first(old, analyzer)))
                    * dtype.bits
                    * dtype.lanes
                    // 8
                )
                size = sizes[data]
                declared = [bytes_ for other, bytes_ in self._declared.items() if other.name == data.name]
                versions = max(1, size // max(declared, default=size))
                buffers.append(UbBuffer(data.name, offset, size, size // versions))
        buffers.sort(key=lambda buffer: buffer.offset)


def _first(index: Any, analyzer: Any) -> Any:
    """Return a scalar index, or the first lane of a vector's. That may be a ramp only once it is simplified."""
    return index if index.dtype.lanes == 1 else analyzer.simplify(index).base


def _nodes(function: Any, *kinds: str) -> list[Any]:
    # Unlike `post_order_visit`, this meets a shared node once for each use.
    from tilelang import tvm

    nodes: list[Any] = []
    tvm.tirx.stmt_functor.ir_transform(function.body, None, nodes.append, [f"tirx.{kind}" for kind in kinds])
    return nodes


def _allocations(function: Any) -> dict[Any, int]:
    """Return the bytes of each allocation in UB, by its data pointer."""
    buffers = [node.buffer for node in _nodes(function, "AllocBuffer")]
    buffers += [buffer for block in _nodes(function, "SBlock") for buffer in block.alloc_buffers]
    return {
        buffer.data: -(-math.prod(map(int, buffer.shape)) * buffer.dtype.bits * buffer.dtype.lanes // 8)
        for buffer in buffers
        if buffer.scope() in _UB_SCOPES
    }


def _accesses(function: Any) -> list[tuple[Any, Any, Any]]:
    """Return the data pointer, element type and index of each access to UB, in order."""
    accesses = []
    for node in _nodes(function, "Call", "BufferLoad", "BufferStore"):
        if type(node).__name__ != "Call":
            data, dtype, index = node.buffer.data, node.buffer.dtype, node.indices[-1]
        elif getattr(node.op, "name", "") == "tirx.tvm_access_ptr":
            data, dtype, index = node.args[1], node.args[0].dtype, node.args[2]
        else:
            continue
        if getattr(getattr(data, "type_annotation", None), "storage_scope", None) in _UB_SCOPES:
            accesses.append((data, dtype, index))
    return accesses
