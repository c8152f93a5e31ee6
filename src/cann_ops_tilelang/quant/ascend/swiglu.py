"""SwiGLU's kernels. A task is one tile of each half. Its rows divide the alignment, so the real ones come first."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.ascend import decoders, fusing
from cann_ops_tilelang.codec.ascend.decoders import Tile
from cann_ops_tilelang.codec.ascend.producers import copy_in
from cann_ops_tilelang.codec.ascend.storage import Storage, in_rows, operands, require_sides
from cann_ops_tilelang.codec.ascend.tiling import STAGES, Cast
from cann_ops_tilelang.codec.ascend.windows import declare_rows
from cann_ops_tilelang.codec.fusion import Fusion
from cann_ops_tilelang.codec.quantized import Quantized
from cann_ops_tilelang.quant.swiglu_rows import Rows
from cann_ops_tilelang.runtime import Call

# Two stages of these fit UB in fp32, or with the buffers of a cast.
_COLUMNS = 512
_FORWARD_TILE, _BACKWARD_TILE = (16, _COLUMNS), (8, _COLUMNS)
_NO_GAPS = 2**30


def forward(
    call: Call, *, x: Tensor, rows: Rows, y: Tensor | None, fusion: Fusion | None, counts: Tensor | None
) -> None:
    arguments = _arguments(call, rows, len(x), x.shape[1] // 2, _FORWARD_TILE)
    partials = None if counts is None else call.empty((arguments[-1], 4, A.LANES), torch.int32)
    options = x.dtype, None if y is None else y.dtype, rows.topk_weights is not None, counts is not None
    inputs = in_rows(x), None if y is None else in_rows(y), partials, *arguments
    fusing.launch(call, partial(swiglu_forward, *options), inputs, fusion)
    if counts is not None and partials is not None:
        torch.sum(partials, (0, 2), out=counts)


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
    partials = None if weight_grad is None else call.empty((-(-hidden // _COLUMNS), count), torch.float32)
    options = kind, act_x_grad.dtype, x_grad.dtype, weight_grad is not None, act_out is not None
    results = in_rows(x_grad), *(None if each is None else in_rows(each) for each in (partials, act_out))
    inputs = *source, in_rows(act_x_grad), *results, *_arguments(call, rows, count, hidden, _BACKWARD_TILE)
    fusing.launch(call, partial(swiglu_backward, *options), inputs, fusion)
    if partials is not None:
        torch.sum(partials, 0, out=weight_grad)


@dataclass(frozen=True)
class _Parameters:
    """What both kernels take after their matrices."""

    ends: A.Buffer
    topk_weights: A.Buffer
    routed_scaling_factor: A.Expr
    clamp_value: A.Expr
    experts: A.Expr
    alignment: A.Expr
    tokens: A.Expr
    hidden: A.Expr
    band: A.Expr
    """The rows of a task."""
    tasks: A.Expr
    workers: A.Expr


def _arguments(call: Call, rows: Rows, count: int, hidden: int, tile: tuple[int, int]) -> tuple[Any, ...]:
    require_sides(call, count, 2 * hidden)
    ends, alignment = rows.psum_num_tokens_per_expert, rows.alignment
    if ends is None or not rows.experts:
        ends, alignment = call.empty((1,), torch.int32), _NO_GAPS
    elif alignment == 1:
        ends, alignment = ends[-1:], _NO_GAPS
    band = math.gcd(alignment, tile[0])
    tasks = -(-count // band) * -(-hidden // tile[1])
    weights = None if rows.topk_weights is None else rows.topk_weights.contiguous()
    sizes = min(rows.experts, len(ends)), alignment, count, hidden, band, tasks, min(call.cores, tasks)
    return ends.contiguous(), weights, rows.routed_scaling_factor, rows.clamp_value, *sizes


def _parameters(is_weighted: bool) -> _Parameters:
    kinds = {
        "ends": T.Tensor((T.dynamic("listed"),), "int32"),
        "topk_weights": T.Tensor((T.dynamic("weighted") if is_weighted else 1,), "float32"),
        **{name: T.float32() for name in ("routed_scaling_factor", "clamp_value")},
        **{name: T.int32() for name in ("experts", "alignment", "tokens", "hidden", "band", "tasks", "workers")},
    }
    return _Parameters(**{name: builder.arg(name, kind) for name, kind in kinds.items()})


def _declare(name: str, dtype: torch.dtype | None) -> A.Buffer:
    return T.Tensor((1, 1), "float32") if dtype is None else declare_rows(name, A.element(dtype))


@T.macro
def _locate(given: _Parameters, task: A.Expr, most_rows: int) -> tuple[Tile, Tile]:
    """Return a task's tile, and its real rows: those of the first expert that ends after the alignment before it."""
    across = T.ceildiv(given.hidden, _COLUMNS)
    top, left, end = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
    low, high, middle = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
    found = T.alloc_var("int32")
    with T.Stage(0), T.Task():  # one task, in a loop that keeps its order, saves the scheduler many seconds of search
        top = T.truncdiv(task, across) * given.band
        left = T.truncmod(task, across) * _COLUMNS
        end = T.if_then_else(given.experts == 0, given.tokens, 0)
        low = 0
        high = given.experts
        while low < high:
            middle = (low + high) >> 1
            found = given.ends[middle]
            if found > top - T.truncmod(top, given.alignment):
                end = found
                high = middle
            else:
                low = middle + 1
    height, width = T.min(most_rows, T.min(given.band, given.tokens - top)), T.min(_COLUMNS, given.hidden - left)
    return Tile(top, left, height, width), Tile(top, left, T.min(height, T.max(end - top, 0)), width)


