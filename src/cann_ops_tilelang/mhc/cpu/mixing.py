"""The two mixes of one vector of a token. Kernels that share these round alike."""

from collections.abc import Callable

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T

# The code of a final mix grows with the square of the streams that are unrolled, and its build time faster still.
_MOST_UNROLLED = 16


def each_stream(streams: int) -> V.Expr:
    """Loop over the streams. A few are unrolled, which keeps an array of them in registers."""
    return T.unroll(streams) if streams <= _MOST_UNROLLED else T.serial(streams)


def collapse(mix: V.Buffer, t: V.Expr, rows: V.Buffer) -> V.Expr:
    """Return the sum of the streams under the weights in row `t` of `mix`."""
    return _add_streams(V.splat(mix[t, 0]) * rows[0], lambda m: mix[t, m], rows, first=1)


def next_stream(post: V.Buffer, comb: V.Buffer, t: V.Expr, j: V.Expr, x: V.Expr, rows: V.Buffer) -> V.Expr:
    """Return stream `j` after the final mix."""
    return _add_streams(V.splat(post[t, j]) * x, lambda i: comb[t, i, j], rows, first=0)


def _add_streams(total: V.Expr, weight: Callable[[V.Expr], V.Expr], rows: V.Buffer, first: int) -> V.Expr:
    """Add the weighted streams from `first` on. The contracts fix their order."""
    streams = int(rows.shape[0])
    if streams > _MOST_UNROLLED:
        return _add_in_a_loop(total, weight, rows, first)
    for m in range(first, streams):
        total = V.fma(weight(m), rows[m], total)
    return total


@T.macro
def _add_in_a_loop(start: V.Expr, weight: Callable[[V.Expr], V.Expr], rows: V.Buffer, first: int) -> V.Expr:
    total = T.alloc_local((1,), V.FLOATS)
    total[0] = start
    for m in T.serial(first, int(rows.shape[0])):
        total[0] = V.fma(weight(m), rows[m], total[0])
    return total[0]


@T.macro
def apply_mix(x: V.Buffer, t: V.Expr, mix: V.Buffer, row: V.Expr, o: V.Buffer, bypasses_cache: V.Expr) -> None:
    """Collapse token `t` with the weights in one row of `mix`."""
    streams = int(x.shape[1])
    rows = T.alloc_local((streams,), V.FLOATS)
    for d, count in V.vectors(x.shape[2]):
        for m in each_stream(streams):
            V.prefetch(x[t + 1, m, d])
            rows[m] = V.load(x[t, m, d], count)
        V.store(o[t, d], collapse(mix, row, rows), count, bypasses_cache)
