"""The kernels of a sublayer's final mix. A token has `tiles` tiles of `columns` columns.

`comb_res_mix` is flattened, so that it reaches UB in one piece whatever the stream count.
"""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.mhc.ascend import linear as L
from cann_ops_tilelang.mhc.ascend import stream_tiling as tiling
from cann_ops_tilelang.mhc.ascend.stream_tiling import STAGES
from cann_ops_tilelang.mhc.ascend.tiling import even_tiles
from cann_ops_tilelang.runtime import Call

MOST_STREAMS = tiling.MAX_MIXED_STREAMS


def forward(
    call: Call, *, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, out: Tensor
) -> None:
    tokens, streams, hidden = residual.shape
    tiles, columns = even_tiles(hidden, tiling.post_forward_width(x.dtype, streams))
    inputs = (tensor.contiguous() for tensor in (x, residual, post_layer_mix, comb_res_mix.flatten(1)))
    post_forward(x.dtype, streams)(*inputs, out, tiles, columns, min(call.cores, tokens * tiles))


def backward(
    call: Call,
    *,
    x: Tensor,
    residual: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    d_o: Tensor,
    grad_x: Tensor,
    grad_residual: Tensor,
    grad_post_layer_mix: Tensor,
    grad_comb_res_mix: Tensor,
) -> None:
    tokens, streams, hidden = residual.shape
    tiles, columns = even_tiles(hidden, tiling.post_backward_width(x.dtype, streams))
    inputs = (tensor.contiguous() for tensor in (x, residual, post_layer_mix, comb_res_mix.flatten(1), d_o))
    gradients = grad_x, grad_residual, grad_post_layer_mix, grad_comb_res_mix.flatten(1)
    post_backward(x.dtype, streams)(*inputs, *gradients, tiles, columns, min(call.cores, tokens))


def by_source(post: A.Expr, comb: A.Expr, streams: int) -> L.Table:
    """Return the mixes that start at these elements: one list for the sublayer's output, then one for each stream."""
    return [L.elements(first, streams) for first in (post, *L.elements(comb, streams, stride=streams))]


def by_destination(post: A.Expr, comb: A.Expr, streams: int) -> L.Table:
    """Return the transpose of `by_source`."""
    return list(zip(*by_source(post, comb, streams), strict=True))


