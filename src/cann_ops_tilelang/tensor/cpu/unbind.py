"""The launcher of `unbind`, which runs the kernel of `gather` for each row."""

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.runtime import Call
from cann_ops_tilelang.tensor.cpu.gather import copy


def forward(call: Call, *, from_: Tensor, rows: list[Tensor]) -> None:
    source = from_.contiguous()
    bypasses_cache = cpu.should_stream(source, rows[0].nbytes, *rows)
    for number, row in enumerate(rows):
        copy(source, None, number, row, 1, bypasses_cache)
