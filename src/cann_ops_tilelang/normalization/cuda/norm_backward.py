"""RMSNorm's backward. A block takes rows in turn, and a thread sums its own columns of the weight's gradient."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.cuda import matrices
from cann_ops_tilelang.normalization.cuda import rows
from cann_ops_tilelang.normalization.operands import add_partials
from cann_ops_tilelang.runtime import Call

_THREAD_VALUES = 16
# A second block on each SM loads while the first waits at its barrier. But it leaves a partial sum too, which adds less
# than a twentieth to the bytes only from this many rows for each SM.
_ROWS_FOR_TWO_BLOCKS = 32


def backward(
    call: Call,
    *,
    out_grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    residual_out_grad: Tensor | None,
    out_scale: float,
    x_grad: Tensor,
    weight_grad: Tensor,
    accumulates: bool,
) -> None:
    tokens, hidden = x.shape
    shape = rows.shape_of(hidden, _THREAD_VALUES)
    blocks = 2 * call.cores if tokens >= _ROWS_FOR_TWO_BLOCKS * call.cores else min(tokens, call.cores)
    partials = None if weight is None else call.empty((blocks, hidden), torch.float32)
    given = [(each, (x if each is None else each).dtype) for each in (out_grad, x, residual_out_grad, x_grad, weight)]
    passed = rows.arguments(call, shape.pack, *given, (partials, torch.float32))
    norm_backward(x.dtype, given[-1][1], shape)(rstd, out_scale, blocks, hidden // shape.pack, *passed)
    if partials is not None:
        add_partials(partials, weight_grad, accumulates)


@cuda.kernel
def norm_backward(dtype: torch.dtype, weight_dtype: torch.dtype, shape: rows.Shape) -> C.PrimFunc:
    pack, chunks = shape.pack, shape.chunks

    @T.prim_func
    def norm_backward(
        rstd: T.Tensor(C.sizes("tokens"), "float32"), out_scale: T.float32, blocks: T.int32, width: T.int64
    ) -> None:
        inputs = [matrices.parameters(name, dtype) for name in ("out_grad", "x", "residual_out_grad")]
        x_grad = matrices.parameters("x_grad", dtype)
        weight, partials = matrices.parameters("weight", weight_dtype), matrices.parameters("partials", torch.float32)
        packs = matrices.Packs(pack, True, width)
        with T.Kernel(blocks, threads=shape.threads) as block:
            grad, x, passed, factors = [matrices.open_source(each, packs, chunks) for each in (*inputs, weight)]
            weight_grad, result = T.alloc_local((chunks, pack), "float32"), C.floats(pack)
            own, sums = C.floats(1), C.alloc_sums(2, shape.threads)  # the rows alternate between two
            T.clear(weight_grad)
            rows.fetch(factors, shape, 0)
            if not rows.is_given(weight):
                T.fill(factors.entries, 1)
            for turn in T.serial(T.truncdiv(rstd.shape[0] - block + blocks - 1, blocks)):
                t, which = C.keep(block + turn * blocks), T.cast(turn % 2, "int32")
                for source in (grad, x, passed):
                    rows.fetch(source, shape, t)
                factor = C.keep(rstd[t])
                own[0] = 0
                for chunk in T.unroll(chunks):
                    g, v, w = [matrices.values(source, chunk, chunk) for source in (grad, x, factors)]
                    for i in T.unroll(pack):
                        product = C.keep(v[i] * factor * g[i])
                        weight_grad[chunk, i] += product
                        own[0] = C.fma(product, w[i], own[0])
                C.share_sums(own, sums, which)
                pull = C.keep(-C.total(sums, which) / T.cast(width * pack, "float32") * factor)
                for chunk in T.unroll(chunks):
                    if shape.place(chunk) < width:
                        g, v, w, rest = [matrices.values(source, chunk, chunk) for source in (grad, x, factors, passed)]
                        for i in T.unroll(pack):
                            result[i] = C.fma(C.fma(v[i], pull, g[i] * w[i]), factor * out_scale, rest[i])
                        matrices.write(x_grad, packs, t, shape.place(chunk), result)
            for chunk in T.unroll(chunks):
                if rows.is_given(partials) and shape.place(chunk) < width:
                    for i in T.unroll(pack):
                        result[i] = weight_grad[chunk, i] * out_scale
                    matrices.write(partials, packs, C.wide(block), shape.place(chunk), result)

    return norm_backward
