"""The two mixes of one pack of a token, in registers. Kernels that share these round alike."""

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T

MOST_STREAMS = 16
"""A thread holds a pack of each, or their matrix. Beyond 8 that overflows its registers, which is only slow."""


@T.macro
def load_streams(tensor: C.Buffer, t: C.Expr, d: C.Expr, pack: int) -> C.Buffer:
    """Return a pack of each stream, in fp32."""
    rows = T.alloc_local((tensor.shape[1], pack), "float32")
    for m in T.unroll(tensor.shape[1]):
        C.move(rows[m, 0], tensor[t, m, d], pack)
    return rows


@T.macro
def load_row(tensor: C.Buffer, indices: tuple[C.Expr, ...], count: int) -> C.Buffer:
    """Return `count` elements from those indices on, in fp32."""
    values = C.floats(count)
    C.move(values[0], tensor[indices], count)
    return values


@T.macro
def collapse(rows: C.Buffer, weights: C.Buffer) -> C.Buffer:
    """Return the weighted sum of the streams."""
    streams, pack = rows.shape
    result = C.floats(pack)
    for i in T.unroll(pack):
        result[i] = weights[0] * rows[0, i]
        for m in T.unroll(1, streams):
            result[i] = C.fma(weights[m], rows[m, i], result[i])
    return result


@T.macro
def remix(x: C.Buffer, rows: C.Buffer, post: C.Buffer, comb: C.Buffer, t: C.Expr) -> C.Buffer:
    """Return the new streams. `post` and `comb` are tensors, and the first stream index of `comb` is the source."""
    streams, pack = rows.shape
    result = T.alloc_local((streams, pack), "float32")
    gains = load_row(post, (t, 0), streams)
    for m in T.unroll(streams):
        for i in T.unroll(pack):
            result[m, i] = gains[m] * x[i]
    for source in T.unroll(streams):
        weights = load_row(comb, (t, source, 0), streams)
        for m in T.unroll(streams):
            for i in T.unroll(pack):
                result[m, i] = C.fma(weights[m], rows[source, i], result[m, i])
    return result
