"""The kernel of `batched_transpose_weight_sf`. A task reads a square tile of scales, and writes it to both results."""

from collections.abc import Callable

from torch import Tensor

from cann_ops_tilelang.backends import addresses, ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.codec.ascend.decoders import EXPONENT
from cann_ops_tilelang.quant.weight_batches import NAN, WEIGHTS, batches
from cann_ops_tilelang.runtime import Call

_SIDE, _THREADS = 16, 512

_PASS_CONFIGS = {
    "tl.disable_loop_unswitching": True,  # it fails on a tensor made from an address
    "tl.disable_thread_storage_sync": True,  # threads share no word, which TileLang cannot prove
}


def forward(call: Call, *, sf: list[Tensor], block_size: int, sf0: list[Tensor], sf1: list[Tensor]) -> None:
    for batch in batches(sf, sf0, sf1, _SIDE):
        cores = min(call.cores, max(batch.tiles))
        spread_words(block_size)(batch.anchor, batch.weights, cores, *batch.lists, indirect=batch.tensors)


@ascend.kernel
def spread_words(block_size: int) -> A.PrimFunc:
    """After `cores` come the lists of a `Batch`."""

    @T.prim_func
    def spread_words(anchor: T.Tensor((1,), "float32"), weights: T.int32, cores: T.int32) -> None:
        lists = addresses.parameters(6, WEIGHTS)
        (sf, sf0, sf1), sizes = lists[:3], lists[3:]
        T.annotate_pass_configs(_PASS_CONFIGS)
        with T.Kernel(cores) as core:
            scales_ub = T.alloc_shared((_SIDE, _SIDE), "int32")
            sf0_ub = T.alloc_shared((_SIDE // 2, _SIDE * block_size), "int16")
            sf1_ub = T.alloc_shared((_SIDE // 2, _SIDE * block_size), "int16")
            for w in T.serial(weights):
                groups, down, across = (
                    A.computed_once(T.cast(addresses.chosen(each, w), "int32"))[0] for each in sizes
                )
                high, wide = T.ceildiv(down, _SIDE), T.ceildiv(across, _SIDE)
                scales = addresses.tensor(sf, w, (groups, down, across), "int32")
                by_rows = addresses.tensor(sf0, w, (groups, T.ceildiv(across, 2), down * block_size), "int16")
                by_columns = addresses.tensor(sf1, w, (groups, T.ceildiv(down, 2), across * block_size), "int16")
                for task in T.Persistent([groups * high * wide], cores, core, group_size=1):
                    group = A.computed_once(T.truncdiv(task, high * wide))
                    top = A.computed_once(T.truncmod(T.truncdiv(task, wide), high) * _SIDE)
                    left = A.computed_once(T.truncmod(task, wide) * _SIDE)
                    height, width = T.min(_SIDE, down - top), T.min(_SIDE, across - left)
                    T.copy(scales[group, top : top + height, left : left + width], scales_ub[:height, :width])
                    with T.SimtVF(threads=_THREADS):
                        i, j = T.get_thread_binding() // _SIDE, T.get_thread_binding() % _SIDE
                        if i < height and j < width:
                            bits = scales_ub[i, j]
                            T.device_assert((bits & EXPONENT) == bits or bits == NAN, "sf must hold powers of two")
                        _spread(sf0_ub, lambda r, c: scales_ub[r, c], height, width, block_size)
                        _spread(sf1_ub, lambda r, c: scales_ub[c, r], width, height, block_size)
                    _store(sf0_ub, by_rows, group, (top, left), (height, width), block_size)
                    _store(sf1_ub, by_columns, group, (left, top), (width, height), block_size)

    return spread_words


@T.macro
def _spread(
    words_ub: A.Buffer, scale: Callable[[A.Expr, A.Expr], A.Expr], rows: A.Expr, columns: A.Expr, repeats: int
) -> None:
    """Make the words along the rows of a tile, whose bits `scale(row, column)` gives."""
    for item in T.serial(T.get_thread_binding(), _SIDE // 2 * _SIDE * repeats, _THREADS):
        p, place = item // (_SIDE * repeats), item % (_SIDE * repeats)
        if place < rows * repeats and 2 * p < columns:
            high = T.if_then_else(2 * p + 1 < columns, scale(place // repeats, 2 * p + 1) >> 23, 0)
            words_ub[p, place] = T.cast(scale(place // repeats, 2 * p) >> 23 | high << 8, "int16")


@T.macro
def _store(
    words_ub: A.Buffer,
    result: A.Buffer,
    group: A.Expr,
    corner: tuple[A.Expr, A.Expr],
    shape: tuple[A.Expr, A.Expr],
    repeats: int,
) -> None:
    p, words, start, length = corner[1] // 2, (shape[1] + 1) // 2, corner[0] * repeats, shape[0] * repeats
    T.copy(words_ub[:words, :length], result[group, p : p + words, start : start + length])
