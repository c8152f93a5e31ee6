"""Weighted sums and dot products of long rows in UB, for use inside `T.SimdVF`.

A row is named by its first element, and is walked one fp32 register at a time. The pairs of `vector` would double the
registers of every operand, and four streams already take twenty for their weights or sums.
"""

from collections.abc import Sequence

from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T

Rows = Sequence[A.Expr]
Table = Sequence[Sequence[A.Expr]]  # fp32 elements of UB

_FREE_REGISTERS = 30  # of 32; the others hold an operand before and after its conversion


def room(count: int) -> int:
    """Return the size of a buffer for this many fp32 scalars. Whole registers keep every version of it aligned."""
    return -(-count // A.LANES) * A.LANES


def rows(buffer: A.Buffer, *outer: A.Expr) -> Rows:
    """Return the rows of `buffer[*outer]`, which has two axes."""
    return [buffer[(*outer, row, 0)] for row in range(int(buffer.shape[-2]))]


def elements(first: A.Expr, count: int, stride: int = 1) -> Sequence[A.Expr]:
    """Return `count` evenly spaced elements of a row."""
    return [at(first, index * stride) for index in range(count)]


def at(row: A.Expr, column: A.Expr) -> A.Expr:
    *outer, first = row.indices
    return row.buffer[(*outer, first + column)]


def registers(columns: A.Expr) -> A.Expr:
    """Loop over the start of each register of a row. The last may run past its end, into the buffer's padding."""
    return T.serial(0, columns, A.LANES)


def indices(items: Sequence[object]) -> tuple[int, ...]:
    """Return indices for a loop that is unrolled while tracing. TileLang makes a run-time loop of a `range`."""
    return tuple(range(len(items)))


def passes(count: int, registers_each: int) -> list[slice]:
    """Split `count` results into the fewest even groups that each fit the registers."""
    groups = -(-count // max(1, _FREE_REGISTERS // registers_each))
    return [slice(count * group // groups, count * (group + 1) // groups) for group in range(groups)]


@T.macro
def load(first: T.Ref) -> A.Expr:
    """Return the register that starts at `first`, in fp32."""
    operand = S.vld(first) if first.dtype == "float32" else S.vcvt(S.vld(first, "UNPK_B16"), "float32")
    return operand


@T.macro
def store(first: T.Ref, value: A.Expr) -> None:
    """Write a register, rounded to nearest even. With no saturation, infinities and NaNs survive."""
    if first.dtype == "float32":
        S.vsts(first, value)
    else:
        S.vsts(first, S.vcvt(value, first.dtype, sat=False), dist="PK_B32")


@T.macro
def broadcast(element: T.Ref) -> A.Expr:
    """Return a register full of one fp32 element."""
    factor = S.vld(element, "BRC_B32")
    return factor


@T.macro
def last_register(columns: A.Expr) -> tuple[A.Expr, A.Expr]:
    """Return where the last register of a row starts, and the mask of its lanes that belong to the row.

    A sum starts with that register's masked product, so that its loop needs no mask.
    """
    last = (columns - 1) // A.LANES * A.LANES
    inside = S.vcmps(S.vci(last, "int32"), columns, op="lt")
    return last, inside


@T.macro
def add_lanes(total: T.Ref, lanes: A.Expr) -> None:
    """Add the sum of a register's lanes to one fp32 element."""
    S.vsts(total, S.vadd(S.vcadd(lanes), broadcast(total)), dist="ONEPT_B32")


@T.macro
def clear(totals: A.Buffer) -> None:
    """Zero a buffer whose size came from `room`."""
    zero = S.vdup(0.0, "float32")
    for start in registers(totals.shape[0]):
        S.vsts(totals[start], zero)


def combine(targets: Rows, weights: Table, sources: Rows, columns: A.Expr) -> None:
    """`targets[j] = Σ_i weights[j][i] * sources[i]`. A shorter list of weights is for the last sources.

    A product starts each sum and fused multiply-adds continue it, from left to right. So a result has the same bits
    whatever is computed beside it. No target may be a source.
    """
    for group in passes(len(targets), len(sources) + 1):
        _combine(targets[group], weights[group], sources[-max(map(len, weights[group])) :], columns)


@T.macro
def _combine(targets: Rows, weights: Table, sources: Rows, columns: A.Expr) -> None:
    factors = [[broadcast(weight) for weight in of_target] for of_target in weights]
    sums = S.alloc_local((len(targets),), "float32")
    for d in registers(columns):
        for i in indices(sources):
            source = load(at(sources[i], d))
            for j in indices(targets):
                term = i + len(factors[j]) - len(sources)
                if term == 0:
                    sums[j] = S.vmul(source, factors[j][0])
                elif term > 0:
                    S.vmula(sums[j], source, factors[j][term])
        for j in indices(targets):
            store(at(targets[j], d), sums[j])


def add_dots(totals: Table, lefts: Rows, rights: Rows, columns: A.Expr) -> None:
    """`totals[i][j] += lefts[i] · rights[j]`, over at least one column."""
    for group in passes(len(lefts), len(rights) + 1):
        _add_dots(totals[group], lefts[group], rights, columns)


@T.macro
def _add_dots(totals: Table, lefts: Rows, rights: Rows, columns: A.Expr) -> None:
    sums = [S.alloc_local((len(rights),), "float32") for _ in lefts]
    last, inside = last_register(columns)
    _add_products(sums, lefts, rights, last, inside)
    for d in registers(last):
        _add_products(sums, lefts, rights, d, None)
    for i in indices(lefts):
        for j in indices(rights):
            add_lanes(totals[i][j], sums[i][j])


@T.macro
def _add_products(sums: Sequence[A.Buffer], lefts: Rows, rights: Rows, d: A.Expr, first_mask: A.Expr | None) -> None:
    held = [load(at(left, d)) for left in lefts]
    for j in indices(rights):
        right = load(at(rights[j], d))
        for i in indices(lefts):
            if first_mask is None:
                S.vmula(sums[i][j], held[i], right)
            else:
                sums[i][j] = S.vmul(held[i], right, first_mask)
