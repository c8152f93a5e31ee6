"""SwiGLU's kernels. A block takes one row, and a thread a pack of each half in each turn."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.cuda import fusing, launching, matrices
from cann_ops_tilelang.codec.cuda.variants import Codes
from cann_ops_tilelang.codec.fusion import CUDA_PACK, Fusion
from cann_ops_tilelang.codec.quantized import Quantized
from cann_ops_tilelang.quant.swiglu_rows import Rows
from cann_ops_tilelang.runtime import Call

_THREADS, _PACK = 128, 8


def forward(
    call: Call, *, x: Tensor, rows: Rows, y: Tensor | None, fusion: Fusion | None, counts: Tensor | None
) -> None:
    hidden = x.shape[1] // 2
    pack = CUDA_PACK if fusion else math.gcd(hidden, _PACK)
    partials = [] if counts is None else [call.empty((len(x), _THREADS // C.WARP, 4), torch.int64)]
    inputs = *_arguments(call, rows, len(x), hidden // pack), *_matrices(pack, x, y), *partials
    kernel_for = partial(swiglu_forward, x.dtype, None if y is None else y.dtype, pack, counts is not None)
    fusing.launch(kernel_for, inputs, fusion)
    if counts is not None:
        torch.sum(partials[0], (0, 1), out=counts)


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
    pack = CUDA_PACK if fusion else math.gcd(hidden, _PACK)
    sums = call.empty((0,), torch.float32) if weight_grad is None else weight_grad
    inputs = sums, *_arguments(call, rows, count, hidden // pack), *_matrices(pack, x, act_x_grad, x_grad, act_out)
    options = launching.kind_of(call, x), act_x_grad.dtype, x_grad.dtype, pack, act_out is not None
    fusing.launch(partial(swiglu_backward, *options), inputs, fusion)


def _matrices(pack: int, *given: Tensor | Quantized | None) -> list[Any]:
    def dense(matrix: Tensor | Quantized) -> Tensor | Quantized:
        return matrix.contiguous() if isinstance(matrix, Tensor) else matrix._replace(data=matrix.data.contiguous())

    return launching.readable([dense(matrix) for matrix in given if matrix is not None], pack)[0]


@dataclass(frozen=True)
class _Parameters:
    """What both kernels take before their matrices. A tensor that a call does not have is empty."""

    ends: C.Buffer
    topk_weights: C.Buffer
    routed_scaling_factor: C.Expr
    clamp_value: C.Expr
    alignment: C.Expr
    tokens: C.Expr
    packs: C.Expr
    """In a row of one half."""


def _arguments(call: Call, rows: Rows, count: int, packs: int) -> tuple[Any, ...]:
    ends, alignment, weights, *scalars = rows
    ends = call.empty((0,), torch.int32) if ends is None else ends
    return ends, call.empty((0,), torch.float32) if weights is None else weights, *scalars, alignment, count, packs


def _parameters() -> _Parameters:
    kinds = {
        "ends": T.Tensor(C.sizes("experts"), "int32"),
        "topk_weights": T.Tensor(C.sizes("weighted"), "float32"),
        **{name: T.float32() for name in ("routed_scaling_factor", "clamp_value")},
        **{name: T.int32() for name in ("alignment", "tokens")},
        "packs": T.int64(),
    }
    return _Parameters(**{name: builder.arg(name, kind) for name, kind in kinds.items()})


@T.macro
def _describe(given: _Parameters, t: C.Expr) -> tuple[C.Expr, C.Expr]:
    """Return whether a row is real, and its weight. Only the first expert to end after its alignment can have it."""
    experts = given.ends.shape[0]
    start, end = C.keep(t - T.truncmod(t, given.alignment)), T.alloc_var("int32", T.Select(experts == 0, t + 1, 0))
    low, high = T.alloc_var("int64", 0), T.alloc_var("int64", experts)
    while low < high:
        middle = C.keep((low + high) >> 1)
        found = C.keep(given.ends[middle])
        if found > start:
            high = middle
            end = found
        else:
            low = middle + 1
    weight = T.alloc_var("float32", 1.0)
    if t < end and C.wide(t) < given.topk_weights.shape[0]:
        weight = given.topk_weights[C.wide(t)] * given.routed_scaling_factor
    return t < end, weight


@T.macro
def _clamped(gate: C.Expr, value: C.Expr, clamp_value: C.Expr) -> tuple[C.Expr, C.Expr, C.Expr]:
    """Return both within the clamp, and `1 + exp(-gate)`. Unlike a minimum, the choices pass a NaN on."""
    low_gate = C.keep(T.Select(gate > clamp_value, clamp_value, gate))
    low_value = C.keep(T.Select(value > clamp_value, clamp_value, T.Select(value < -clamp_value, -clamp_value, value)))
    return low_gate, low_value, C.keep(1.0 + T.exp(-low_gate))


@cuda.kernel
def swiglu_forward(
    dtype: torch.dtype, rounded: torch.dtype | None, pack: int, is_counted: bool, cast: fusing.Cast | None
) -> C.PrimFunc:
    """`counts` has those of each warp."""

    @T.prim_func
    def swiglu_forward() -> None:
        given, x = _parameters(), matrices.parameters("x", dtype)
        y = None if rounded is None else matrices.parameters("y", rounded)
        counts = (
            builder.arg("counts", T.Tensor((*C.sizes("counted"), _THREADS // C.WARP, 4), "int64"))
            if is_counted
            else None
        )
        target, packs = fusing.parameters(cast), matrices.Packs(pack, True, given.packs)
        with T.Kernel(given.tokens, threads=_THREADS) as block:
            t, (is_real, weight) = C.wide(block), _describe(given, block)
            source, results = matrices.open_source(x, packs, 2), C.floats(pack)
            found = T.alloc_local((4,), "int32")
            T.clear(found)
            for turn in T.serial(T.ceildiv(given.packs, _THREADS)):
                place = C.keep(turn * _THREADS + C.thread())
                T.clear(results)
                if is_real and place < given.packs:
                    for half in (0, 1):
                        matrices.fetch(source, half, t, half * given.packs + place)
                    gates, values = matrices.values(source, 0, 0), matrices.values(source, 1, 1)
                    for i in T.unroll(pack):
                        gate, value, divisor = _clamped(gates[i], values[i], given.clamp_value)
                        results[i] = gate / divisor * value * weight
                        if is_counted:
                            for k, is_so in enumerate([gate < gates[i], value < values[i], value > values[i], True]):
                                found[k] += T.cast(is_so, "int32")
                if y is None:
                    fusing.quantize(target, t, place, results, place < given.packs)
                elif place < given.packs:
                    matrices.write(y, packs, t, place, results)
            if counts is not None:
                for k in T.unroll(4):
                    for step in T.unroll(5):
                        found[k] += T.shfl_xor(found[k], 16 >> step)
                    if C.thread() % C.WARP == 0:
                        counts[t, C.thread() // C.WARP, k] = C.wide(found[k])

    return swiglu_forward


@cuda.kernel
def swiglu_backward(
    kind: torch.dtype | Codes,
    dtype: torch.dtype,
    rounded: torch.dtype,
    pack: int,
    do_recompute: bool,
    cast: fusing.Cast | None,
) -> C.PrimFunc:
    @T.prim_func
    def swiglu_backward(weight_grad: T.Tensor(C.sizes("summed"), "float32")) -> None:
        given, x, act_x_grad = _parameters(), matrices.parameters("x", kind), matrices.parameters("act_x_grad", dtype)
        x_grad = matrices.parameters("x_grad", rounded)
        act_out = matrices.parameters("act_out", rounded) if do_recompute else None
        target, packs = fusing.parameters(cast), matrices.Packs(pack, True, given.packs)
        with T.Kernel(given.tokens, threads=_THREADS) as block:
            t, (is_real, weight) = C.wide(block), _describe(given, block)
            source, incoming = matrices.open_source(x, packs, 2), matrices.open_source(act_x_grad, packs, 1)
            results = [C.floats(pack) for _ in range(2 + do_recompute)]
            total, sums = C.floats(1), C.alloc_sums(1, _THREADS)
            total[0] = 0
            for turn in T.serial(T.ceildiv(given.packs, _THREADS)):
                place = C.keep(turn * _THREADS + C.thread())
                for result in results:
                    T.clear(result)
                if is_real and place < given.packs:
                    for half in (0, 1):
                        matrices.fetch(source, half, t, half * given.packs + place)
                    matrices.fetch(incoming, 0, t, place)
                    gates, values = matrices.values(source, 0, 0), matrices.values(source, 1, 1)
                    grads = matrices.values(incoming, 0, 0)
                    for i in T.unroll(pack):
                        gate, value, divisor = _clamped(gates[i], values[i], given.clamp_value)
                        sigmoid, activation = C.keep(1.0 / divisor), C.keep(gate / divisor * value)
                        through = C.keep(grads[i] * weight * sigmoid)
                        results[0][i] = T.Select(
                            gate < gates[i], 0.0, through * value * C.fma(gate, 1.0 - sigmoid, 1.0)
                        )
                        results[1][i] = T.Select(T.abs(values[i]) > given.clamp_value, 0.0, through * gate)
                        total[0] = C.fma(grads[i], activation, total[0])
                        if do_recompute:
                            results[2][i] = activation * weight
                if place < given.packs:
                    for half in (0, 1):
                        matrices.write(x_grad, packs, t, half * given.packs + place, results[half])
                    if act_out is not None:
                        matrices.write(act_out, packs, t, place, results[2])
                for half in () if cast is None else (0, 1):
                    fusing.quantize(target, t, half * given.packs + place, results[half], place < given.packs)
            C.share_sums(total, sums, 0)
            if C.thread() == 0 and t < weight_grad.shape[0]:
                weight_grad[t] = T.Select(is_real, C.total(sums, 0) * given.routed_scaling_factor, 0.0)

    return swiglu_backward
