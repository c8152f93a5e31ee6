"""The two mixes of one vector of a token. Kernels that share these round alike."""

from collections.abc import Iterable

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T


def _weighted_sum(terms: Iterable[tuple[V.Expr, V.Expr]]) -> V.Expr:
    """Multiply and accumulate `(weight, vector)` pairs in their order, which the contracts fix."""
    (weight, vector), *others = terms
    total = V.splat(weight) * vector
    for weight, vector in others:
        total = V.fma(weight, vector, total)
    return total


def collapse(mix: V.Buffer, t: V.Expr, rows: V.Buffer) -> V.Expr:
    return _weighted_sum((mix[t, m], rows[m]) for m in range(int(rows.shape[0])))


def next_stream(post: V.Buffer, comb: V.Buffer, t: V.Expr, j: V.Expr, x: V.Expr, rows: V.Buffer) -> V.Expr:
    return _weighted_sum([(post[t, j], x), *((comb[t, i, j], rows[i]) for i in range(int(rows.shape[0])))])


@T.macro
def apply_mix(x: V.Buffer, t: V.Expr, mix: V.Buffer, row: V.Expr, o: V.Buffer, bypasses_cache: V.Expr) -> None:
    """Collapse token `t` with the weights in one row of `mix`."""
    streams = int(x.shape[1])
    rows = T.alloc_local((streams,), V.FLOATS)
    for d, count in V.vectors(x.shape[2]):
        for m in T.unroll(streams):
            V.prefetch(x[t + 1, m, d])
            rows[m] = V.load(x[t, m, d], count)
        V.store(o[t, d], collapse(mix, row, rows), count, bypasses_cache)
