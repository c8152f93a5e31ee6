"""The cross entropy's kernel. A core takes whole rows, a tile at a time.

Only the dtype chooses a kernel. A launch of it computes either the losses or the gradient.
"""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend.storage import in_rows
from cann_ops_tilelang.runtime import Call

_TILE, _STAGES = 16384, 3
# Maxima start at the lowest finite number and not at -inf, from which a logit of -inf would differ by NaN.
_LOWEST_BITS, _NAN_BITS = -0x00800001, 0x7FC00000


def cross_entropy(
    call: Call,
    *,
    logits: Tensor,
    targets: Tensor,
    ignore_index: int,
    statistics: Tensor,
    losses: Tensor | None = None,
    grad_losses: Tensor | None = None,
    grad_logits: Tensor | None = None,
) -> None:
    """With `losses`, fill those and `statistics`. With `grad_logits`, which may be `logits`, then fill that."""
    call.require_at_most("row or column count", max(logits.shape), 2**30)  # indices have 32 bits
    kernel, rows, cores = cross_entropy_rows(logits.dtype), in_rows(logits), min(call.cores, len(logits))
    common = rows, targets.contiguous(), statistics.contiguous()
    if losses is not None:
        kernel(*common, losses, rows, ignore_index, 0, cores)
    if grad_losses is not None and grad_logits is not None:
        kernel(*common, grad_losses.contiguous(), in_rows(grad_logits), ignore_index, 1, cores)


def _floats(bits: A.Expr) -> A.Expr:
    return T.reinterpret(S.vdup(bits, "int32"), "float32x64")


def _every_lane_if(flag: A.Expr) -> A.Expr:
    return S.vcmps(S.vdup(flag, "int32"), 0, op="ne")


@T.macro
def _restart(running_ub: A.Buffer) -> None:
    """Each lane has its own maximum in the first row, and in the second its sum of `exp(logit - maximum)`."""
    S.vsts(running_ub[0, 0], _floats(_LOWEST_BITS))
    S.vsts(running_ub[1, 0], S.vdup(0.0, "float32"))
    S.mem_bar("VST_VLD")


@T.macro
def _raise_peaks(tile_ub: A.Buffer, peaks: A.Pair, v: A.Expr, inside: A.Pair | None) -> None:
    values = A.load(tile_ub[v])
    for half in A.HALVES:
        peaks[half] = S.vmax(
            peaks[half], values[half] if inside is None else S.vsel(values[half], peaks[half], inside[half])
        )


@T.macro
def _add_powers(tile_ub: A.Buffer, peak: A.Expr, sums: A.Pair, v: A.Expr, inside: A.Pair | None) -> None:
    values = A.load(tile_ub[v])
    even, odd = S.vexpdif(values[0], peak), S.vexpdif(values[1], peak)
    A.add(sums, A.padded((even, odd), inside))


@T.macro
def _add_tile(tile_ub: A.Buffer, length: A.Expr, running_ub: A.Buffer) -> None:
    before = S.vld(running_ub[0, 0])
    peaks, sums = A.mutable(A.both(before)), A.zeros()
    A.each_step(length, _raise_peaks, tile_ub, peaks)
    peak = S.vmax(peaks[0], peaks[1])
    A.each_step(length, _add_powers, tile_ub, peak, sums)
    earlier = S.vmul(S.vld(running_ub[1, 0]), S.vexpdif(before, peak))
    S.vsts(running_ub[0, 0], peak)
    S.vsts(running_ub[1, 0], S.vadd(earlier, S.vadd(sums[0], sums[1])))
    S.mem_bar("VST_VLD")


@T.macro
def _finish_row(
    running_ub: A.Buffer, chosen_ub: A.Buffer, is_counted: A.Expr, is_class: A.Expr, results_ub: A.Buffer
) -> None:
    """Put the loss into the first row of `results_ub`, and the statistics into the second."""
    peaks = S.vld(running_ub[0, 0])
    largest = S.vdupv(S.vcmax(peaks))
    summed = S.vdupv(S.vcadd(S.vmul(S.vld(running_ub[1, 0]), S.vexpdif(peaks, largest))))
    total = S.vsel(summed, _floats(_NAN_BITS), _every_lane_if(is_class))
    gap = S.vsub(largest, S.vdupv(A.load(chosen_ub[0])[0]))
    S.vsts(results_ub[0, 0], S.vadd(gap, S.vln(total), _every_lane_if(is_counted)))
    statistics, _ = S.vintlv(largest, A.divide(S.vdup(1.0, "float32"), total))
    S.vsts(results_ub[1, 0], statistics)
    _restart(running_ub)


