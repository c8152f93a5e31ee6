"""The kernel that copies rows, for `gather` and `unbind`. It sees only bytes. A task is a piece of a run of rows."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call

_TASK_BYTES = 64 << 10
_PREFETCH_BYTES = 2048
_MOST_ROWS_AHEAD = 16
_LINE = 64


def forward(call: Call, *, x: Tensor, index: Tensor, result: Tensor) -> None:
    copy(x.contiguous(), index, 0, result, len(index), cpu.should_stream(result, result.nbytes // len(index)))


def copy(x: Tensor, index: Tensor | None, first: int, result: Tensor, count: int, bypasses_cache: bool) -> None:
    """Fill `count` rows from those of `x` that `index` names, or without one from its row `first` on."""
    width = result.nbytes // count
    run, ahead = max(_TASK_BYTES // width, 1), min(-(-_PREFETCH_BYTES // width), _MOST_ROWS_AHEAD)
    tasks, sizes = -(-count // run) * -(-width // _TASK_BYTES), (len(x), count, width, run, ahead)
    kernel = copy_rows(None if index is None else index.dtype)
    kernel(tasks, 2 * result.nbytes, x, index, result, x, result, first, *sizes, bypasses_cache)


@cpu.kernel
def copy_rows(index_dtype: torch.dtype | None) -> V.PrimFunc:
    """Both tensors come again as words, for streaming."""
    x_bytes, entries, result_bytes = V.sizes("x_bytes", "entries", "result_bytes")

    def source(index: V.Buffer, first: V.Expr, m: V.Expr) -> V.Expr:
        return V.keep(first + m if index_dtype is None else T.cast(index[m], "int64"))

    @T.prim_func
    def copy_rows(
        task: T.int64,
        x: T.Tensor((x_bytes,), "uint8"),
        index: T.Tensor((entries,), "int32" if index_dtype == torch.int32 else "int64"),
        result: T.Tensor((result_bytes,), "uint8"),
        x_words: T.Tensor((x_bytes,), "int32"),
        result_words: T.Tensor((result_bytes,), "int32"),
        first: T.int64,
        rows: T.int64,
        count: T.int64,
        width: T.int64,
        run: T.int64,
        ahead: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            pieces = V.keep(V.ceil_div(width, _TASK_BYTES))
            top, left = V.keep(V.div(task, pieces) * run), V.keep(V.mod(task, pieces) * _TASK_BYTES)
            length = V.keep(T.min(_TASK_BYTES, width - left))
            for m in T.serial(top, T.min(top + run, count)):
                row, to = source(index, first, m), V.keep(m * width + left)
                start, later = V.keep(row * width + left), source(index, first, V.keep(T.min(m + ahead, count - 1)))
                # The processor's own prefetches take over once a row has begun.
                for line in T.serial(V.keep(V.ceil_div(T.min(length, _PREFETCH_BYTES), _LINE))):
                    V.prefetch(x[later * width + line * _LINE], _LINE)
                if row < 0 or row >= rows:
                    T.call_extern("handle", "memset", T.address_of(result[to]), 0, length)
                elif bypasses_cache != 0:
                    V.copy_run(result_words[V.div(to, 4)], x_words[V.div(start, 4)], V.div(length, 4), 1)
                else:
                    T.call_extern("handle", "memcpy", T.address_of(result[to]), T.address_of(x[start]), length)

    return copy_rows
