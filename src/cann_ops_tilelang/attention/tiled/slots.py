"""The kernel that turns the caller's indices, angles and sinks into those that the others follow.

A core takes a *run* of neighbouring queries, one after another, and keeps the keys of their first slots on the chip:
the *window*. It fetches only those that the query before did not leave there. So that a key stays in its place while
the window slides, each moves to the slot that is its row modulo the window's length. A query's slots keep their order
if two of them would meet, which those of a sliding window never do.
"""

import torch

from cann_ops_tilelang.attention.tiled.threads import THREADS, Buffer, Expr, OnThreads, PrimFunc, T

EMPTY, KEPT = -1, -2
LONGEST_WINDOW = 128

_LARGEST = torch.finfo(torch.float32).max
_MEETS, _END = LONGEST_WINDOW, LONGEST_WINDOW + 1  # in the first row of the tallies, after the places' counts


def prepare(on_threads: OnThreads) -> PrimFunc:
    """A task is a run. An int64 index is two words, and a tensor that is absent has no elements."""
    names = "queries", "length", "rotated", "given_sinks", "slots", "width", "heads"
    queries, length, rotated, given_sinks, slots, width, heads = map(T.dynamic, names)

    @T.prim_func
    def prepare(
        cores: T.int32,
        indices: T.Tensor((queries, length), "int32"),
        cos_sin: T.Tensor((queries, rotated), "float32"),
        sinks: T.Tensor((given_sinks,), "float32"),
        words: T.int32,
        tokens: T.int32,
        rows: T.int32,
        size: T.int32,
        chunk: T.int32,
        window: T.int32,
        run: T.int32,
        named: T.Tensor((queries, slots), "int32"),
        fetches: T.Tensor((queries, slots), "int32"),
        counts: T.Tensor((queries,), "int32"),
        angles: T.Tensor((queries, width), "float32"),
        first_scores: T.Tensor((heads,), "float32"),
    ) -> None:
        tensors = indices, cos_sin, sinks, named, fetches, counts, angles, first_scores
        scalars = words, tokens, rows, size, chunk, window, run
        on_threads(T.truncdiv(queries + run - 1, run), cores, _prepare_run, *tensors, *scalars)

    return prepare


@T.macro
def _prepare_run(
    thread: Expr,
    tallies: Buffer,
    task: Expr,
    indices: Buffer,
    cos_sin: Buffer,
    sinks: Buffer,
    named: Buffer,
    fetches: Buffer,
    counts: Buffer,
    angles: Buffer,
    first_scores: Buffer,
    words: Expr,
    tokens: Expr,
    rows: Expr,
    size: Expr,
    chunk: Expr,
    window: Expr,
    run: Expr,
) -> None:
    if task == 0:
        _clamp_sinks(thread, sinks, first_scores)
    before = T.alloc_var("int32", EMPTY)  # the row in this thread's place of the window
    for query in T.serial(task * run, T.min((task + 1) * run, counts.shape[0])):
        _spread_angles(thread, cos_sin, query, size, angles)
        row = T.alloc_var("int32", _row(indices, query, thread, words, rows))
        tallies[0, thread], tallies[1, thread] = 0, EMPTY
        T.sync_threads()
        if thread < window and row >= 0:
            T.atomic_add(tallies[0, T.truncmod(row, window)], 1)
            T.atomic_max(tallies[1, T.truncmod(row, window)], row)
        T.sync_threads()
        if thread < window and tallies[0, thread] > 1:
            T.atomic_max(tallies[0, _MEETS], 1)
        T.sync_threads()

        end = T.alloc_var("int32", 0)
        for slot in T.serial(thread, named.shape[1], THREADS):
            if slot >= THREADS:
                row = _row(indices, query, slot, words, rows)
            elif slot < window and tallies[0, _MEETS] == 0:
                row = tallies[1, slot]
            if row >= 0:
                row, end = row + T.truncdiv(query, tokens) * rows, slot + 1
            named[query, slot] = row
            fetches[query, slot] = T.Select(T.And(slot < window, T.And(row >= 0, row == before)), KEPT, row)
            if slot < window:
                before = row
        T.atomic_max(tallies[0, _END], end)
        T.sync_threads()
        if thread == _END:
            counts[query] = T.truncdiv(tallies[0, _END] + chunk - 1, chunk)


@T.macro
def _row(indices: Buffer, query: Expr, slot: Expr, words: Expr, rows: Expr) -> Expr:
    """Return the row that a slot names within its sequence, or `EMPTY`."""
    row = T.alloc_var("int32", EMPTY)
    if slot * words < indices.shape[1]:
        low = T.alloc_var("int32", indices[query, slot * words])
        if low >= 0 and low < rows and (words == 1 or indices[query, slot * words + words - 1] == 0):
            row = low
    return row


@T.macro
def _spread_angles(thread: Expr, cos_sin: Buffer, query: Expr, size: Expr, angles: Buffer) -> None:
    """Give each pair of columns its cosine and its sine, which outside the rotated ones are 1 and 0."""
    for column in T.serial(thread, angles.shape[1], THREADS):
        place = column - (size - cos_sin.shape[1])
        if place >= 0 and column < size:
            angles[query, column] = cos_sin[query, column % 2 * (cos_sin.shape[1] // 2) + place // 2]
        else:
            angles[query, column] = T.Select(column % 2 == 0, 1.0, 0.0)


@T.macro
def _clamp_sinks(thread: Expr, sinks: Buffer, first_scores: Buffer) -> None:
    """A sink is the first score. Without one, the lowest number stands there until a key displaces it."""
    for head in T.serial(thread, first_scores.shape[0], THREADS):
        sink = T.alloc_var("float32", -_LARGEST)
        if head < sinks.shape[0]:
            sink = sinks[head]
        first_scores[head] = T.Select(sink < -_LARGEST, -_LARGEST, T.Select(sink > _LARGEST, _LARGEST, sink))
