"""The kernel that recomputes several layers. A task is one token."""

from array import array
from functools import partial
from itertools import chain, zip_longest

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.cpu.mixing import collapse, each_stream, hold_weights, next_streams
from cann_ops_tilelang.runtime import Call

# The columns that pass through all layers together. Their residual stays in the first-level cache.
_RECOMPUTED_COLUMNS = 2048


def forward(
    call: Call,
    *,
    initial_residual: Tensor,
    pre_mix_list: list[Tensor],
    layer_output_list: list[Tensor],
    post_mix_list: list[Tensor],
    comb_mix_list: list[Tensor],
    layer_input_list: list[Tensor],
    residual_list: list[Tensor],
) -> None:
    tokens, streams, hidden = initial_residual.shape
    inputs, outputs = len(layer_input_list), len(residual_list)
    saved = pre_mix_list, layer_output_list, post_mix_list, comb_mix_list
    lists = [*([tensor.contiguous() for tensor in tensors] for tensors in saved), layer_input_list, residual_list]
    by_layer = zip_longest(*([tensor.data_ptr() for tensor in tensors] for tensors in lists), fillvalue=0)
    addresses = torch.frombuffer(array("q", chain.from_iterable(by_layer)), dtype=torch.int64)
    traffic = initial_residual.nbytes * (1 + outputs) + 2 * layer_input_list[0].nbytes * inputs
    largest, *others = *residual_list, *layer_input_list
    bypasses_cache = cpu.should_stream(largest, hidden * largest.itemsize, *others)
    recompute(initial_residual.dtype, streams)(
        tokens, traffic, initial_residual, addresses, inputs, outputs, bypasses_cache
    )


def _stream(held: V.Buffer, column: V.Expr, count: V.Expr, m: V.Expr) -> V.Expr:
    return V.load(held[m, column], count)


@cpu.kernel
def recompute(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    """A row of `addresses` has one layer's tensors, in the order of the operator's lists."""
    tokens, hidden = V.sizes("tokens", "hidden")
    element, columns = V.storage(dtype), _RECOMPUTED_COLUMNS // streams * 4 // V.RUN * V.RUN or V.RUN

    @T.macro
    def layer(
        addresses: V.Buffer,
        index: V.Expr,
        t: V.Expr,
        start: V.Expr,
        length: V.Expr,
        held: V.Buffer,
        initial_residual: V.Buffer,
        bypasses_cache: V.Expr,
    ) -> None:
        pre = T.make_tensor(addresses[index, 0], (tokens, streams), "float32")
        x = T.make_tensor(addresses[index, 1], (tokens, hidden), element)
        post = T.make_tensor(addresses[index, 2], (tokens, streams), "float32")
        comb = T.make_tensor(addresses[index, 3], (tokens, streams, streams), "float32")
        layer_input = T.make_tensor(addresses[index, 4], (tokens, hidden), element)
        residual = T.make_tensor(addresses[index, 5], (tokens, streams, hidden), element)
        weights, staged = hold_weights(post, comb, t, pre), T.alloc_local((V.RUN,), element)
        for first, run in V.pieces(length, V.RUN):
            for offset, count in V.vectors(run):
                d = first + offset
                V.prefetch(x[t, start + d + length])
                if index == 0:
                    for m in each_stream(streams):
                        V.prefetch(initial_residual[t + 1, m, start + d])
                sums = next_streams(weights, V.load(x[t, start + d], count), partial(_stream, held, d, count))
                V.store(staged[offset], sums[streams], V.lanes())
                for j in each_stream(streams):
                    V.store(held[j, d], sums[j], V.lanes())
            V.copy_run(layer_input[t, start + first], staged[0], run, bypasses_cache)
            for j in T.serial(streams):
                V.copy_run(residual[t, j, start + first], held[j, first], run, bypasses_cache)

    @T.prim_func
    def recompute(
        t: T.int64,
        initial_residual: T.Tensor((tokens, streams, hidden), element),
        addresses: T.Tensor((T.dynamic("layers", "int64"), 6), "int64"),
        inputs: T.int64,
        outputs: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            held, rows = T.alloc_local((streams, columns), element), T.alloc_local((streams,), V.FLOATS)
            for start, length in V.pieces(hidden, columns):
                for d, count in V.vectors(length):
                    for m in each_stream(streams):
                        V.copy(held[m, d], initial_residual[t, m, start + d], count)
                for index in T.serial(outputs):
                    layer(addresses, index, t, start, length, held, initial_residual, bypasses_cache)
                if inputs > outputs:
                    pre = T.make_tensor(addresses[outputs, 0], (tokens, streams), "float32")
                    layer_input = T.make_tensor(addresses[outputs, 4], (tokens, hidden), element)
                    for d, count in V.vectors(length):
                        for m in each_stream(streams):
                            rows[m] = _stream(held, d, count, m)
                        V.store(layer_input[t, start + d], collapse(pre, t, rows), count, bypasses_cache)

    return recompute