@ascend.kernel
def post_forward(dtype: torch.dtype, streams: int) -> A.PrimFunc:
    """A task is one tile."""
    tokens, hidden = T.dynamic("tokens"), T.dynamic("hidden")
    element, width = A.element(dtype), tiling.post_forward_width(dtype, streams)

    @T.prim_func
    def post_forward(
        x: T.Tensor((tokens, hidden), element),
        residual: T.Tensor((tokens, streams, hidden), element),
        post_layer_mix: T.Tensor((tokens, streams), "float32"),
        comb_res_mix: T.Tensor((tokens, streams**2), "float32"),
        out: T.Tensor((tokens, streams, hidden), element),
        tiles: T.int32,
        columns: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            x_ub = T.alloc_shared((width,), element)
            residual_ub = T.alloc_shared((streams, width), element)
            post_ub = T.alloc_shared((L.room(streams),), "float32")
            comb_ub = T.alloc_shared((L.room(streams**2),), "float32")
            out_ub = T.alloc_shared((streams, width), element)
            T.annotate_buffer_versions(dict.fromkeys((x_ub, residual_ub, post_ub, comb_ub, out_ub), STAGES))

            for task in T.Persistent([tokens * tiles], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(out)
                t, first = T.truncdiv(task, tiles), T.truncmod(task, tiles) * columns
                count = A.computed_once(T.min(columns, hidden - first))
                with T.Task():
                    T.copy(post_layer_mix[t, :], post_ub[:streams])
                    T.copy(comb_res_mix[t, :], comb_ub[: streams**2])
                    T.copy(x[t, first : first + count], x_ub[:count], l2_cache_ctrl=A.READ_ONCE)
                    T.copy(residual[t, :, first : first + count], residual_ub[:, :count], l2_cache_ctrl=A.READ_ONCE)
                with T.SimdVF():
                    weights = by_destination(post_ub[0], comb_ub[0], streams)
                    L.combine(L.rows(out_ub), weights, [x_ub[0], *L.rows(residual_ub)], count)
                T.copy(out_ub[:, :count], out[t, :, first : first + count])

    return post_forward


@ascend.kernel
def post_backward(dtype: torch.dtype, streams: int) -> A.PrimFunc:
    """A task is a whole token, so that the order of its sums does not depend on the cores.

    The mixes and the sums of their gradients do not fit the registers together, so a tile is walked once for each.
    """
    tokens, hidden = T.dynamic("tokens"), T.dynamic("hidden")
    element, width = A.element(dtype), tiling.post_backward_width(dtype, streams)

    @T.prim_func
    def post_backward(
        x: T.Tensor((tokens, hidden), element),
        residual: T.Tensor((tokens, streams, hidden), element),
        post_layer_mix: T.Tensor((tokens, streams), "float32"),
        comb_res_mix: T.Tensor((tokens, streams**2), "float32"),
        d_o: T.Tensor((tokens, streams, hidden), element),
        grad_x: T.Tensor((tokens, hidden), element),
        grad_residual: T.Tensor((tokens, streams, hidden), element),
        grad_post_layer_mix: T.Tensor((tokens, streams), "float32"),
        grad_comb_res_mix: T.Tensor((tokens, streams**2), "float32"),
        tiles: T.int32,
        columns: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            x_ub = T.alloc_shared((width,), element)
            residual_ub = T.alloc_shared((streams, width), element)
            post_ub = T.alloc_shared((L.room(streams),), "float32")
            comb_ub = T.alloc_shared((L.room(streams**2),), "float32")
            d_o_ub = T.alloc_shared((streams, width), element)
            grad_x_ub = T.alloc_shared((width,), element)
            grad_residual_ub = T.alloc_shared((streams, width), element)
            grad_post_ub = T.alloc_shared((L.room(streams),), "float32")
            grad_comb_ub = T.alloc_shared((L.room(streams**2),), "float32")
            inputs = x_ub, residual_ub, post_ub, comb_ub, d_o_ub
            gradients = grad_x_ub, grad_residual_ub, grad_post_ub, grad_comb_ub
            T.annotate_buffer_versions(dict.fromkeys((*inputs, *gradients), STAGES))

            for t in T.Persistent([tokens], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(grad_post_layer_mix)
                T.assume_no_conflict(grad_comb_res_mix)
                with T.Task():
                    T.copy(post_layer_mix[t, :], post_ub[:streams])
                    T.copy(comb_res_mix[t, :], comb_ub[: streams**2])
                with T.SimdVF():
                    L.clear(grad_post_ub)
                    L.clear(grad_comb_ub)
                for tile in T.Pipelined(tiles, num_stages=STAGES):
                    T.assume_no_conflict(grad_x)
                    T.assume_no_conflict(grad_residual)
                    first = tile * columns
                    count = A.computed_once(T.min(columns, hidden - first))
                    with T.Task():
                        T.copy(d_o[t, :, first : first + count], d_o_ub[:, :count], l2_cache_ctrl=A.READ_ONCE)
                        T.copy(x[t, first : first + count], x_ub[:count], l2_cache_ctrl=A.READ_ONCE)
                        T.copy(residual[t, :, first : first + count], residual_ub[:, :count], l2_cache_ctrl=A.READ_ONCE)
                    with T.SimdVF():
                        weights = by_source(post_ub[0], comb_ub[0], streams)
                        L.combine([grad_x_ub[0], *L.rows(grad_residual_ub)], weights, L.rows(d_o_ub), count)
                        totals = by_source(grad_post_ub[0], grad_comb_ub[0], streams)
                        L.add_dots(totals, [x_ub[0], *L.rows(residual_ub)], L.rows(d_o_ub), count)
                    with T.Task():
                        T.copy(grad_x_ub[:count], grad_x[t, first : first + count])
                        T.copy(grad_residual_ub[:, :count], grad_residual[t, :, first : first + count])
                with T.Task():
                    T.copy(grad_post_ub[:streams], grad_post_layer_mix[t, :])
                    T.copy(grad_comb_ub[: streams**2], grad_comb_res_mix[t, :])

    return post_backward
