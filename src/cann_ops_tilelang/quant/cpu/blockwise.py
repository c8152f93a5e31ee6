"""The kernel of the block, token, channel and MX casts: the codec's steps, on a plain matrix or a quantized pair."""

from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import casting, launching, matrix, producers, scales
from cann_ops_tilelang.codec.cpu.variants import Cast, Encoding
from cann_ops_tilelang.codec.formats import Recipe
from cann_ops_tilelang.codec.quantized import Quantized, Target
from cann_ops_tilelang.quant.cpu import cast_back
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, source: Tensor | Quantized, target: Target, how: Recipe) -> None:
    if isinstance(source, Quantized) and not launching.can_hold_tiles(target):
        pair, source = source, call.empty(target.shape, torch.float32)
        cast_back.forward(call, source=pair, result=source)
    if isinstance(source, Tensor):
        x = launching.with_adjacent_columns(source)
        launching.cast(call, partial(quantize, x.dtype), (x, None, 1), target, how, holds_tiles=False)
    else:
        x, x_sf, encoding = launching.readable(source)
        launching.cast(call, partial(quantize, encoding), (x, x_sf, min(source.block[0], len(x))), target, how)


@cpu.kernel
def quantize(kind: torch.dtype | Encoding, cast: Cast) -> V.PrimFunc:
    @T.prim_func
    def quantize(
        task: T.int64,
        x: matrix.declare("x", kind),
        x_sf: scales.declare("x_sf", kind if isinstance(kind, Encoding) else None),
        x_block_rows: T.int64,
    ) -> None:
        target = casting.parameters(cast)
        with T.Kernel(1):
            if isinstance(kind, Encoding):
                casting.run(target, task, producers.decoded(cast, kind, x, x_sf, x_block_rows))
            else:
                casting.run(target, task, producers.plain(x, kind))

    return quantize
