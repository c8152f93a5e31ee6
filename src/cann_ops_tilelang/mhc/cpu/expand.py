"""The kernels of the mHC entry. A task is one token."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.cpu.mixing import each_stream
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, x: Tensor, output: Tensor) -> None:
    tokens, streams, hidden = output.shape
    bypasses_cache = cpu.should_stream(output, hidden * output.itemsize)
    expand_forward(x.dtype, streams)(tokens, x.nbytes + output.nbytes, x, output, bypasses_cache)


def backward(call: Call, *, output_grad: Tensor, x_grad: Tensor) -> None:
    tokens, streams, hidden = output_grad.shape
    bypasses_cache = cpu.should_stream(x_grad, hidden * x_grad.itemsize)
    expand_backward(x_grad.dtype, streams)(
        tokens, output_grad.nbytes + x_grad.nbytes, output_grad, x_grad, bypasses_cache
    )


@cpu.kernel
def expand_forward(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    tokens, hidden = V.sizes("tokens", "hidden")

    @T.prim_func
    def expand_forward(
        t: T.int64,
        x: T.Tensor((tokens, hidden), V.storage(dtype)),
        output: T.Tensor((tokens, streams, hidden), V.storage(dtype)),
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            for d, count in V.spans(hidden, V.RUN):
                V.prefetch(x[t + 1, d], V.RUN)
                for m in each_stream(streams):
                    V.copy_run(output[t, m, d], x[t, d], count, bypasses_cache)

    return expand_forward


@cpu.kernel
def expand_backward(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    tokens, hidden = V.sizes("tokens", "hidden")

    @T.prim_func
    def expand_backward(
        t: T.int64,
        output_grad: T.Tensor((tokens, streams, hidden), V.storage(dtype)),
        x_grad: T.Tensor((tokens, hidden), V.storage(dtype)),
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            grad = T.alloc_local((1,), V.FLOATS)
            for d, count in V.vectors(hidden):
                grad[0] = V.splat(-0.0)  # the one zero whose addition changes nothing
                for m in each_stream(streams):
                    V.prefetch(output_grad[t + 1, m, d])
                    grad[0] += V.load(output_grad[t, m, d], count)
                V.store(x_grad[t, d], grad[0], count, bypasses_cache)

    return expand_backward
