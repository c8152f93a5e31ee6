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
    """Return the sum of the streams under the weights in row `t` of `mix`. The contracts fix their order."""
    streams, total = int(rows.shape[0]), V.splat(mix[t, 0]) * rows[0]
    if streams > _MOST_UNROLLED:
        return _add_in_a_loop(total, mix, t, rows)
    for m in range(1, streams):
        total = V.fma(mix[t, m], rows[m], total)
    return total


@T.macro
def _add_in_a_loop(start: V.Expr, mix: V.Buffer, t: V.Expr, rows: V.Buffer) -> V.Expr:
    total = T.alloc_local((1,), V.FLOATS)
    total[0] = start
    for m in T.serial(1, int(rows.shape[0])):
        total[0] = V.fma(mix[t, m], rows[m], total[0])
    return total[0]


@T.macro
def hold_weights(post: V.Buffer, comb: V.Buffer, t: V.Expr, pre: V.Buffer = None) -> V.Buffer:
    """Return a token's weights for `next_streams`. In one local array they need no register for an address."""
    streams = int(post.shape[1])
    weights = T.alloc_local((1 + streams, streams + (pre is not None)), "float32")
    for j in T.serial(streams):
        weights[0, j] = post[t, j]
        for m in T.serial(streams):
            weights[1 + m, j] = comb[t, m, j]
        if pre is not None:
            weights[1 + j, streams] = pre[t, j]
    return weights


@T.macro
def next_streams(weights: V.Buffer, x: V.Expr, stream: Callable[[V.Expr], V.Expr]) -> V.Buffer:
    """Return the streams after the final mix, and if there was a `pre`, the collapse of those before it.

    Each sum is a chain in which a step waits for the last, so all of them advance side by side.
    """
    streams = int(weights.shape[0]) - 1
    collapses = int(weights.shape[1]) > streams
    sums, row = T.alloc_local((streams + collapses,), V.FLOATS), T.alloc_local((1,), V.FLOATS)
    for j in each_stream(streams):
        sums[j] = V.splat(weights[0, j]) * x
    for m in each_stream(streams):
        row[0] = stream(m)
        for j in each_stream(streams):
            sums[j] = V.pinned(V.fma(weights[1 + m, j], row[0], sums[j]))
        if collapses and m == 0:
            sums[streams] = V.splat(weights[1, streams]) * row[0]
        elif collapses:
            sums[streams] = V.pinned(V.fma(weights[1 + m, streams], row[0], sums[streams]))
    return sums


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
