"""The kernel of `gather`. It sees only bytes. A task is a piece of a run of rows."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call

TASK_BYTES = 64 << 10
_PREFETCH_BYTES = 2048
_MOST_ROWS_AHEAD = 16
_LINE = 64
_FIXED_WIDTHS = 4, 8, 16, 32  # a call of `memcpy` would take longer than such a row


def forward(call: Call, *, x: Tensor, index: Tensor, result: Tensor) -> None:
    x, count, width = x.contiguous(), len(index), result.nbytes // len(index)
    run, ahead = max(TASK_BYTES // width, 1), min(-(-_PREFETCH_BYTES // width), _MOST_ROWS_AHEAD)
    tasks, sizes = -(-count // run) * -(-width // TASK_BYTES), (len(x), count, width, run, ahead)
    bypasses_cache = cpu.should_stream(result, width)
    kernel = gather_rows(index.dtype, width if width in _FIXED_WIDTHS else None)
    kernel(tasks, 2 * result.nbytes, x, index, result, x, result, *sizes, bypasses_cache)


@cpu.kernel
def gather_rows(index_dtype: torch.dtype, fixed_width: int | None) -> V.PrimFunc:
    """Both tensors come again as words, for streaming."""
    x_bytes, entries, result_bytes = V.sizes("x_bytes", "entries", "result_bytes")

    @T.prim_func
    def gather_rows(
        task: T.int64,
        x: T.Tensor((x_bytes,), "uint8"),
        index: T.Tensor((entries,), "int32" if index_dtype == torch.int32 else "int64"),
        result: T.Tensor((result_bytes,), "uint8"),
        x_words: T.Tensor((x_bytes,), "int32"),
        result_words: T.Tensor((result_bytes,), "int32"),
        rows: T.int64,
        count: T.int64,
        width: T.int64,
        run: T.int64,
        ahead: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            pieces = V.keep(V.ceil_div(width, TASK_BYTES))
            top, left = V.keep(V.div(task, pieces) * run), V.keep(V.mod(task, pieces) * TASK_BYTES)
            length = V.keep(T.min(TASK_BYTES, width - left)) if fixed_width is None else T.int64(fixed_width)
            for m in T.serial(top, T.min(top + run, count)):
                row, to = V.keep(T.cast(index[m], "int64")), V.keep(m * width + left)
                start, later = (
                    V.keep(row * width + left),
                    V.keep(T.cast(index[V.keep(T.min(m + ahead, count - 1))], "int64")),
                )
                # The processor's own prefetches take over once a row has begun.
                for line in T.serial(V.keep(V.ceil_div(T.min(length, _PREFETCH_BYTES), _LINE))):
                    V.prefetch(x[later * width + line * _LINE], _LINE)
                if row < 0 or row >= rows:
                    T.call_extern("handle", "memset", T.address_of(result[to]), 0, length)
                elif bypasses_cache != 0:
                    V.copy_run(result_words[V.div(to, 4)], x_words[V.div(start, 4)], V.div(length, 4), 1)
                else:
                    T.call_extern("handle", "memcpy", T.address_of(result[to]), T.address_of(x[start]), length)

    return gather_rows
