"""The kernel that recomputes several layers. A thread takes one pack of a token through them all, in its registers."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from cann_ops_tilelang.backends import addresses, cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.mhc.cuda.mixing import collapse, load_row, load_streams, remix
from cann_ops_tilelang.runtime import Call

_LAYERS = 16  # in one launch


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
    _, streams, hidden = initial_residual.shape
    kernel = recompute(initial_residual.dtype, streams, hidden, _LAYERS)
    saved = pre_mix_list, layer_output_list, post_mix_list, comb_mix_list
    for first in range(0, len(layer_input_list), _LAYERS):
        group = slice(first, first + _LAYERS)
        start = residual_list[first - 1].view(initial_residual.shape) if first else initial_residual
        # A copy made here may be freed once the launch is queued, since its memory is reused in the stream's order.
        read = [[cuda.aligned(tensor) for tensor in tensors[group]] for tensors in saved]
        layer_inputs = [cuda.aligned(tensor) for tensor in layer_input_list[group]]
        residuals = [cuda.aligned(tensor) for tensor in residual_list[group]]
        lists = *read, layer_inputs, residuals
        pointers = (pointer for tensors in lists for pointer in addresses.of(tensors, _LAYERS))
        kernel(start, len(layer_inputs), len(residuals), *pointers, indirect=list(chain(*lists)))
        for result, written in zip(
            layer_input_list[group] + residual_list[group], layer_inputs + residuals, strict=True
        ):
            cuda.copy_back(result, written)


@cuda.kernel
def recompute(dtype: torch.dtype, streams: int, hidden: int, most_layers: int) -> C.PrimFunc:
    """There are `layers` inputs, and `outputs` outputs. After those come the addresses, list by list."""
    (tokens,) = C.sizes("tokens")
    row = C.row(dtype, hidden)

    def tensor(of_layers: Sequence[C.Expr], layer: C.Expr, *shape: int, element: str = "float32") -> C.Buffer:
        return addresses.tensor(of_layers, layer, (tokens, *shape), element)

    @T.prim_func
    def recompute(
        initial_residual: T.Tensor((tokens, streams, hidden), row.element), layers: T.int32, outputs: T.int32
    ) -> None:
        pres, layer_outputs, posts, combs, layer_inputs, residuals = addresses.parameters(6, most_layers)
        with T.Kernel(C.blocks(tokens * row.packs), threads=C.THREADS) as block:
            t, d = row.locate(C.item(block))
            rounded = T.alloc_local((row.pack,), row.element)
            if t < tokens:
                rows = load_streams(initial_residual, t, d, row.pack)
                for layer in T.serial(layers):
                    pre = tensor(pres, layer, streams)
                    layer_input = tensor(layer_inputs, layer, hidden, element=row.element)
                    collapsed = collapse(rows, load_row(pre, (t, 0), streams))
                    C.move(layer_input[t, d], collapsed[0], row.pack)
                    if layer < outputs:
                        layer_output = tensor(layer_outputs, layer, hidden, element=row.element)
                        post, comb = tensor(posts, layer, streams), tensor(combs, layer, streams, streams)
                        residual = tensor(residuals, layer, streams, hidden, element=row.element)
                        mixed = remix(load_row(layer_output, (t, d), row.pack), rows, post, comb, t)
                        for m in T.unroll(streams):
                            C.move(rounded[0], mixed[m, 0], row.pack)
                            C.move(residual[t, m, d], rounded[0], row.pack)
                            C.move(rows[m, 0], rounded[0], row.pack)

    return recompute
