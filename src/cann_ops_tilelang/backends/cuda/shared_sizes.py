"""The sizes of a kernel's buffers in dynamic shared memory, which TileLang drops when it merges them into one array."""

import math
from typing import Any

from cann_ops_tilelang.backends.simulator import tir
from cann_ops_tilelang.backends.simulator.signature import PACKED

_MERGE_PASS = "tl.MergeSharedMemoryAllocations"


class Recorder:
    """Watches one lowering, and then holds each kernel's `sizes`: the bytes of each buffer whose size is a constant."""

    def __init__(self) -> None:
        self.sizes: dict[str, dict[str, int]] = {}

    def instrument(self) -> Any:
        """Return the instrument to give to the lowering's `PassContext`."""
        from tilelang import tvm

        sizes = self.sizes

        @tvm.instrument.pass_instrument
        class Instrument:
            def run_before_pass(self, module: Any, info: Any) -> None:
                if info.name == _MERGE_PASS:
                    sizes.update({name.name_hint: _sizes(function) for name, function in module.functions.items()})

        return Instrument()


def _sizes(function: Any) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for buffer in (allocation.buffer for allocation in tir.nodes(function.body, "AllocBuffer")):
        if buffer.scope() == "shared.dyn" and all(type(size).__name__ == "IntImm" for size in buffer.shape):
            bits = buffer.dtype.bits if str(buffer.dtype).partition("x")[0] in PACKED else max(buffer.dtype.bits, 8)
            size = (math.prod(map(int, buffer.shape)) * buffer.dtype.lanes * bits + 7) // 8
            sizes[buffer.data.name] = max(size, sizes.get(buffer.data.name, 0))  # a macro may repeat a name
    return sizes
