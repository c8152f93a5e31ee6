"""The kernel that recomputes several layers. A thread takes one pack of a token through them all, in its registers."""

from collections.abc import Sequence

import torch

from cann_ops_tilelang.backends import addresses
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.mhc.cuda.mixing import collapse, load_row, load_streams, remix


def recompute(dtype: torch.dtype, streams: int, hidden: int, most_layers: int) -> C.PrimFunc:
    """There are `layers` inputs, and `outputs` outputs. After those come the addresses, list by list."""
    (tokens,) = C.sizes("tokens")
    row = C.row(dtype, hidden)

    def tensor(of_layers: Sequence[C.Expr], layer: C.Expr, *shape: int, element: str = "float32") -> C.Buffer:
        return addresses.tensor(of_layers, layer, (tokens, *shape), element)

    @T.prim_func
    def recompute(initial: T.Tensor((tokens, streams, hidden), row.element), layers: T.int32, outputs: T.int32) -> None:
        pres, layer_outputs, posts, combs, layer_inputs, residuals = addresses.parameters(6, most_layers)
        with T.Kernel(C.blocks(tokens * row.packs), threads=C.THREADS) as block:
            t, d = row.locate(C.item(block))
            rounded = T.alloc_local((row.pack,), row.element)
            if t < tokens:
                rows = load_streams(initial, t, d, row.pack)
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
