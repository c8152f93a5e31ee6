"""The norms' forward. A band's rows stay in UB, first for their statistics and then, in pieces, for the results."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend import fusing
from cann_ops_tilelang.codec.ascend.decoders import Tile
from cann_ops_tilelang.codec.ascend.storage import in_rows
from cann_ops_tilelang.codec.ascend.tiling import Cast
from cann_ops_tilelang.codec.fusion import Fusion
from cann_ops_tilelang.normalization.ascend import tiling
from cann_ops_tilelang.normalization.operands import Formula, Inputs
from cann_ops_tilelang.runtime import Call

_WIDEST_CAST = 2048


class Variant(NamedTuple):
    """The dtype of each tensor that a call has, and the steps that it takes."""

    x: torch.dtype
    x2: torch.dtype | None
    residual: torch.dtype | None
    weight: torch.dtype | None
    bias: torch.dtype | None
    out: torch.dtype | None
    is_scaled: bool
    centres: bool
    rounds: bool
    """Whether the residual sum is normalized as it is stored."""


def forward(
    call: Call,
    *,
    inputs: Inputs,
    formula: Formula,
    out: Tensor | None,
    residual_out: Tensor | None,
    rstd: Tensor,
    fusion: Fusion | None,
) -> None:
    x, given = inputs.x, (*inputs, out)
    band, cores = tiling.band_for(call, x)
    rounds = inputs.residual is not None and (formula.down_cast_before_norm or x.dtype == torch.float32)
    steps = formula.x_scale is not None, not formula.is_rms_norm, rounds
    variant = Variant._make([*(None if each is None else each.dtype for each in given), *steps])
    sums = inputs.residual if residual_out is None else residual_out
    matrices = (None if each is None else in_rows(torch.atleast_2d(each)) for each in (*given, sums))
    scalars = formula.eps, formula.out_scale, formula.x_scale or 0.0, float(x.shape[1]), int(residual_out is not None)
    fusing.launch(call, partial(norm_forward, variant, band), (*matrices, rstd, *scalars, cores), fusion, x.dtype)


@dataclass(frozen=True)
class _Band:
    """The inputs in UB. The first pass leaves what it has rounded in place of `x` and of `residual`."""

    variant: Variant
    x: A.Buffer
    x2: A.Buffer
    residual: A.Buffer


@T.macro
def _plus(left: A.Pair, right: A.Pair) -> A.Pair:
    even, odd = S.vadd(left[0], right[0]), S.vadd(left[1], right[1])
    return even, odd


@T.macro
def _rounded(pair: A.Pair, dtype: torch.dtype) -> A.Pair:
    if dtype == torch.float32:
        return pair
    even, odd = [S.vcvt(S.vcvt(half, "bfloat16", sat=False, part=0), "float32", part=0) for half in pair]
    return even, odd


@T.macro
def _first_pass(ub: _Band, x_scale: A.Pair, total: A.Pair, row: A.Expr, d: A.Expr, inside: A.Pair | None) -> None:
    """Add a step to the sum for the mean, or else to that of the squares."""
    variant, x = ub.variant, A.load(ub.x[row, d])
    added = x if ub.x2 is None else _rounded(_plus(x, A.load(ub.x2[row, d])), variant.x)
    scaled = _rounded(A.product(added, x_scale), variant.x) if variant.is_scaled else added
    if ub.x2 is not None or variant.is_scaled:
        A.store(ub.x[row, d], scaled)
    whole = scaled if ub.residual is None else _plus(scaled, A.load(ub.residual[row, d]))
    if variant.rounds:
        A.store(ub.residual[row, d], whole)
    values = A.padded(_rounded(whole, variant.x) if variant.rounds else whole, inside)
    if variant.centres:
        A.add(total, values)
    else:
        A.add_product(total, values, values)


@T.macro
def _reload(ub: _Band, row: A.Expr, d: A.Expr) -> A.Pair:
    first = A.load((ub.residual if ub.variant.rounds else ub.x)[row, d])
    return first if ub.variant.rounds or ub.residual is None else _plus(first, A.load(ub.residual[row, d]))


@T.macro
def _add_deviations(ub: _Band, shift: A.Pair, total: A.Pair, row: A.Expr, d: A.Expr, inside: A.Pair | None) -> None:
    centred = A.padded(_plus(_reload(ub, row, d), shift), inside)
    A.add_product(total, centred, centred)


@ascend.kernel
def norm_forward(variant: Variant, band: tuple[int, int], cast: Cast | None) -> A.PrimFunc:
    """`size` is the hidden size as a float. Unless it `keeps_sum`, `residual_out` is only a stand-in."""
    rows, width = band
    piece = rows, width if cast is None else min(width, _WIDEST_CAST, A.LANES * cast.target.block[1])
    copied, vectors = [sum(each.itemsize for each in dtypes if each) for dtypes in (variant[:3], variant[3:5])]
    cast_bytes = 0 if cast is None else rows * piece[1] * (variant.x.itemsize + fusing.TABLE_BYTES)
    out_bytes = rows * piece[1] * (variant.out.itemsize if variant.out is not None else 0)
    stages = tiling.stages(width * vectors + cast_bytes, rows * width * copied + out_bytes)

    @T.prim_func
    def norm_forward(
        x: tiling.declare("x", variant.x),
        x2: tiling.declare("x2", variant.x2),
        residual: tiling.declare("residual", variant.residual),
        weight: tiling.declare("weight", variant.weight),
        bias: tiling.declare("bias", variant.bias),
        out: tiling.declare("out", variant.out),
        residual_out: tiling.declare("residual_out", variant.residual),
        rstd: T.Tensor((T.dynamic("tokens"),), "float32"),
        eps: T.float32,
        out_scale: T.float32,
        x_scale: T.float32,
        size: T.float32,
        keeps_sum: T.int32,
        workers: T.int32,
    ) -> None:
        target = fusing.parameters(cast, piece)
        with T.Kernel(workers) as core:
            tokens, hidden = rstd.shape[0], T.min(x.shape[1], width)
            ub = _Band(variant, *[tiling.allocate(band, each) for each in variant[:3]])
            weight_ub, bias_ub = [tiling.allocate((1, width), each) for each in variant[3:5]]
            out_ub, held = tiling.allocate(piece, variant.out), fusing.hold(target)
            rstd_ub, shift_ub = [T.alloc_shared((max(rows, 8),), "float32") for _ in A.HALVES]
            staged = [each for each in (ub.x, ub.x2, ub.residual, out_ub, rstd_ub) if each is not None]
            T.annotate_buffer_versions(dict.fromkeys(staged, stages) | fusing.versions(held))
            tiling.fetch((weight, bias), (weight_ub, bias_ub), 0, 1, hidden)

            for task in T.Persistent([T.ceildiv(tokens, rows)], workers, core, group_size=1, num_stages=stages):
                top, height = task * rows, T.min(rows, tokens - task * rows)
                with T.Stage(0), T.Task():  # it keeps this loop in source order, which saves the scheduler its search
                    tiling.fetch((x, x2, residual), (ub.x, ub.x2, ub.residual), top, height, hidden)
                with T.SimdVF():
                    sizes, factor = (
                        S.vdup(size, "float32"),
                        A.both(S.vdup(x_scale, "float32")) if variant.is_scaled else None,
                    )
                    for row in T.serial(height):
                        total = A.zeros()
                        A.each_step(hidden, _first_pass, ub, factor, total, row)
                        squares = A.zeros() if variant.centres else total
                        if variant.centres:
                            shift = S.vneg(A.divide(A.total(total), sizes))
                            S.vsts(shift_ub[row], shift, dist="ONEPT_B32")
                            S.mem_bar("VST_VLD")
                            A.each_step(hidden, _add_deviations, ub, A.both(shift), squares, row)
                        root = S.vsqrt(S.vadds(A.divide(A.total(squares), sizes), eps))
                        S.vsts(rstd_ub[row], A.divide(S.vdup(1.0, "float32"), root), dist="ONEPT_B32")

                for number in (0,) if piece == band else T.Pipelined(T.ceildiv(hidden, piece[1]), num_stages=stages):
                    tile = Tile(top, number * piece[1], height, T.min(piece[1], hidden - number * piece[1]))
                    with T.Stage(0), T.SimdVF():
                        scale = A.both(S.vdup(out_scale, "float32"))
                        for row in T.serial(height):
                            reciprocal = A.both(S.vld(rstd_ub[row], "BRC_B32"))
                            offset = A.both(S.vld(shift_ub[row], "BRC_B32")) if variant.centres else None
                            for place in A.steps(tile.width):
                                d = tile.left + place
                                values = _reload(ub, row, d)
                                if ub.residual is not None and not variant.rounds:
                                    A.store(ub.residual[row, d], values)
                                normal = A.product(_plus(values, offset) if variant.centres else values, reciprocal)
                                gain = (
                                    A.product(A.load(weight_ub[0, d]), scale) if variant.weight is not None else scale
                                )
                                scaled = A.product(normal, gain)
                                y = _plus(scaled, A.load(bias_ub[0, d])) if variant.bias is not None else scaled
                                for buffer in [out_ub] * bool(variant.out) + ([] if held is None else [held.values_ub]):
                                    A.store(buffer[row, place], y)
                    if variant.out is not None:
                        T.assume_no_conflict(out)
                        T.copy(
                            out_ub[:height, : tile.width], out[top : top + height, tile.left : tile.left + tile.width]
                        )
                    if held is not None:
                        fusing.quantize(held, tile)
                T.assume_no_conflict(rstd)
                T.copy(rstd_ub[:height], rstd[top : top + height])
                if variant.residual is not None:
                    T.assume_no_conflict(residual_out)
                    kept = T.min(height, keeps_sum * rows)
                    T.copy(ub.residual[:kept, :hidden], residual_out[top : top + kept, :hidden])

    return norm_forward