@T.macro
def _differentiate(tile_ub: A.Buffer, length: A.Expr, given_ub: A.Buffer, is_counted: A.Expr, place: A.Expr) -> None:
    """`given_ub` has the statistics in its first row, and the loss's gradient in the second."""
    counted, zero, grad = _every_lane_if(is_counted), S.vdup(0.0, "float32"), S.vld(given_ub[1, 0], "BRC_B32")
    largest = S.vld(given_ub[0, 0], "BRC_B32")
    scale, pull = S.vmul(S.vld(given_ub[0, 1], "BRC_B32"), grad, counted), S.vsub(zero, grad, counted)
    even_places = S.vmuls(S.vci(0, "int32"), 2)
    for v in A.steps(length):
        values, result = A.load(tile_ub[v]), S.alloc_local((2,), "float32")
        for half in A.HALVES:
            result[half] = S.vsel(pull, zero, S.vcmps(even_places, place - v - half, op="eq"))
            S.vmula(result[half], S.vexpdif(values[half], largest, counted), scale)
        A.store(tile_ub[v], result)


@ascend.kernel
def cross_entropy_rows(dtype: torch.dtype) -> A.PrimFunc:
    """`per_row` takes the losses, or with `has_gradient` holds their gradients."""
    tokens, vocabulary = shape = T.dynamic("tokens"), T.dynamic("vocabulary")
    element = A.element(dtype)

    @T.prim_func
    def cross_entropy_rows(
        logits: T.StridedTensor(shape, (T.dynamic("pitch", "int64"), 1), element),
        targets: T.Tensor((tokens,), "int64"),
        statistics: T.Tensor((tokens, 2), "float32"),
        per_row: T.Tensor((tokens,), "float32"),
        grad_logits: T.StridedTensor(shape, (T.dynamic("grad_pitch", "int64"), 1), element),
        ignore_index: T.int64,
        has_gradient: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            tile_ub, chosen_ub = T.alloc_shared((_TILE,), element), T.alloc_shared((A.STEP,), element)
            running_ub, results_ub = T.alloc_shared((2, A.LANES), "float32"), T.alloc_shared((2, A.LANES), "float32")
            given_ub = T.alloc_shared((2, 8), "float32")
            T.annotate_buffer_versions(dict.fromkeys((tile_ub, chosen_ub, results_ub, given_ub), _STAGES))
            tiles = A.computed_once(T.ceildiv(vocabulary, _TILE))
            with T.SimdVF():
                _restart(running_ub)

            for task in T.Pipelined(T.truncdiv(tokens - core + cores - 1, cores) * tiles, num_stages=_STAGES):
                T.assume_no_conflict(grad_logits)
                t, left = core + T.truncdiv(task, tiles) * cores, T.truncmod(task, tiles) * _TILE
                length, target = T.min(_TILE, vocabulary - left), targets[t]
                is_counted = T.cast(target != ignore_index, "int32")
                is_class = T.cast(T.And(target >= 0, target < vocabulary), "int32")
                column = T.cast(T.max(T.min(target, T.cast(vocabulary, "int64") - 1), 0), "int32")
                T.copy(logits[t, left : left + length], tile_ub[:length], l2_cache_ctrl=A.READ_ONCE)
                if has_gradient != 0:
                    T.copy(statistics[t, :], given_ub[0, :2])
                    T.copy(per_row[t : t + 1], given_ub[1, :1])
                    with T.SimdVF():
                        _differentiate(tile_ub, length, given_ub, is_counted, column - left)
                    T.copy(tile_ub[:length], grad_logits[t, left : left + length])
                else:
                    with T.SimdVF():
                        _add_tile(tile_ub, length, running_ub)
                    if left + length == vocabulary:
                        T.copy(logits[t, column : column + 1], chosen_ub[:1])
                        with T.SimdVF():
                            _finish_row(running_ub, chosen_ub, is_counted, is_class, results_ub)
                        T.copy(results_ub[0, :1], per_row[t : t + 1])
                        T.copy(results_ub[1, :2], statistics[t, :])

    return cross_entropy_rows
