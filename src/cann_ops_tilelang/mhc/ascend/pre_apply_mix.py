"""The kernels of the mix into a sublayer. A token has `tiles` tiles of `columns` columns."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.mhc.ascend import linear as L
from cann_ops_tilelang.mhc.ascend import stream_tiling as tiling
from cann_ops_tilelang.mhc.ascend.stream_tiling import STAGES
from cann_ops_tilelang.mhc.ascend.tiling import MAX_STREAMS, even_tiles
from cann_ops_tilelang.runtime import Call

MOST_STREAMS = MAX_STREAMS


def forward(call: Call, *, x: Tensor, mix: Tensor, o: Tensor) -> None:
    tokens, streams, hidden = x.shape
    tiles, columns = even_tiles(hidden, tiling.apply_forward_width(x.dtype, streams))
    kernel = apply_forward(x.dtype, streams)
    kernel(x.contiguous(), mix.contiguous(), o, tiles, columns, min(call.cores, tokens * tiles))


def backward(call: Call, *, o_grad: Tensor, x: Tensor, mix: Tensor, x_grad: Tensor, mix_grad: Tensor) -> None:
    tokens, streams, hidden = x.shape
    tiles, columns = even_tiles(hidden, tiling.apply_backward_width(x.dtype, streams))
    inputs = (tensor.contiguous() for tensor in (o_grad, x, mix))
    apply_backward(x.dtype, streams)(*inputs, x_grad, mix_grad, tiles, columns, min(call.cores, tokens))


@T.macro
def mix_streams(output: T.Ref, mix: T.Ref, x_ub: A.Buffer, columns: A.Expr) -> None:
    """Write Σ_m mix[m] * x_ub[m, :columns], inside `T.SimdVF`. `output` and `mix` are the first elements of rows."""
    streams = L.rows(x_ub)
    L.combine([output], [L.elements(mix, len(streams))], streams, columns)


@ascend.kernel
def apply_forward(dtype: torch.dtype, streams: int) -> A.PrimFunc:
    """A task is one tile."""
    tokens, hidden = T.dynamic("tokens"), T.dynamic("hidden")
    element, width = A.element(dtype), tiling.apply_forward_width(dtype, streams)

    @T.prim_func
    def apply_forward(
        x: T.Tensor((tokens, streams, hidden), element),
        mix: T.Tensor((tokens, streams), "float32"),
        o: T.Tensor((tokens, hidden), element),
        tiles: T.int32,
        columns: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            x_ub = T.alloc_shared((streams, width), element)
            mix_ub = T.alloc_shared((L.room(streams),), "float32")
            o_ub = T.alloc_shared((width,), element)
            T.annotate_buffer_versions(dict.fromkeys((x_ub, mix_ub, o_ub), STAGES))

            for task in T.Persistent([tokens * tiles], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(o)
                t, first = T.truncdiv(task, tiles), T.truncmod(task, tiles) * columns
                count = A.computed_once(T.min(columns, hidden - first))
                with T.Task():
                    T.copy(mix[t, :], mix_ub[:streams])
                    T.copy(x[t, :, first : first + count], x_ub[:, :count], l2_cache_ctrl=A.READ_ONCE)
                with T.SimdVF():
                    mix_streams(o_ub[0], mix_ub[0], x_ub, count)
                T.copy(o_ub[:count], o[t, first : first + count])

    return apply_forward


@T.macro
def _add_multiples(targets: L.Rows, weights: L.Rows, source: T.Ref, columns: A.Expr) -> None:
    """`targets[m] += weights[m] * source`."""
    factors = [L.broadcast(weight) for weight in weights]
    sums = S.alloc_local((len(targets),), "float32")
    for d in L.registers(columns):
        value = L.load(L.at(source, d))
        for m in L.indices(targets):
            sums[m] = L.load(L.at(targets[m], d))
            S.vmula(sums[m], value, factors[m])
        for m in L.indices(targets):
            L.store(L.at(targets[m], d), sums[m])


@ascend.kernel
def apply_backward(dtype: torch.dtype, streams: int) -> A.PrimFunc:
    """A task is a whole token, so that the order of its sums does not depend on the cores."""
    tokens, hidden = T.dynamic("tokens"), T.dynamic("hidden")
    element, width = A.element(dtype), tiling.apply_backward_width(dtype, streams)

    @T.prim_func
    def apply_backward(
        o_grad: T.Tensor((tokens, hidden), element),
        x: T.Tensor((tokens, streams, hidden), element),
        mix: T.Tensor((tokens, streams), "float32"),
        x_grad: T.Tensor((tokens, streams, hidden), element),
        mix_grad: T.Tensor((tokens, streams), "float32"),
        tiles: T.int32,
        columns: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            o_grad_ub = T.alloc_shared((width,), element)
            x_ub = T.alloc_shared((streams, width), element)
            x_grad_ub = T.alloc_shared((streams, width), element)
            mix_ub = T.alloc_shared((L.room(streams),), "float32")
            mix_grad_ub = T.alloc_shared((L.room(streams),), "float32")
            T.annotate_buffer_versions(dict.fromkeys((o_grad_ub, x_ub, x_grad_ub, mix_ub, mix_grad_ub), STAGES))

            for t in T.Persistent([tokens], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(mix_grad)
                T.copy(mix[t, :], mix_ub[:streams])
                with T.SimdVF():
                    L.clear(mix_grad_ub)
                for tile in T.Pipelined(tiles, num_stages=STAGES):
                    T.assume_no_conflict(x_grad, cross=True)
                    first = tile * columns
                    count = A.computed_once(T.min(columns, hidden - first))
                    with T.Task():
                        T.copy(o_grad[t, first : first + count], o_grad_ub[:count], l2_cache_ctrl=A.READ_ONCE)
                        T.copy(x[t, :, first : first + count], x_ub[:, :count], l2_cache_ctrl=A.READ_ONCE)
                        T.copy(x_grad[t, :, first : first + count], x_grad_ub[:, :count])
                    with T.SimdVF():
                        totals = [[total] for total in L.elements(mix_grad_ub[0], streams)]
                        L.add_dots(totals, L.rows(x_ub), [o_grad_ub[0]], count)
                        for group in L.passes(streams, 2):
                            _add_multiples(
                                L.rows(x_grad_ub)[group], L.elements(mix_ub[0], streams)[group], o_grad_ub[0], count
                            )
                    T.copy(x_grad_ub[:, :count], x_grad[t, :, first : first + count])
                T.copy(mix_grad_ub[:streams], mix_grad[t, :])

    return apply_backward
