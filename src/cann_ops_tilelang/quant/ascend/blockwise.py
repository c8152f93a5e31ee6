"""The kernel of the block, token, channel and MX casts: the codec's steps, on a plain matrix or a quantized pair."""

from functools import partial

from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.codec.ascend import casting, decoders, launching, producers, tiling
from cann_ops_tilelang.codec.ascend.storage import Storage, in_rows, operands
from cann_ops_tilelang.codec.ascend.windows import declare_rows
from cann_ops_tilelang.codec.formats import Recipe
from cann_ops_tilelang.codec.quantized import Quantized, Target
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, source: Tensor | Quantized, target: Target, how: Recipe) -> None:
    if isinstance(source, Tensor):
        inputs = in_rows(source), None
        launching.cast(call, partial(quantize, None), inputs, target, how, source.dtype, source.itemsize)
        return
    if source.block[0].bit_count() > 1 or source.block[1] % tiling.SPAN:
        call.refuse(
            f"takes a pair whose blocks have a power of two of rows and a multiple of {tiling.SPAN} columns, "
            f"got {source.block}"
        )
    x, x_sf, storage = operands(call, source)
    # A pair needs room for its scales too. Down a column each takes a block of UB, however few rows a tile has.
    value_bytes = 3 if tiling.spans_rows(target.block[1], target.shape[1]) else 2
    launching.cast(call, partial(quantize, storage), (x, x_sf), target, how, storage.dtype, value_bytes)


@ascend.kernel
def quantize(pair: Storage | None, cast: tiling.Cast) -> A.PrimFunc:
    """A plain matrix leaves `x_sf` unused."""
    if pair is None:
        x_type, x_sf_type = declare_rows("x", A.element(cast.dtype)), T.Tensor((1, 1), "float32")
    else:
        x_type, x_sf_type = decoders.declare(pair, "x", "x_sf")

    @T.prim_func
    def quantize(x: x_type, x_sf: x_sf_type) -> None:
        target = casting.parameters(cast)
        with T.Kernel(target.cores) as core:
            casting.run(
                target, core, producers.plain(cast, x) if pair is None else producers.decoded(cast, pair, x, x_sf)
            )

    return quantize
