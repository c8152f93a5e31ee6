"""SwiGLU's forward, with or without a cast."""

from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend import fusing
from cann_ops_tilelang.codec.ascend.producers import copy_in
from cann_ops_tilelang.codec.ascend.storage import in_rows
from cann_ops_tilelang.codec.ascend.tiling import STAGES, Cast
from cann_ops_tilelang.codec.fusion import Fusion
from cann_ops_tilelang.quant.ascend import swiglu_tiles as tiles
from cann_ops_tilelang.quant.swiglu_rows import Rows
from cann_ops_tilelang.runtime import Call

_TILE = 16, tiles.COLUMNS


def forward(
    call: Call, *, x: Tensor, rows: Rows, y: Tensor | None, fusion: Fusion | None, counts: Tensor | None
) -> None:
    arguments = tiles.arguments(call, rows, len(x), x.shape[1] // 2, _TILE)
    partials = None if counts is None else call.empty((arguments[-1], 4, A.LANES), torch.int32)
    options = x.dtype, None if y is None else y.dtype, rows.topk_weights is not None, counts is not None
    inputs = in_rows(x), None if y is None else in_rows(y), partials, *arguments
    fusing.launch(call, partial(swiglu_forward, *options), inputs, fusion)
    if counts is not None and partials is not None:
        torch.sum(partials, (0, 2), out=counts)


@T.macro
def _count(
    counts: A.Buffer, x_ub: list[A.Buffer], limits: tuple[A.Expr, ...], row: A.Expr, d: A.Expr, inside: A.Pair | None
) -> None:
    low, high, zero = limits
    gate, value = A.padded(A.load(x_ub[0][row, d]), inside), A.padded(A.load(x_ub[1][row, d]), inside)
    ones = A.padded(A.both(S.vdup(1.0, "float32")), inside)
    for h in A.HALVES:
        for k, (lesser, greater) in enumerate([(high, gate[h]), (high, value[h]), (value[h], low), (zero, ones[h])]):
            counts[k] = S.vadd(counts[k], S.vdup(1, "int32", S.vcmp(lesser, greater, op="lt")))


@ascend.kernel
def swiglu_forward(
    dtype: torch.dtype, rounded: torch.dtype | None, is_weighted: bool, is_counted: bool, cast: Cast | None
) -> A.PrimFunc:
    """`counts` has each core's, lane by lane."""
    shape = _TILE

    @T.prim_func
    def swiglu_forward(
        x: tiles.declare("x", dtype),
        y: tiles.declare("y", rounded),
        counts: T.Tensor((T.dynamic("counters") if is_counted else 1, 4, A.LANES), "int32"),
    ) -> None:
        given, target = tiles.parameters(is_weighted), fusing.parameters(cast, shape)
        with T.Kernel(given.workers) as core:
            x_ub, held = [T.alloc_shared(shape, x.dtype) for _ in A.HALVES], fusing.hold(target)
            y_ub = T.alloc_shared(shape, y.dtype) if held is None else held.values_ub
            weights_ub, counts_ub = T.alloc_shared(shape[:1], "float32"), T.alloc_shared((4, A.LANES), "int32")
            staged = [*x_ub, y_ub, *[weights_ub] * is_weighted]
            T.annotate_buffer_versions(
                dict.fromkeys(staged, STAGES) | fusing.versions(held) | dict.fromkeys([counts_ub] * is_counted, 1)
            )
            if is_counted:
                with T.SimdVF():
                    for k in range(4):
                        S.vsts(counts_ub[k, 0], S.vdup(0, "int32"))

            for task in T.Persistent([given.tasks], given.workers, core, group_size=1, num_stages=STAGES):
                tile, real = tiles.locate(given, task, shape[0])
                with T.Task():
                    for half in A.HALVES:
                        copy_in(x, x_ub[half], tiles.in_half(real, given.hidden, half))
                    if is_weighted:
                        T.copy(given.topk_weights[real.top : real.top + real.height], weights_ub[: real.height])
                with T.SimdVF():
                    limits = tiles.limits_of(given)
                    for row in T.serial(real.height):
                        weight = tiles.weight_of(given, weights_ub, row) if is_weighted else None
                        for d in A.steps(tile.width):
                            gate, value = A.load(x_ub[0][row, d]), A.load(x_ub[1][row, d])
                            plain = [tiles.activate(*tiles.clamp(gate[h], value[h], limits)) for h in A.HALVES]
                            A.store(y_ub[row, d], A.product(plain, weight) if is_weighted else plain)
                    tiles.clear_gaps([y_ub], tile, real)
                    if is_counted:
                        found = S.alloc_local((4,), "int32")
                        for k in range(4):
                            found[k] = S.vld(counts_ub[k, 0])
                        for row in T.serial(real.height):
                            A.each_step(tile.width, _count, found, x_ub, limits, row)
                        for k in range(4):
                            S.vsts(counts_ub[k, 0], found[k])
                if held is None:
                    T.assume_no_conflict(y)
                    tiles.copy_out(y_ub, y, tile)
                else:
                    fusing.quantize(held, tile)
            if is_counted:
                T.copy(counts_ub, counts[core, :, :])

    return swiglu_forward
