"""Keeps the line of a user's file on the statements that TileLang's Ascend passes rebuild without it."""

import difflib
from typing import Any

# They rewrite copies, and scalar stores to GM. Each new statement names the buffers of the old, and stays in its place.
_FORGETFUL_PASSES = ("RewriteDualCopy", "InsertOOBPadding", "MarkScalarDcacheBypass")


def restorer() -> Any:
    """Return an instrument for a lowering's `PassContext`."""
    from tilelang import ir, tvm

    @tvm.instrument.pass_instrument
    class Restorer:
        def run_before_pass(self, module: Any, info: Any) -> None:
            if info.name.endswith(_FORGETFUL_PASSES):
                self.before = _statements(module)

        def run_after_pass(self, module: Any, info: Any) -> None:
            if not info.name.endswith(_FORGETFUL_PASSES):
                return
            after = _statements(module)
            matcher = difflib.SequenceMatcher(None, [*map(_buffers, self.before)], [*map(_buffers, after)], False)
            for old, new, count in matcher.get_matching_blocks():
                for source, target in zip(self.before[old : old + count], after[new : new + count], strict=True):
                    ir.stamp_stmt_spans(target, ir.get_stmt_span(source))

    return Restorer()


def _statements(module: Any) -> list[Any]:
    from tilelang import tvm

    found: list[Any] = []
    for function in module.functions.values():
        tvm.tirx.stmt_functor.ir_transform(function.body, None, found.append, ["tirx.Evaluate", "tirx.BufferStore"])
    return found


def _buffers(statement: Any) -> frozenset[str]:
    from tilelang import tvm

    accesses: list[Any] = []
    tvm.tirx.stmt_functor.ir_transform(statement, None, accesses.append, ["tirx.BufferLoad", "tirx.BufferStore"])
    return frozenset(access.buffer.name for access in accesses)
