"""The kernel that chooses each query's best keys. It has one thread for each value of a byte."""

from cann_ops_tilelang.attention.tiled.threads import THREADS, Buffer, Expr, OnThreads, PrimFunc, T

_SIGN, _INFINITY = 2**31, 0x7F800000


def keep_best(on_threads: OnThreads) -> PrimFunc:
    """A task is one query."""
    queries, pitch, k = map(T.dynamic, ("queries", "pitch", "k"))

    @T.prim_func
    def keep_best(
        cores: T.int32,
        scores: T.Tensor((queries, pitch), "float32"),
        counts: T.Tensor((queries,), "int32"),
        indices: T.Tensor((queries, k), "int32"),
    ) -> None:
        on_threads(queries, cores, _choose, scores, counts, indices)

    return keep_best


@T.macro
def _choose(thread: Expr, tallies: Buffer, query: Expr, scores: Buffer, counts: Buffer, indices: Buffer) -> None:
    """Write a query's row of `indices`. Its scores are read only if it sees more keys than that has slots."""
    count, k = T.alloc_var("int32", counts[query]), indices.shape[1]
    if count <= k:
        for slot in T.serial(thread, k, THREADS):
            indices[query, slot] = T.Select(slot < count, slot, -1)
    else:
        # The k-th highest rank is the bar. It is found a byte at a time, with how many keys are wanted at it.
        bar, wanted = T.alloc_var("uint32", 0), T.alloc_var("int32", k)
        for shift in (24, 16, 8, 0):
            tallies[0, thread] = 0
            T.sync_threads()
            for key in T.serial(thread, count, THREADS):
                upper = _rank(scores[query, key]) >> shift
                if upper >> 8 == bar:
                    T.atomic_add(tallies[0, T.cast(upper & 255, "int32")], 1)
            T.sync_threads()
            higher = _sum(tallies, 0, thread + 1, THREADS)
            if higher < wanted and wanted <= higher + tallies[0, thread]:
                tallies[1, 0], tallies[1, 1] = thread, wanted - higher
            T.sync_threads()
            bar, wanted = bar << 8 | T.cast(tallies[1, 0], "uint32"), tallies[1, 1]

        # A thread takes neighbouring keys, and writes its choice behind those of the threads before it.
        span = T.alloc_var("int32", (count + (THREADS - 1)) // THREADS)
        above, tied = T.alloc_var("int32", 0), T.alloc_var("int32", 0)
        for key in T.serial(thread * span, T.min((thread + 1) * span, count)):
            rank = _rank(scores[query, key])
            above, tied = above + T.Select(rank > bar, 1, 0), tied + T.Select(rank == bar, 1, 0)
        T.sync_threads()
        tallies[0, thread], tallies[1, thread] = above, tied
        T.sync_threads()
        above, tied = _sum(tallies, 0, 0, thread), _sum(tallies, 1, 0, thread)
        for key in T.serial(thread * span, T.min((thread + 1) * span, count)):
            rank = _rank(scores[query, key])
            if rank > bar or (rank == bar and tied < wanted):
                indices[query, above + T.min(tied, wanted)] = key
            above, tied = above + T.Select(rank > bar, 1, 0), tied + T.Select(rank == bar, 1, 0)


def _rank(score: Expr) -> Expr:
    """Return a uint32 that orders as the score does, with both zeros alike and NaN above infinity."""
    bits = T.alloc_var("uint32", T.reinterpret(T.alloc_var("float32", score)[0], "uint32"))[0]
    size, middle = bits & T.uint32(_SIGN - 1), T.uint32(_SIGN)
    rank = T.Select(
        size > T.uint32(_INFINITY), T.uint32(2 * _SIGN - 1), T.Select(bits < middle, middle + size, middle - size)
    )
    return T.alloc_var("uint32", rank)[0]


@T.macro
def _sum(tallies: Buffer, row: int, first: Expr, end: Expr) -> Expr:
    total = T.alloc_var("int32", 0)
    for i in T.serial(first, end):
        total += tallies[row, i]
    return total
