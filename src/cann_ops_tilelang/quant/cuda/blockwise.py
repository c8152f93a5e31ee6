"""The kernel of the block, token, channel and MX casts: the codec's steps, on a plain matrix or a quantized pair."""

from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.cuda import casting, launching, matrices, producers
from cann_ops_tilelang.codec.cuda.variants import Cast, Codes
from cann_ops_tilelang.codec.formats import Recipe
from cann_ops_tilelang.codec.quantized import Quantized, Target
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, source: Tensor | Quantized, target: Target, how: Recipe) -> None:
    kernel_for = partial(quantize, launching.kind_of(call, source))
    if isinstance(source, Tensor) and target.writes == "values":
        # A flat copy would also write back the gaps between rows.
        rows = source if cuda.is_aligned(source[0]) else cuda.aligned(source)
        launching.cast(call, kernel_for, (), [rows], target, how)
        cuda.copy_back(source, rows)
    else:
        launching.cast(call, kernel_for, (), [source], target, how)


@cuda.kernel
def quantize(kind: torch.dtype | Codes, cast: Cast) -> C.PrimFunc:
    @T.prim_func
    def quantize() -> None:
        x, target = matrices.parameters("x", kind), casting.parameters(cast)
        with T.Kernel(target.blocks, threads=cast.tiling.threads) as block:
            casting.run(target, block, producers.plain(x), x)

    return quantize
