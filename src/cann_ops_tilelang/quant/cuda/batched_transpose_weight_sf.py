"""The kernel of `batched_transpose_weight_sf`. A block reads a square tile of scales, and writes it to both results."""

import math
from collections.abc import Callable

from torch import Tensor

from cann_ops_tilelang.backends import addresses, cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.cuda.elements import EXPONENT
from cann_ops_tilelang.quant.weight_batches import NAN, WEIGHTS, batches
from cann_ops_tilelang.runtime import Call

_SIDE, _PACKING = 16, 4


def forward(call: Call, *, sf: list[Tensor], block_size: int, sf0: list[Tensor], sf1: list[Tensor]) -> None:
    written = [cuda.aligned(each) for each in sf0], [cuda.aligned(each) for each in sf1]
    for batch in batches(sf, *written, _SIDE):
        arguments = batch.anchor, batch.weights, max(batch.tiles), block_size, *batch.lists
        spread_words(math.gcd(block_size, 4))(*arguments, indirect=batch.tensors)
    for result, own in zip(sf0 + sf1, written[0] + written[1], strict=True):
        cuda.copy_back(result, own)


@cuda.kernel
def spread_words(pack: int) -> C.PrimFunc:
    """After `block_size` come the lists of a `Batch`."""

    @T.prim_func
    def spread_words(anchor: T.Tensor((1,), "float32"), weights: T.int32, tiles: T.int32, block_size: T.int32) -> None:
        lists = addresses.parameters(6, WEIGHTS)
        (sf, sf0, sf1), sizes = lists[:3], lists[3:]
        with T.Kernel(tiles, weights, threads=_SIDE**2) as (tile, w):
            groups, down, across = (addresses.chosen(each, w) for each in sizes)
            high, wide = C.keep((down + (_SIDE - 1)) // _SIDE), C.keep((across + (_SIDE - 1)) // _SIDE)
            group = C.keep(T.truncdiv(C.wide(tile), high * wide))
            top = C.keep(T.truncmod(T.truncdiv(C.wide(tile), wide), high) * _SIDE)
            left = C.keep(T.truncmod(C.wide(tile), wide) * _SIDE)
            fields, bits = T.alloc_shared((_SIDE, _SIDE + 1), "int32"), T.alloc_var("int32", 0)
            scales, i, j = (
                addresses.tensor(sf, w, (groups, down, across), "int32"),
                C.thread() // _SIDE,
                C.thread() % _SIDE,
            )
            if group < groups and top + i < down and left + j < across:
                bits = scales[group, top + i, left + j]
            C.require((bits & EXPONENT) == bits or bits == NAN, "sf must hold powers of two")
            fields[i, j] = bits >> 23
            T.sync_threads()
            if group < groups:
                _write(sf0, w, group, (down, across), (top, left), lambda r, c: fields[r, c], block_size, pack)
                _write(sf1, w, group, (across, down), (left, top), lambda r, c: fields[c, r], block_size, pack)

    return spread_words


@T.macro
def _write(
    results: list[C.Expr],
    w: C.Expr,
    group: C.Expr,
    shape: tuple[C.Expr, C.Expr],
    corner: tuple[C.Expr, C.Expr],
    field: Callable[[C.Expr, C.Expr], C.Expr],
    repeats: C.Expr,
    pack: int,
) -> None:
    """Write the words along the rows of a tile, whose exponent fields `field(row, column)` gives."""
    words, packs = C.keep((shape[1] + (_PACKING - 1)) // _PACKING), C.keep(repeats // pack)
    result = addresses.tensor(results, w, ((group + 1) * words * shape[0] * packs, pack), "int32")
    held = T.alloc_local((pack,), "int32")
    for item in T.serial(C.thread(), _SIDE // _PACKING * _SIDE * packs, _SIDE**2):
        line = C.keep(T.truncdiv(item, packs))
        p, i = line // _SIDE, line % _SIDE
        if corner[0] + i < shape[0] and corner[1] // _PACKING + p < words:
            word = C.keep(sum([field(i, _PACKING * p + f) << 8 * f for f in range(_PACKING)]))
            for k in T.unroll(pack):
                held[k] = word
            row = (group * words + corner[1] // _PACKING + p) * shape[0] + corner[0] + i
            C.move(result[C.keep(row * packs + T.truncmod(item, packs)), 0], held[0], pack)