def _in_half(tile: Tile, hidden: A.Expr, half: int) -> Tile:
    return Tile(tile.top, tile.left + half * hidden, tile.height, tile.width)


@T.macro
def _copy_out(buffer: A.Buffer, matrix: A.Buffer, tile: Tile) -> None:
    top, left, height, width = tile.top, tile.left, tile.height, tile.width
    T.copy(buffer[:height, :width], matrix[top : top + height, left : left + width])


@T.macro
def _clear_gaps(buffers: list[A.Buffer], tile: Tile, real: Tile) -> None:
    zeros = A.both(S.vdup(0.0, "float32"))
    for row in T.serial(real.height, tile.height):
        for d in A.steps(tile.width):
            for buffer in buffers:
                A.store(buffer[row, d], zeros)


@T.macro
def _limits(given: _Parameters) -> tuple[A.Expr, A.Expr, A.Expr]:
    high, zero = S.vdup(given.clamp_value, "float32"), S.vdup(0.0, "float32")
    low = S.vneg(high)
    return low, high, zero


@T.macro
def _clamped(gate: A.Expr, value: A.Expr, limits: tuple[A.Expr, ...]) -> tuple[A.Expr, A.Expr, A.Expr]:
    """Return a register of each within the clamp, and `1 + exp(-gate)`."""
    low_gate, low_value = S.vmin(gate, limits[1]), S.vmax(S.vmin(value, limits[1]), limits[0])
    divisor = S.vadds(S.vexpdif(limits[2], low_gate), 1.0)
    return low_gate, low_value, divisor


@T.macro
def _activation(gate: A.Expr, value: A.Expr, divisor: A.Expr) -> A.Expr:
    activation = S.vmul(A.divide(gate, divisor), value)
    return activation


