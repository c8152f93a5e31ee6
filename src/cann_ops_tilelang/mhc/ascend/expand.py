"""The kernels of the expansion. A task is `columns` columns of one token, which has `tiles` such tasks."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.mhc.ascend.tiling import EXPAND_STAGES, MAX_STREAMS, even_tiles, expand_width
from cann_ops_tilelang.runtime import Call

MOST_BACKWARD_STREAMS = MAX_STREAMS


def forward(call: Call, *, x: Tensor, output: Tensor) -> None:
    tokens, hidden = x.shape
    tiles, columns = even_tiles(hidden, expand_width(x.dtype, 1))
    expand_forward(x.dtype)(x.contiguous(), output, tiles, columns, min(call.cores, tokens * tiles))


def backward(call: Call, *, output_grad: Tensor, x_grad: Tensor) -> None:
    tokens, streams, hidden = output_grad.shape
    tiles, columns = even_tiles(hidden, expand_width(x_grad.dtype, streams + 1))
    kernel = expand_backward(x_grad.dtype, streams)
    kernel(output_grad.contiguous(), x_grad, tiles, columns, min(call.cores, tokens * tiles))


@ascend.kernel
def expand_forward(dtype: torch.dtype) -> A.PrimFunc:
    """The copy engines do it all: a tile is loaded once, and stored once for each stream."""
    tokens, streams, hidden = T.dynamic("tokens"), T.dynamic("streams"), T.dynamic("hidden")
    element, width = A.element(dtype), expand_width(dtype, 1)

    @T.prim_func
    def expand_forward(
        x: T.Tensor((tokens, hidden), element),
        output: T.Tensor((tokens, streams, hidden), element),
        tiles: T.int32,
        columns: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(columns <= width)
            x_ub = T.alloc_shared((width,), element)
            T.annotate_buffer_versions({x_ub: EXPAND_STAGES})

            for task in T.Persistent([tokens * tiles], cores, core, group_size=1, num_stages=EXPAND_STAGES):
                t, first = T.truncdiv(task, tiles), T.truncmod(task, tiles) * columns
                count = T.min(columns, hidden - first)
                T.copy(x[t, first : first + count], x_ub[:count], l2_cache_ctrl=A.READ_ONCE)
                for m in T.serial(streams):
                    T.assume_no_conflict(output)
                    T.copy(x_ub[:count], output[t, m, first : first + count])

    return expand_forward


@ascend.kernel
def expand_backward(dtype: torch.dtype, streams: int) -> A.PrimFunc:
    tokens, hidden = T.dynamic("tokens"), T.dynamic("hidden")
    element, width = A.element(dtype), expand_width(dtype, streams + 1)

    @T.prim_func
    def expand_backward(
        output_grad: T.Tensor((tokens, streams, hidden), element),
        x_grad: T.Tensor((tokens, hidden), element),
        tiles: T.int32,
        columns: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(columns <= width)
            output_grad_ub = T.alloc_shared((streams, width), element)
            x_grad_ub = T.alloc_shared((width,), element)
            T.annotate_buffer_versions({output_grad_ub: EXPAND_STAGES, x_grad_ub: EXPAND_STAGES})

            for task in T.Persistent([tokens * tiles], cores, core, group_size=1, num_stages=EXPAND_STAGES):
                T.assume_no_conflict(x_grad)
                t, first = T.truncdiv(task, tiles), T.truncmod(task, tiles) * columns
                count = T.min(columns, hidden - first)
                T.copy(output_grad[t, :, first : first + count], output_grad_ub[:, :count], l2_cache_ctrl=A.READ_ONCE)
                with T.SimdVF():
                    for d in A.steps(columns):
                        total = A.mutable(A.load(output_grad_ub[0, d]))
                        for m in T.unroll(1, streams, explicit=True):
                            A.add(total, A.load(output_grad_ub[m, d]))
                        A.store(x_grad_ub[d], total)
                T.copy(x_grad_ub[:count], x_grad[t, first : first + count])

    return expand_backward
