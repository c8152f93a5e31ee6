"""The kernels of the mix into a sublayer. A task is one token."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.cpu.mixing import apply_mix, each_stream
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, x: Tensor, mix: Tensor, o: Tensor) -> None:
    tokens, streams, hidden = x.shape
    apply_forward(x.dtype, streams)(tokens, x.nbytes + o.nbytes, x, mix, o, cpu.should_stream(o, hidden * o.itemsize))


def backward(call: Call, *, o_grad: Tensor, x: Tensor, mix: Tensor, x_grad: Tensor, mix_grad: Tensor) -> None:
    tokens, streams, _ = x.shape
    apply_backward(x.dtype, streams)(tokens, 3 * x.nbytes, o_grad, x, mix, x_grad, mix_grad)


@cpu.kernel
def apply_forward(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    tokens, hidden = V.sizes("tokens", "hidden")

    @T.prim_func
    def apply_forward(
        t: T.int64,
        x: T.Tensor((tokens, streams, hidden), V.storage(dtype)),
        mix: T.Tensor((tokens, streams), "float32"),
        o: T.Tensor((tokens, hidden), V.storage(dtype)),
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            apply_mix(x, t, mix, t, o, bypasses_cache)

    return apply_forward


@cpu.kernel
def apply_backward(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    tokens, hidden = V.sizes("tokens", "hidden")
    element = V.storage(dtype)

    @T.prim_func
    def apply_backward(
        t: T.int64,
        o_grad: T.Tensor((tokens, hidden), element),
        x: T.Tensor((tokens, streams, hidden), element),
        mix: T.Tensor((tokens, streams), "float32"),
        x_grad: T.Tensor((tokens, streams, hidden), element),
        mix_grad: T.Tensor((tokens, streams), "float32"),
    ) -> None:
        with T.Kernel(1):
            sums = T.alloc_local((streams,), V.FLOATS)
            for m in each_stream(streams):
                sums[m] = V.splat(0.0)
            for d, count in V.vectors(hidden):
                V.prefetch(o_grad[t + 1, d])
                grad = V.load(o_grad[t, d], count)
                for m in each_stream(streams):
                    V.prefetch(x[t + 1, m, d])
                    V.prefetch(x_grad[t + 1, m, d])
                    sums[m] = V.fma(grad, V.load(x[t, m, d], count), sums[m])
                    V.store(x_grad[t, m, d], V.fma(mix[t, m], grad, V.load(x_grad[t, m, d], count)), count)
            for m in each_stream(streams):
                mix_grad[t, m] = V.total(sums[m])

    return apply_backward
