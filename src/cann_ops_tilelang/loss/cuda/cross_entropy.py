"""The cross entropy's kernel. A block takes one row. Only the dtype chooses a kernel, which serves the gradient too.

A thread has the same columns wherever the row lies, so that its bits do not depend on that. A row that does not start
at a multiple of 16 bytes is moved an element at a time.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.extents import aligned_stretch
from cann_ops_tilelang.runtime import Call

_CHUNKS = 4  # a thread's packs in a turn, whose loads overlap
# Maxima start here and not at -inf, from which a logit of -inf would differ by NaN.
_LOWEST_BITS, _MINUS_INFINITY_BITS, _NAN_BITS = 0xFF7FFFFF, 0xFF800000, 0x7FC00000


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
    vocabulary, no_floats, no_logits = logits.shape[1], statistics.new_empty(0), logits.new_empty(0)
    # A kernel's pointers may not alias, so one that works in place gets only the gradient's.
    source = (no_logits, 0, 0) if grad_logits is logits else _spanned(logits)
    cross_entropy_rows(logits.dtype)(
        *source,
        targets,
        statistics,
        no_floats if losses is None else losses,
        no_floats if grad_losses is None else grad_losses,
        no_logits if grad_logits is None else grad_logits.view(-1),
        vocabulary,
        ignore_index,
    )


def _spanned(logits: Tensor) -> tuple[Tensor, int, int]:
    """Return a view of the aligned stretch of memory in which the rows lie, their start there, and their pitch."""
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    return *aligned_stretch(logits), logits.stride(0)


@dataclass(frozen=True)
class _Row:
    """`length` elements of `memory` from `start`."""

    memory: C.Buffer
    start: C.Expr
    length: C.Expr

    @property
    def pack(self) -> int:
        return 128 // self.memory.dtype.bits

    @property
    def turns(self) -> C.Expr:
        step = _CHUNKS * C.THREADS * self.pack
        return T.truncdiv(self.length + (step - 1), step)

    def column(self, turn: C.Expr, chunk: C.Expr) -> C.Expr:
        """Return the start of this thread's pack."""
        return C.keep(((C.wide(turn) * _CHUNKS + chunk) * C.THREADS + C.thread()) * self.pack)

    def is_whole(self, column: C.Expr) -> C.Expr:
        """Tell whether the pack from a column is aligned, and inside the row."""
        return T.And(self.start % self.pack == 0, column + self.pack <= self.length)

    def first(self, column: C.Expr) -> C.Expr:
        """Return the first element of such a pack, in a form from which TileLang can tell that it is aligned."""
        return self.memory[C.keep((self.start + column) // self.pack) * self.pack]


def _constant(bits: int) -> C.Expr:
    return C.from_bits(T.uint32(bits))


@T.macro
def _fetch(row: _Row, turn: C.Expr, held: C.Buffer) -> None:
    """Load this thread's packs of a turn, with -inf past the row's end."""
    for chunk in T.unroll(_CHUNKS):
        column = row.column(turn, chunk)
        if row.is_whole(column):
            C.move(held[chunk * row.pack], row.first(column), row.pack)
        else:
            for i in T.unroll(row.pack):
                if column + i < row.length:
                    held[chunk * row.pack + i] = row.memory[row.start + column + i]
                else:
                    held[chunk * row.pack + i] = _constant(_MINUS_INFINITY_BITS)


@T.macro
def _read(row: _Row, in_place: _Row, turn: C.Expr) -> C.Buffer:
    """Return this thread's logits of a turn in fp32, from `row`, or if that has no memory from `in_place`."""
    count = _CHUNKS * row.pack
    held, values = T.alloc_local((count,), row.memory.dtype), C.floats(count)
    if row.memory.shape[0] > 0:
        _fetch(row, turn, held)
    else:
        _fetch(in_place, turn, held)
    for chunk in T.unroll(_CHUNKS):
        C.move(values[chunk * row.pack], held[chunk * row.pack], row.pack)
    return values


@T.macro
def _write(row: _Row, column: C.Expr, values: C.Buffer) -> None:
    if row.is_whole(column):
        C.move(row.first(column), values[0], row.pack)
    else:
        for i in T.unroll(row.pack):
            if column + i < row.length:
                row.memory[row.start + column + i] = values[i]


def _largest(values: C.Buffer) -> C.Expr:
    return functools.reduce(T.max, (values[i] for i in range(int(values.shape[0]))))


@T.macro
def _largest_and_sum(row: _Row, in_place: _Row) -> tuple[C.Expr, C.Expr]:
    """Return a row's largest logit and `Σ exp(logit - largest)`. Until the end, each thread has its own two."""
    peak, own, part = C.floats(1), C.floats(1), C.floats(1)
    peaks, sums = T.alloc_shared((C.THREADS // C.WARP,), "float32"), C.alloc_sums(1, C.THREADS)
    peak[0] = _constant(_LOWEST_BITS)
    own[0] = 0
    for turn in T.serial(row.turns):
        values = _read(row, in_place, turn)
        raised = C.keep(T.max(peak[0], _largest(values)))
        part[0] = 0
        for i in T.unroll(values.shape[0]):
            part[0] += T.exp(values[i] - raised)
        own[0] = C.fma(own[0], T.exp(peak[0] - raised), part[0])
        peak[0] = raised

    part[0] = peak[0]
    for step in T.unroll(5):
        part[0] = T.max(part[0], C.keep(T.shfl_xor(part[0], 16 >> step)))
    if C.thread() % C.WARP == 0:
        peaks[C.thread() // C.WARP] = part[0]
    T.sync_threads()
    largest = C.keep(_largest(peaks))
    own[0] *= T.exp(peak[0] - largest)
    C.share_sums(own, sums, 0)
    return largest, C.keep(C.total(sums, 0))


@cuda.kernel
def cross_entropy_rows(dtype: torch.dtype) -> C.PrimFunc:
    """A tensor that the launch does not have is empty."""
    tokens, logits_size, losses_size, grads_size, gradient_size = C.sizes(
        "tokens", "logits_size", "losses_size", "grads_size", "gradient_size"
    )

    @T.prim_func
    def cross_entropy_rows(
        logits: T.Tensor((logits_size,), C.element(dtype)),
        start: T.int64,
        pitch: T.int64,
        targets: T.Tensor((tokens,), "int64"),
        statistics: T.Tensor((tokens, 2), "float32"),
        losses: T.Tensor((losses_size,), "float32"),
        grad_losses: T.Tensor((grads_size,), "float32"),
        grad_logits: T.Tensor((gradient_size,), C.element(dtype)),
        vocabulary: T.int64,
        ignore_index: T.int64,
    ) -> None:
        with T.Kernel(T.cast(tokens, "int32"), threads=C.THREADS) as block:
            t = C.keep(C.wide(block))
            target = C.keep(targets[t])
            is_counted, is_class = target != ignore_index, T.And(target >= 0, target < vocabulary)
            length = C.keep(T.Select(is_counted, vocabulary, T.int64(0)))  # an ignored row is not read
            row = _Row(logits, C.keep(start + t * pitch), length)
            gradient = _Row(grad_logits, C.keep(t * vocabulary), vocabulary)
            in_place = _Row(grad_logits, gradient.start, length)
            own, result = C.floats(3), C.floats(row.pack)  # the first has the statistics and the target's logit
            if losses_size > 0:
                own[2] = _constant(_NAN_BITS)
                if is_counted and is_class:
                    own[2] = T.if_then_else(
                        logits_size > 0, logits[row.start + target], grad_logits[gradient.start + target]
                    )
                largest, total = _largest_and_sum(row, in_place)
                own[0] = largest
                own[1] = T.Select(is_class, 1.0 / total, _constant(_NAN_BITS))
                if C.thread() == 0:
                    losses[t] = T.Select(is_counted, C.keep(largest - own[2]) + T.log(total), 0.0)
                    statistics[t, 0] = own[0]
                    statistics[t, 1] = own[1]
            else:
                own[0] = statistics[t, 0]
                own[1] = statistics[t, 1]
            if gradient_size > 0:
                grad = C.keep(grad_losses[t])
                scale = C.keep(T.Select(is_counted, own[1] * grad, 0.0))
                for turn in T.serial(gradient.turns):
                    values = _read(row, in_place, turn)
                    for chunk in T.unroll(_CHUNKS):
                        column = gradient.column(turn, chunk)
                        is_near = T.And(is_counted, T.And(target >= column, target < column + row.pack))
                        place = C.keep(T.cast(T.Select(is_near, target - column, T.int64(-1)), "int32"))
                        for i in T.unroll(row.pack):
                            power = T.exp(values[chunk * row.pack + i] - own[0])
                            result[i] = C.fma(power, scale, T.Select(place == i, -grad, 0.0))
                        _write(gradient, column, result)

    return cross_entropy_rows