@T.macro
def _weight(given: _Parameters, weights_ub: A.Buffer, row: A.Expr) -> A.Pair:
    weight = S.vmuls(S.vld(weights_ub[row], "BRC_B32"), given.routed_scaling_factor)
    return weight, weight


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
    shape = _FORWARD_TILE

    @T.prim_func
    def swiglu_forward(
        x: _declare("x", dtype),
        y: _declare("y", rounded),
        counts: T.Tensor((T.dynamic("counters") if is_counted else 1, 4, A.LANES), "int32"),
    ) -> None:
        given, target = _parameters(is_weighted), fusing.parameters(cast, shape)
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
                tile, real = _locate(given, task, shape[0])
                with T.Task():
                    for half in A.HALVES:
                        copy_in(x, x_ub[half], _in_half(real, given.hidden, half))
                    if is_weighted:
                        T.copy(given.topk_weights[real.top : real.top + real.height], weights_ub[: real.height])
                with T.SimdVF():
                    limits = _limits(given)
                    for row in T.serial(real.height):
                        weight = _weight(given, weights_ub, row) if is_weighted else None
                        for d in A.steps(tile.width):
                            gate, value = A.load(x_ub[0][row, d]), A.load(x_ub[1][row, d])
                            plain = [_activation(*_clamped(gate[h], value[h], limits)) for h in A.HALVES]
                            A.store(y_ub[row, d], A.product(plain, weight) if is_weighted else plain)
                    _clear_gaps([y_ub], tile, real)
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
                    _copy_out(y_ub, y, tile)
                else:
                    fusing.quantize(held, tile)
            if is_counted:
                T.copy(counts_ub, counts[core, :, :])

    return swiglu_forward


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
    clamped = [_clamped(gate[h], value[h], limits) for h in A.HALVES]
    weighted = grad if weight is None else A.product(grad, weight)
    found = [_gradients((gate[h], value[h]), clamped[h], weighted[h], limits) for h in A.HALVES]
    for half in A.HALVES:
        for buffer in ub.x_grad[half]:
            A.store(buffer[row, d], (found[0][half], found[1][half]))
    if weight is not None or ub.act_out is not None:
        plain = [_activation(*clamped[h]) for h in A.HALVES]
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
    shape, is_pair = _BACKWARD_TILE, isinstance(kind, Storage)
    kinds = (
        decoders.declare(kind, "x", "x_sf") if isinstance(kind, Storage) else (_declare("x", kind), _declare("", None))
    )

    @T.prim_func
    def swiglu_backward(
        x: kinds[0],
        x_sf: kinds[1],
        act_x_grad: _declare("act_x_grad", dtype),
        x_grad: _declare("x_grad", rounded),
        weight_grad: _declare("weight_grad", torch.float32 if is_weighted else None),
        act_out: _declare("act_out", rounded if do_recompute else None),
    ) -> None:
        given, target = _parameters(is_weighted), fusing.parameters(cast, shape)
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
                tile, real = _locate(given, task, shape[0])
                with T.Task():
                    for half in A.HALVES:
                        if is_pair:
                            decoders.fetch(sources[half], x, x_sf, _in_half(real, given.hidden, half))
                        else:
                            copy_in(x, sources[half], _in_half(real, given.hidden, half))
                    copy_in(act_x_grad, grad_ub, real)
                    if is_weighted:
                        T.copy(given.topk_weights[real.top : real.top + real.height], weights_ub[: real.height])
                with T.SimdVF():
                    for half in A.HALVES if is_pair else ():
                        decoders.spread_scales(sources[half], _in_half(real, given.hidden, half))
                    limits = _limits(given)
                    for row in T.serial(real.height):
                        if is_weighted:
                            total = A.zeros()
                            A.each_step(
                                tile.width, _differentiate, ub, limits, _weight(given, weights_ub, row), total, row
                            )
                            S.vsts(sums_ub[row], S.vmuls(A.total(total), given.routed_scaling_factor), dist="ONEPT_B32")
                        else:
                            for d in A.steps(tile.width):
                                _differentiate(ub, limits, None, None, row, d, None)
                    _clear_gaps([*results[0], *results[1], *[act_out_ub] * do_recompute], tile, real)
                    if is_weighted:
                        for row in T.serial(real.height, tile.height):
                            S.vsts(sums_ub[row], limits[2], dist="ONEPT_B32")
                with T.Task():
                    for half in A.HALVES:
                        _copy_out(x_grad_ub[half], x_grad, _in_half(tile, given.hidden, half))
                    if do_recompute:
                        _copy_out(act_out_ub, act_out, tile)
                    if is_weighted:
                        T.copy(
                            sums_ub[: tile.height],
                            weight_grad[tile.left // _COLUMNS, tile.top : tile.top + tile.height],
                        )
                for half in A.HALVES if is_pair else ():
                    fusing.quantize(held[half], _in_half(tile, given.hidden, half))

    return swiglu_backward
