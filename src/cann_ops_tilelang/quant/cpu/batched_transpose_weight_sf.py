"""The kernel of `batched_transpose_weight_sf`. A task is one row of words, of either result."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu.elements import EXPONENT, NAN
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, sf: list[Tensor], block_size: int, sf0: list[Tensor], sf1: list[Tensor]) -> None:
    wrong = call.zeros((1,), torch.float32)
    for scales in sf:
        find_wrong()(1, scales.nbytes, scales, wrong, scales.numel())
    cpu.check_report(_require_none, wrong)
    for scales, *results in zip(sf, sf0, sf1, strict=True):
        down, across = scales.shape[-2:]
        tasks = sum(result.numel() // result.shape[-1] for result in results)
        spread_words()(tasks, 2 * results[0].nbytes, scales, *results, down, across, block_size)


def _require_none(wrong: Tensor) -> None:
    if wrong.view(torch.int32).item():
        raise ValueError(f"sf must hold powers of two, as round_sf=True gives them, got {wrong.item()}")


@cpu.kernel
def find_wrong() -> V.PrimFunc:
    """It copies to `wrong` a scale that no byte stands for, if there is one."""
    shape = V.sizes("scale_count")

    @T.prim_func
    def find_wrong(task: T.int64, sf: T.Tensor(shape, "int32"), wrong: T.Tensor((1,), "int32"), size: T.int64) -> None:
        with T.Kernel(1):
            for i in T.serial(size):
                if (sf[i] & ~EXPONENT) != 0 and sf[i] != NAN:
                    wrong[0] = sf[i]

    return find_wrong


@cpu.kernel
def spread_words() -> V.PrimFunc:
    scale_count, sf0_count, sf1_count = V.sizes("scale_count", "sf0_count", "sf1_count")

    @T.prim_func
    def spread_words(
        task: T.int64,
        sf: T.Tensor((scale_count,), "int32"),
        sf0: T.Tensor((sf0_count,), "uint16"),
        sf1: T.Tensor((sf1_count,), "uint16"),
        down: T.int64,
        across: T.int64,
        block_size: T.int64,
    ) -> None:
        with T.Kernel(1):
            words0, words1 = V.keep(V.ceil_div(across, 2)), V.keep(V.ceil_div(down, 2))
            group, p = V.keep(V.div(task, words0 + words1)), V.keep(V.mod(task, words0 + words1))
            if p < words0:
                _fill(sf0, group * words0 + p, sf, group * down * across, (down, across), (across, 1), p, block_size)
            else:
                row = group * words1 + p - words0
                _fill(sf1, row, sf, group * down * across, (across, down), (1, across), p - words0, block_size)

    return spread_words


@T.macro
def _fill(
    words: V.Buffer,
    row: V.Expr,
    scales: V.Buffer,
    first: V.Expr,
    shape: tuple[V.Expr, V.Expr],
    strides: tuple[V.Expr, V.Expr],
    p: V.Expr,
    repeats: V.Expr,
) -> None:
    """Fill a row with word `p` of each row of the matrix of scales that starts at `first`."""
    for i in T.serial(shape[0]):
        low = V.keep(first + i * strides[0] + 2 * p * strides[1])
        high = T.if_then_else(2 * p + 1 < shape[1], scales[low + strides[1]] >> 23, 0)
        word, start = V.keep(V.halves(scales[low] >> 23 | high << 8)), V.keep((row * shape[0] + i) * repeats)
        for k, count in V.vectors(repeats):
            V.store(words[start + k], word, count)
