"""The cross entropy's kernel. A task is one row. Only the dtype chooses a kernel, which serves the gradient too."""

import functools
import math

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu.launching import with_adjacent_columns
from cann_ops_tilelang.runtime import Call

# A piece of a row is read twice, for its maximum and for its sum, the second time from the first-level cache.
_PIECE = 1024
# Maxima start here and not at -inf, from which a logit of -inf would differ by NaN.
_LOWEST = torch.finfo(torch.float32).min

_LOG2_E = 1 / math.log(2)
_UNDERFLOW = -88.0  # its power of two has an exponent field of zero
_ROUNDER = 1.5 * 2.0**23 + 127  # adding it leaves the nearest integer in the low bits, as an exponent field
# The polynomial that is 1 at 0 and closest to 2^x from -1/2 to 1/2, with a relative error of 1e-7.
_POWER_OF_TWO = [0.00132647273, 0.00967151299, 0.0555073358, 0.240222424, 0.693147004, 1.0]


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
    is_new = grad_logits is not None and grad_logits is not logits
    streams = grad_logits is not None and is_new and cpu.should_stream(grad_logits, logits.shape[1] * logits.itemsize)
    arguments = with_adjacent_columns(logits), targets, statistics, losses, grad_losses, grad_logits
    flags = losses is not None, grad_logits is not None, streams
    cross_entropy_rows(logits.dtype)(len(logits), 2 * logits.nbytes, *arguments, ignore_index, *flags)


def _power_of_two(x: V.Expr) -> V.Expr:
    return functools.reduce(lambda value, coefficient: V.fma(value, x, coefficient), _POWER_OF_TWO)


@T.macro
def _split_exp(x: V.Expr) -> tuple[V.Expr, V.Expr]:
    """Return two factors of `exp(x)` for `x <= 0`. Their product is zero for -inf, and NaN for NaN.

    This has two thirds of the instructions of `functions.decay`, which bound the kernel. Its relative error grows with
    `-x`, by 2e-8 for each unit, but such terms count for exponentially less.
    """
    bounded = V.maximum(_UNDERFLOW, x)
    shifted = V.fma(bounded, _LOG2_E, _ROUNDER)
    rest = V.fma(bounded, _LOG2_E, V.splat(_ROUNDER) - shifted)
    return _power_of_two(rest), V.from_bits(V.bits(shifted) << 23)


@T.macro
def _exp(x: V.Expr) -> V.Expr:
    fraction, power = _split_exp(x)
    return fraction * power


def _load(first: V.Expr, count: V.Expr) -> V.Expr:
    """Load logits, with -inf past the row's end."""
    values = V.load(first, count)
    return values if isinstance(count, int) else V.if_less(V.lane_indices(), count, values, -math.inf)


@T.macro
def _largest_and_sum(logits: V.Buffer, t: V.Expr) -> tuple[V.Expr, V.Expr]:
    """Return a row's largest logit and `Σ exp(logit - largest)`. Until the end, each lane has its own two."""
    peaks, sums, now = (T.alloc_local((size,), V.FLOATS) for size in (1, 1, 2))
    peaks[0] = V.splat(_LOWEST)
    sums[0] = V.splat(0.0)
    for left, length in V.pieces(logits.shape[1], _PIECE):
        now[0] = peaks[0]
        for offset, count in V.vectors(length):
            now[0] = V.maximum(_load(logits[t, left + offset], count), now[0])
        now[1] = V.splat(0.0)
        for offset, count in V.vectors(length):
            V.prefetch(logits[t, left + offset + 2 * _PIECE])
            fraction, power = _split_exp(_load(logits[t, left + offset], count) - now[0])
            now[1] = V.fma(fraction, power, now[1])
        sums[0] = V.fma(sums[0], _exp(peaks[0] - now[0]), now[1])
        peaks[0] = now[0]

    lanes = T.alloc_local((V.lanes(),), "float32")
    V.store(lanes[0], peaks[0], V.lanes())
    for lane in T.serial(1, V.lanes()):
        lanes[0] = T.max(lanes[0], lanes[lane])
    largest = V.keep(lanes[0])
    return largest, V.keep(V.total(sums[0] * _exp(peaks[0] - V.splat(largest))))


@cpu.kernel
def cross_entropy_rows(dtype: torch.dtype) -> V.PrimFunc:
    tokens, vocabulary, pitch = V.sizes("tokens", "vocabulary", "pitch")

    @T.prim_func
    def cross_entropy_rows(
        t: T.int64,
        logits: T.StridedTensor((tokens, vocabulary), (pitch, 1), V.storage(dtype)),
        targets: T.Tensor((tokens,), "int64"),
        statistics: T.Tensor((tokens, 2), "float32"),
        losses: T.Tensor((tokens,), "float32"),
        grad_losses: T.Tensor((tokens,), "float32"),
        grad_logits: T.Tensor((tokens, vocabulary), V.storage(dtype)),
        ignore_index: T.int64,
        has_losses: T.int64,
        has_gradient: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            target = V.keep(targets[t])
            if target == ignore_index:
                if has_losses != 0:
                    losses[t] = 0
                    statistics[t, 0] = 0
                    statistics[t, 1] = 0
                if has_gradient != 0:
                    for v, count in V.vectors(vocabulary):
                        V.store(grad_logits[t, v], V.splat(0.0), count, bypasses_cache)
            else:
                chosen = V.keep(V.total(V.load(logits[t, target], 1)))
                if has_losses != 0:
                    largest, total = _largest_and_sum(logits, t)
                    losses[t] = V.keep(largest - chosen) + V.libm("logf", total)
                    statistics[t, 0] = largest
                    statistics[t, 1] = 1.0 / total
                if has_gradient != 0:
                    peak, share, grad = (V.splat(each) for each in (statistics[t, 0], statistics[t, 1], grad_losses[t]))
                    shift, scale = V.keep(peak), V.keep(share * grad)
                    for v, count in V.vectors(vocabulary):
                        V.prefetch(logits[t, v + _PIECE])
                        values = _exp(V.load(logits[t, v], count) - shift) * scale
                        V.store(grad_logits[t, v], values, count, bypasses_cache)
                    V.store(grad_logits[t, target], V.fma(_exp(V.splat(chosen) - shift), share, -1.0) * grad, 1)

    return cross_entropy_rows
