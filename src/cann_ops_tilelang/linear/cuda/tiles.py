"""A block's product of two matrices on the tensor cores, for a tile of `SIDE` × `SIDE` sums.

Each step's operands are decoded into shared memory, where they keep the orientation that they have in global memory.
There are two such stages: the next step's loads are under way while this one is multiplied.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.cuda.tensor_cores import OCTET, QUAD, WORDS, load_quarters, start_copy
from cann_ops_tilelang.codec.cuda import weights
from cann_ops_tilelang.codec.cuda.weights import Matrix, Reading, Runs
from cann_ops_tilelang.codec.weight_format import WeightFormat
from cann_ops_tilelang.linear.cuda import operands

SIDE = 128
THREADS = 256
_WARP_ROWS, _WARP_COLUMNS = 64, 32
_DOWN, _ACROSS = _WARP_ROWS // 16, _WARP_COLUMNS // 8  # a warp's tiles of 16 × 8


def reading_for(dtype: torch.dtype, weight_format: WeightFormat, width: int, other_width: int) -> Reading:
    """A run that is to be decoded waits in registers, of which the sums leave few."""
    return operands.reading_for(dtype, weight_format, width, other_width, 32 if weight_format.codes == dtype else 16)


@dataclass(frozen=True)
class Operand:
    """A matrix, of which a block takes `SIDE` rows from `first` on. If it `is_transposed`, those are columns."""

    matrix: Matrix
    first: C.Expr
    is_transposed: bool

    @property
    def depth(self) -> int:
        """The length of a step along the sums, at which each thread has one run."""
        return self.matrix.reading.run * THREADS // SIDE

    @property
    def shape(self) -> tuple[int, int]:
        return (self.depth, SIDE) if self.is_transposed else (SIDE, self.depth)

    @property
    def count(self) -> C.Expr:
        """How many rows or columns are left from `first` on."""
        return (self.matrix.width if self.is_transposed else self.matrix.height) - self.first

    @property
    def is_copied(self) -> bool:
        """Whether it goes to shared memory as it is, past the registers."""
        return self.matrix.needs_no_decoding and not self.matrix.reading.is_ragged

    def place(self, number: C.Expr, length: int) -> tuple[C.Expr, C.Expr]:
        """Return the row and the column in a stage of one of its runs of this length."""
        return number // (self.shape[1] // length), number % (self.shape[1] // length) * length

    def corner(self, step: C.Expr) -> tuple[C.Expr, C.Expr]:
        return (step * self.depth, self.first) if self.is_transposed else (self.first, step * self.depth)


@dataclass(frozen=True)
class _Staged:
    operand: Operand
    runs: Runs
    stages: C.Buffer
    """By stage, piece and row. A spare octet after each row spreads the rows over the banks."""


def _allocate(operand: Operand) -> _Staged:
    (rows, columns), reading = operand.shape, operand.matrix.reading
    stages = T.alloc_shared((2, reading.pieces, rows, columns + OCTET), C.element(reading.piece_dtype))
    return _Staged(operand, weights.allocate(operand.matrix, 1), stages)


@T.macro
def _fetch(staged: _Staged, step: C.Expr) -> None:
    operand, matrix = staged.operand, staged.operand.matrix
    top, left = operand.corner(step)
    if operand.is_copied:
        for turn in T.unroll(matrix.reading.run // OCTET):
            i, j = operand.place(turn * THREADS + C.thread(), OCTET)
            is_inside = top + i < matrix.height and left + j < matrix.width
            at = C.keep(T.Select(is_inside, matrix.offset(top + i, left + j), C.wide(0)))
            start_copy(staged.stages[step & 1, 0, i, j], matrix.items[at], is_inside)
        T.ptx_commit_group()
    else:
        i, j = operand.place(C.thread(), matrix.reading.run)
        weights.fetch(staged.runs, 0, top + i, left + j)


@T.macro
def _deposit(staged: _Staged, step: C.Expr) -> None:
    """Complete this thread's part of a stage."""
    reading = staged.operand.matrix.reading
    if staged.operand.is_copied:
        T.ptx_wait_group(0)
    else:
        i, j = staged.operand.place(C.thread(), reading.run)
        for octet in T.unroll(reading.run // OCTET):
            values = T.view(weights.decode(staged.runs, 0, octet), (reading.pieces * OCTET,), staged.stages.dtype)
            for piece in T.unroll(reading.pieces):
                C.move(staged.stages[step & 1, piece, i, j + octet * OCTET], values[piece * OCTET], OCTET)


@T.macro
def _load(words: C.Buffer, at: C.Expr, staged: _Staged, step: C.Expr, side: C.Expr, deep: C.Expr) -> None:
    """Load four matrices of 8 × 8 for each piece. Each eight lanes name the corner of one."""
    line = C.thread() % 8
    i, j = (deep + line, side) if staged.operand.is_transposed else (side + line, deep)
    for piece in T.unroll(staged.operand.matrix.reading.pieces):
        load_quarters(words[at + piece * WORDS], staged.stages[step & 1, piece, i, j], staged.operand.is_transposed)


def _warp_corner() -> tuple[C.Expr, C.Expr]:
    warp, across = C.thread() // C.WARP, SIDE // _WARP_COLUMNS
    return warp // across * _WARP_ROWS, warp % across * _WARP_COLUMNS


@T.macro
def _multiply_stage(reading: Reading, sums: C.Buffer, left: _Staged, right: _Staged, step: C.Expr) -> None:
    held, (top, first) = reading.pieces * WORDS, _warp_corner()
    a, b = T.alloc_local((held,), "uint32"), T.alloc_local((_ACROSS // 2 * held,), "uint32")
    low, high = C.thread() // 8 % 2 * 8, C.thread() // 16 % 2 * 8
    for k in T.unroll(left.operand.depth // 16):
        for pair in T.unroll(_ACROSS // 2):
            _load(b, pair * held, right, step, first + 16 * pair + high, 16 * k + low)
        for i in T.unroll(_DOWN):
            _load(a, 0, left, step, top + 16 * i + low, 16 * k + high)
            for j in T.unroll(_ACROSS):
                operands.add_product(reading, sums, (i * _ACROSS + j) * 4, a, b, j // 2 * held + j % 2 * 2)


@T.macro
def multiply(left: Operand, right: Operand, length: C.Expr) -> C.Buffer:
    """Return this thread's sums over `length` products, for `store`. All threads must come here."""
    sums, both = C.floats(_DOWN * _ACROSS * 4), (_allocate(left), _allocate(right))
    steps, (top, first) = C.keep(T.ceildiv(length, left.depth)), _warp_corner()
    T.clear(sums)
    for step in T.serial(T.Select(steps > 0, steps + 1, 0)):
        if step < steps:
            for staged in both:
                _fetch(staged, step)
        if step > 0 and top < left.count and first < right.count:
            _multiply_stage(left.matrix.reading, sums, both[0], both[1], step - 1)
        if step < steps:
            for staged in both:
                _deposit(staged, step)
        T.sync_threads()
    return sums


@T.macro
def store(
    sums: C.Buffer,
    left: Operand,
    right: Operand,
    result: C.Buffer,
    top: C.Expr,
    terms: Callable[..., Any] | None = None,
) -> None:
    """Write the sums to a flat result that has a column for each of `right`, from its row `top` on.

    `terms(column)` gives a factor and an addend.
    """
    width, lane, (warp_top, warp_first) = right.first + right.count, C.thread() % C.WARP, _warp_corner()
    pair, factors, addends = C.floats(2), C.floats(2), C.floats(2)
    for j in T.unroll(_ACROSS):
        column = C.keep(right.first + warp_first + 8 * j + lane % QUAD * 2)
        if terms is not None:
            for k in T.unroll(2):
                factors[k], addends[k] = terms(T.min(column + k, width - 1))
        for i in T.unroll(2 * _DOWN):
            row = warp_top + 8 * i + lane // QUAD
            if row < left.count and column < width:
                for k in T.unroll(2):
                    total = sums[(i // 2 * _ACROSS + j) * 4 + i % 2 * 2 + k]
                    pair[k] = total if terms is None else C.fma(total, factors[k], addends[k])
                at = weights.flat_index(top + row, width, column)
                if width & 1 == 0:
                    C.move(result[C.keep(at >> 1) * 2], pair[0], 2)
                else:
                    result[at] = pair[0]
                    if column + 1 < width:
                        result[at + 1] = pair[1]
