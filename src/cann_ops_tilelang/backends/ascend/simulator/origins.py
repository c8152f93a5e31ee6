"""Keeps the line of a user's file on the statements that TileLang's Ascend passes rebuild without it."""

import difflib
from typing import Any

from cann_ops_tilelang.backends.simulator import tir

# The passes, and the kinds of statement that each rebuilds. A new statement has the place and the buffers of the old.
_REBUILT = {
    "tl.RewriteDualCopy": ["Evaluate"],
    "tl.AscendInsertOOBPadding": ["Evaluate"],
    "tl.AscendSimdVFLowerParallel": ["Evaluate", "For"],
    "tl.MarkScalarDcacheBypass": ["Evaluate", "BufferStore"],
}


def restorer() -> Any:
    """Return an instrument for a lowering's `PassContext`."""
    from tilelang import ir, tvm

    @tvm.instrument.pass_instrument
    class Restorer:
        def run_before_pass(self, module: Any, info: Any) -> None:
            if info.name in _REBUILT:
                self.before = _statements(module, _REBUILT[info.name])

        def run_after_pass(self, module: Any, info: Any) -> None:
            if info.name not in _REBUILT:
                return
            after = _statements(module, _REBUILT[info.name])
            matcher = difflib.SequenceMatcher(None, [*map(_buffers, self.before)], [*map(_buffers, after)], False)
            for old, new, count in matcher.get_matching_blocks():
                for source, target in zip(self.before[old : old + count], after[new : new + count], strict=True):
                    ir.stamp_stmt_spans(target, ir.get_stmt_span(source))

    return Restorer()


def _statements(module: Any, kinds: list[str]) -> list[Any]:
    """Return those of these kinds, without SIMD instructions, which take the line of their loop."""
    found = (node for function in module.functions.values() for node in tir.nodes(function.body, *kinds))
    return [node for node in found if not tir.operation(getattr(node, "value", None)).startswith("tl.simd.")]


def _buffers(statement: Any) -> frozenset[str]:
    return frozenset(access.buffer.name for access in tir.nodes(statement, "BufferLoad", "BufferStore"))
