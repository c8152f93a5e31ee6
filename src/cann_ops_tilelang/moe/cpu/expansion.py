"""The kernel of the expansion. It moves words whatever they hold, or bytes if a row is not made of whole words."""

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call

_ROWS_PER_TASK = 16
_ZEROS = 256


def expand(call: Call, *, x: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor, expanded: Tensor) -> None:
    row_bytes = x.shape[1] * x.itemsize
    element, width = ("uint8", row_bytes) if row_bytes % 4 else ("int32", row_bytes // 4)
    tasks, bypasses_cache = max(len(x), -(-len(expanded) // _ROWS_PER_TASK)), cpu.should_stream(expanded, row_bytes)
    copy_rows(element)(
        tasks, expanded.nbytes, x, token_topk_to_pos, pos_to_expert, expanded, width, tasks, bypasses_cache
    )


@cpu.kernel
def copy_rows(element: str) -> V.PrimFunc:
    """A task copies one token, if there are that many, and clears the padding in its share of the rows."""
    tokens, topk, rows, size = V.sizes("tokens", "topk", "rows", "size")

    @T.prim_func
    def copy_rows(
        t: T.int64,
        x: T.Tensor((size,), element),
        token_topk_to_pos: T.Tensor((tokens, topk), "int32"),
        pos_to_expert: T.Tensor((rows,), "int32"),
        expanded: T.Tensor((size,), element),
        width: T.int64,
        tasks: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            zeros = T.alloc_local((_ZEROS,), element)
            if t < tokens:
                for k in T.serial(topk):
                    row = V.keep(T.cast(token_topk_to_pos[t, k], "int64"))
                    if row >= 0:
                        V.copy_run(expanded[row * width], x[t * width], width, bypasses_cache)
            for p in T.serial(V.keep(V.div(rows * t, tasks)), V.keep(V.div(rows * (t + 1), tasks))):
                if pos_to_expert[p] < 0:
                    for d in T.serial(_ZEROS):
                        zeros[d] = 0
                    for start, count in V.pieces(width, _ZEROS):
                        V.copy_run(expanded[p * width + start], zeros[0], count, bypasses_cache)

    return copy_rows
