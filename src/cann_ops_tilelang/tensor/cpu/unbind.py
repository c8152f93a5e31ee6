"""The kernel of `unbind`. It sees only bytes. A task is a piece of one row."""

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.runtime import Call
from cann_ops_tilelang.tensor.cpu.gather import TASK_BYTES

_ROWS = 16  # in one launch


def forward(call: Call, *, from_: Tensor, rows: list[Tensor]) -> None:
    source, width, kernel = from_.contiguous(), rows[0].nbytes, scatter_rows()
    bypasses_cache = cpu.should_stream(source, width, *rows)
    for first in range(0, len(rows), _ROWS):
        group = rows[first : first + _ROWS]
        tasks, unused = len(group) * -(-width // TASK_BYTES), [None] * (_ROWS - len(group))
        kernel(tasks, 2 * len(group) * width, source, source, first, width, bypasses_cache, *group, *unused)


@cpu.kernel
def scatter_rows() -> V.PrimFunc:
    """The source comes again as words, for streaming. After `bypasses_cache` come the rows."""
    shape = V.sizes("elements")

    @T.prim_func
    def scatter_rows(
        task: T.int64,
        source: T.Tensor(shape, "uint8"),
        source_words: T.Tensor(shape, "int32"),
        first: T.int64,
        width: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        rows = [builder.arg(f"row_{place}", T.Tensor(shape, "int32")) for place in range(_ROWS)]
        with T.Kernel(1):
            pieces = V.keep(V.ceil_div(width, TASK_BYTES))
            place, left = V.keep(V.div(task, pieces)), V.keep(V.mod(task, pieces) * TASK_BYTES)
            start, length = V.keep((first + place) * width + left), V.keep(T.min(TASK_BYTES, width - left))
            for number in list(range(_ROWS)):  # a list is unrolled while tracing
                if place == number:
                    if bypasses_cache != 0:
                        V.copy_run(rows[number][V.div(left, 4)], source_words[V.div(start, 4)], V.div(length, 4), 1)
                    else:
                        T.call_extern(
                            "handle",
                            "memcpy",
                            T.address_of(rows[number][V.div(left, 4)]),
                            T.address_of(source[start]),
                            length,
                        )

    return scatter_rows
