"""SwiGLU's backward, with or without a cast."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend import decoders, fusing
from cann_ops_tilelang.codec.ascend.producers import copy_in
from cann_ops_tilelang.codec.ascend.storage import Storage, in_rows, operands
from cann_ops_tilelang.codec.ascend.tiling import STAGES, Cast
from cann_ops_tilelang.codec.fusion import Fusion
from cann_ops_tilelang.codec.quantized import Quantized
from cann_ops_tilelang.quant.ascend import swiglu_tiles as tiles
from cann_ops_tilelang.quant.swiglu_rows import Rows
from cann_ops_tilelang.runtime import Call

_TILE = 8, tiles.COLUMNS


def backward(
    call: Call,
    *,
    x: Tensor | Quantized,
    act_x_grad: Tensor,
    rows: Rows,
    x_grad: Tensor,
    weight_grad: Tensor | None,
    act_out: Tensor | None,
    fusion: Fusion | None,
) -> None:
    count, hidden = act_x_grad.shape
    if isinstance(x, Quantized) and fusion is not None:
        scales = (each for each in (x.sf, fusion.target.sf) if each is not None and not each.is_floating_point())
        if hidden % (word := x.block[1] * max([1, *(each.itemsize for each in scales)])):
            call.refuse(f"takes halves of whole words of scales, here of {word} columns each, got {hidden} columns")
    *source, kind = (in_rows(x), None, x.dtype) if isinstance(x, Tensor) else operands(call, x)
    partials = None if weight_grad is None else call.empty((-(-hidden // tiles.COLUMNS), count), torch.float32)
    options = kind, act_x_grad.dtype, x_grad.dtype, weight_grad is not None, act_out is not None
    results = in_rows(x_grad), *(None if each is None else in_rows(each) for each in (partials, act_out))
    inputs = *source, in_rows(act_x_grad), *results, *tiles.arguments(call, rows, count, hidden, _TILE)
    fusing.launch(call, partial(swiglu_backward, *options), inputs, fusion)
    if partials is not None:
        torch.sum(partials, 0, out=weight_grad)


@dataclass(frozen=True)
class _Buffers:
    """Those of the backward. One that a call has no use for is `None`."""

    x: list[Any]
    """For each half, its values or its `decoders.Reader`."""
    grad: A.Buffer
    x_grad: list[list[A.Buffer]]
    """For each half, all that get its gradient."""
    act_out: A.Buffer


@T.macro
def _load_half(source: Any, row: A.Expr, d: A.Expr) -> A.Pair:
    if isinstance(source, decoders.Reader):
        even, odd = decoders.load_values(source, None, row, d, decoders.load_scales(source, row, d))
    else:
        even, odd = A.load(source[row, d])
    return even, odd


@T.macro
def _gradients(
    raw: tuple[A.Expr, A.Expr], clamped: tuple[A.Expr, ...], grad: A.Expr, limits: tuple[A.Expr, ...]
) -> tuple[A.Expr, A.Expr]:
    (gate, value, divisor), (_, high, zero) = clamped, limits
    one = S.vdup(1.0, "float32")
    sigmoid = A.divide(one, divisor)
    through = S.vmul(grad, sigmoid)
    to_gate = S.vmul(S.vmul(through, value), S.vadds(S.vmul(gate, S.vsub(one, sigmoid)), 1.0))
    gate_grad = S.vsel(zero, to_gate, S.vcmp(raw[0], high, op="gt"))
    value_grad = S.vsel(zero, S.vmul(through, gate), S.vcmp(S.vabs(raw[1]), high, op="gt"))
    return gate_grad, value_grad


@T.macro
def _differentiate(
    ub: _Buffers,
    limits: tuple[A.Expr, ...],
    weight: A.Pair | None,
    total: A.Pair | None,
    row: A.Expr,
    d: A.Expr,
    inside: A.Pair | None,
) -> None:
    gate, value, grad = _load_half(ub.x[0], row, d), _load_half(ub.x[1], row, d), A.load(ub.grad[row, d])
    clamped = [tiles.clamp(gate[h], value[h], limits) for h in A.HALVES]
    weighted = grad if weight is None else A.product(grad, weight)
    found = [_gradients((gate[h], value[h]), clamped[h], weighted[h], limits) for h in A.HALVES]
    for half in A.HALVES:
        for buffer in ub.x_grad[half]:
            A.store(buffer[row, d], (found[0][half], found[1][half]))
    if weight is not None or ub.act_out is not None:
        plain = [tiles.activate(*clamped[h]) for h in A.HALVES]
        if weight is not None:
            A.add_product(total, A.padded(grad, inside), A.padded(plain, inside))
        if ub.act_out is not None:
            A.store(ub.act_out[row, d], plain if weight is None else A.product(plain, weight))


@ascend.kernel
def swiglu_backward(
    kind: torch.dtype | Storage,
    dtype: torch.dtype,
    rounded: torch.dtype,
    is_weighted: bool,
    do_recompute: bool,
    cast: Cast | None,
) -> A.PrimFunc:
    """`weight_grad` has a row of partial sums for each column of tiles."""
    shape, is_pair = _TILE, isinstance(kind, Storage)
    kinds = (
        decoders.declare(kind, "x", "x_sf")
        if isinstance(kind, Storage)
        else (tiles.declare("x", kind), tiles.declare("", None))
    )

    @T.prim_func
    def swiglu_backward(
        x: kinds[0],
        x_sf: kinds[1],
        act_x_grad: tiles.declare("act_x_grad", dtype),
        x_grad: tiles.declare("x_grad", rounded),
        weight_grad: tiles.declare("weight_grad", torch.float32 if is_weighted else None),
        act_out: tiles.declare("act_out", rounded if do_recompute else None),
    ) -> None:
        given, target = tiles.parameters(is_weighted), fusing.parameters(cast, shape)
        with T.Kernel(given.workers) as core:
            sources = [
                decoders.allocate(kind, shape) if is_pair else T.alloc_shared(shape, act_x_grad.dtype) for _ in A.HALVES
            ]
            held, x_grad_ub = (
                [fusing.hold(target) for _ in A.HALVES],
                [T.alloc_shared(shape, x_grad.dtype) for _ in A.HALVES],
            )
            grad_ub = T.alloc_shared(shape, act_x_grad.dtype)
            act_out_ub = T.alloc_shared(shape, act_out.dtype) if do_recompute else None
            weights_ub, sums_ub = T.alloc_shared(shape[:1], "float32"), T.alloc_shared(shape[:1], "float32")
            results = [[x_grad_ub[half], *([held[half].values_ub] if is_pair else [])] for half in A.HALVES]
            ub = _Buffers(sources, grad_ub, results, act_out_ub)
            staged = [grad_ub, *x_grad_ub, *[act_out_ub] * do_recompute, *[weights_ub, sums_ub] * is_weighted]
            read = (
                sources[0].versions(STAGES) | sources[1].versions(STAGES) if is_pair else dict.fromkeys(sources, STAGES)
            )
            T.annotate_buffer_versions(dict.fromkeys(staged, STAGES) | read | fusing.versions(*held))

            for task in T.Persistent([given.tasks], given.workers, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(x_grad)
                if is_weighted:
                    T.assume_no_conflict(weight_grad)
                if do_recompute:
                    T.assume_no_conflict(act_out)
                tile, real = tiles.locate(given, task, shape[0])
                with T.Task():
                    for half in A.HALVES:
                        if is_pair:
                            decoders.fetch(sources[half], x, x_sf, tiles.in_half(real, given.hidden, half))
                        else:
                            copy_in(x, sources[half], tiles.in_half(real, given.hidden, half))
                    copy_in(act_x_grad, grad_ub, real)
                    if is_weighted:
                        T.copy(given.topk_weights[real.top : real.top + real.height], weights_ub[: real.height])
                with T.SimdVF():
                    for half in A.HALVES if is_pair else ():
                        decoders.spread_scales(sources[half], tiles.in_half(real, given.hidden, half))
                    limits = tiles.limits_of(given)
                    for row in T.serial(real.height):
                        if is_weighted:
                            total = A.zeros()
                            A.each_step(
                                tile.width,
                                _differentiate,
                                ub,
                                limits,
                                tiles.weight_of(given, weights_ub, row),
                                total,
                                row,
                            )
                            S.vsts(sums_ub[row], S.vmuls(A.total(total), given.routed_scaling_factor), dist="ONEPT_B32")
                        else:
                            for d in A.steps(tile.width):
                                _differentiate(ub, limits, None, None, row, d, None)
                    tiles.clear_gaps([*results[0], *results[1], *[act_out_ub] * do_recompute], tile, real)
                    if is_weighted:
                        for row in T.serial(real.height, tile.height):
                            S.vsts(sums_ub[row], limits[2], dist="ONEPT_B32")
                with T.Task():
                    for half in A.HALVES:
                        tiles.copy_out(x_grad_ub[half], x_grad, tiles.in_half(tile, given.hidden, half))
                    if do_recompute:
                        tiles.copy_out(act_out_ub, act_out, tile)
                    if is_weighted:
                        T.copy(
                            sums_ub[: tile.height],
                            weight_grad[tile.left // tiles.COLUMNS, tile.top : tile.top + tile.height],
                        )
                for half in A.HALVES if is_pair else ():
                    fusing.quantize(held[half], tiles.in_half(tile, given.hidden, half))

    return swiglu_backward
