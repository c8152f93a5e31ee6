"""The kernels that mix the streams themselves. A task is one token."""

from collections.abc import Iterable

import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T

# The columns that pass through all layers together. Their residual stays in the first-level cache.
_RECOMPUTED_COLUMNS = 2048


def _weighted_sum(terms: Iterable[tuple[V.Expr, V.Expr]]) -> V.Expr:
    """Multiply and accumulate `(weight, vector)` pairs in their order, which the contracts fix."""
    (weight, vector), *others = terms
    total = V.splat(weight) * vector
    for weight, vector in others:
        total = V.fma(weight, vector, total)
    return total


def _collapse(mix: V.Buffer, t: V.Expr, rows: V.Buffer) -> V.Expr:
    return _weighted_sum((mix[t, m], rows[m]) for m in range(int(rows.shape[0])))


def _next_stream(post: V.Buffer, comb: V.Buffer, t: V.Expr, j: V.Expr, x: V.Expr, rows: V.Buffer) -> V.Expr:
    return _weighted_sum([(post[t, j], x), *((comb[t, i, j], rows[i]) for i in range(int(rows.shape[0])))])


@T.macro
def apply_mix(x: V.Buffer, t: V.Expr, mix: V.Buffer, row: V.Expr, o: V.Buffer, stream: V.Expr) -> None:
    """Collapse token `t` with the weights in one row of `mix`."""
    streams = int(x.shape[1])
    rows = T.alloc_local((streams,), V.FLOATS)
    for d, count in V.vectors(x.shape[2]):
        for m in T.unroll(streams):
            V.prefetch(x[t + 1, m, d])
            rows[m] = V.load(x[t, m, d], count)
        V.store(o[t, d], _collapse(mix, row, rows), count, stream)


def apply_forward(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    tokens, hidden = V.sizes("tokens", "hidden")

    @T.prim_func
    def apply_forward(
        t: T.int64,
        x: T.Tensor((tokens, streams, hidden), V.storage(dtype)),
        mix: T.Tensor((tokens, streams), "float32"),
        o: T.Tensor((tokens, hidden), V.storage(dtype)),
        stream: T.int64,
    ) -> None:
        with T.Kernel(1):
            apply_mix(x, t, mix, t, o, stream)

    return apply_forward


def apply_backward(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    tokens, hidden = V.sizes("tokens", "hidden")
    element = V.storage(dtype)

    @T.prim_func
    def apply_backward(
        t: T.int64,
        o_grad: T.Tensor((tokens, hidden), element),
        x: T.Tensor((tokens, streams, hidden), element),
        mix: T.Tensor((tokens, streams), "float32"),
        x_grad: T.Tensor((tokens, streams, hidden), element),
        mix_grad: T.Tensor((tokens, streams), "float32"),
    ) -> None:
        with T.Kernel(1):
            sums = T.alloc_local((streams,), V.FLOATS)
            for m in T.unroll(streams):
                sums[m] = V.splat(0.0)
            for d, count in V.vectors(hidden):
                V.prefetch(o_grad[t + 1, d])
                grad = V.load(o_grad[t, d], count)
                for m in T.unroll(streams):
                    V.prefetch(x[t + 1, m, d])
                    V.prefetch(x_grad[t + 1, m, d])
                    sums[m] = V.fma(grad, V.load(x[t, m, d], count), sums[m])
                    V.store(x_grad[t, m, d], V.fma(mix[t, m], grad, V.load(x_grad[t, m, d], count)), count)
            for m in T.unroll(streams):
                mix_grad[t, m] = V.total(sums[m])

    return apply_backward


def post_forward(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    tokens, hidden = V.sizes("tokens", "hidden")
    element = V.storage(dtype)

    @T.prim_func
    def post_forward(
        t: T.int64,
        x: T.Tensor((tokens, hidden), element),
        residual: T.Tensor((tokens, streams, hidden), element),
        post: T.Tensor((tokens, streams), "float32"),
        comb: T.Tensor((tokens, streams, streams), "float32"),
        out: T.Tensor((tokens, streams, hidden), element),
        stream: T.int64,
    ) -> None:
        with T.Kernel(1):
            rows, staged = T.alloc_local((streams,), V.FLOATS), T.alloc_local((streams, V.RUN), element)
            for start, length in V.pieces(hidden, V.RUN):
                for d, count in V.vectors(length):
                    V.prefetch(x[t + 1, start + d])
                    layer_output = V.load(x[t, start + d], count)
                    for i in T.unroll(streams):
                        V.prefetch(residual[t + 1, i, start + d])
                        rows[i] = V.load(residual[t, i, start + d], count)
                    for j in T.unroll(streams):
                        V.store(staged[j, d], _next_stream(post, comb, t, j, layer_output, rows), V.lanes())
                for j in T.serial(streams):
                    V.copy_run(out[t, j, start], staged[j, 0], length, stream)

    return post_forward


def post_backward(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    """Each source, which is x or a stream, has a pass of its own: the sums of all would not fit the registers."""
    tokens, hidden = V.sizes("tokens", "hidden")
    element = V.storage(dtype)

    @T.macro
    def one_source(
        d_o: V.Buffer,
        t: V.Expr,
        source: V.Buffer,
        weights: V.Buffer,
        grad_source: V.Buffer,
        grad_weights: V.Buffer,
        row: V.Expr,
        stream: V.Expr,
        is_stream: bool,
    ) -> None:
        grads, sums = T.alloc_local((streams,), V.FLOATS), T.alloc_local((streams,), V.FLOATS)
        for j in T.unroll(streams):
            sums[j] = V.splat(0.0)
        for d, count in V.vectors(hidden):
            V.prefetch(source[row + 1, d])
            if is_stream:
                V.prefetch(d_o[1, row, d])  # `row` counts from token 0, so this is the next token's row of the stream
            value = V.load(source[row, d], count)
            for j in T.unroll(streams):
                grads[j] = V.load(d_o[t, j, d], count)
                sums[j] = V.fma(value, grads[j], sums[j])
            V.store(grad_source[row, d], _collapse(weights, row, grads), count, stream)
        for j in T.unroll(streams):
            grad_weights[row, j] = V.total(sums[j])

    @T.prim_func
    def post_backward(
        t: T.int64,
        x: T.Tensor((tokens, hidden), element),
        residual: T.Tensor((tokens * streams, hidden), element),
        post: T.Tensor((tokens, streams), "float32"),
        comb: T.Tensor((tokens * streams, streams), "float32"),
        d_o: T.Tensor((tokens, streams, hidden), element),
        grad_x: T.Tensor((tokens, hidden), element),
        grad_residual: T.Tensor((tokens * streams, hidden), element),
        grad_post: T.Tensor((tokens, streams), "float32"),
        grad_comb: T.Tensor((tokens * streams, streams), "float32"),
        stream: T.int64,
    ) -> None:
        with T.Kernel(1):
            one_source(d_o, t, x, post, grad_x, grad_post, t, stream, False)
            for row in T.serial(t * streams, (t + 1) * streams):
                one_source(d_o, t, residual, comb, grad_residual, grad_comb, row, stream, True)

    return post_backward


def recompute(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    """A row of `addresses` has one layer's tensors, in the order of the operator's lists."""
    tokens, hidden = V.sizes("tokens", "hidden")
    element, columns = V.storage(dtype), _RECOMPUTED_COLUMNS // streams * 4 // V.RUN * V.RUN or V.RUN

    @T.macro
    def layer(
        addresses: V.Buffer,
        index: V.Expr,
        t: V.Expr,
        start: V.Expr,
        length: V.Expr,
        held: V.Buffer,
        stream: V.Expr,
        has_output: bool,
    ) -> None:
        pre = T.make_tensor(addresses[index, 0], (tokens, streams), "float32")
        layer_input = T.make_tensor(addresses[index, 4], (tokens, hidden), element)
        if has_output:
            x = T.make_tensor(addresses[index, 1], (tokens, hidden), element)
            post = T.make_tensor(addresses[index, 2], (tokens, streams), "float32")
            comb = T.make_tensor(addresses[index, 3], (tokens, streams, streams), "float32")
            residual = T.make_tensor(addresses[index, 5], (tokens, streams, hidden), element)
        rows, staged = T.alloc_local((streams,), V.FLOATS), T.alloc_local((V.RUN,), element)
        for first, run in V.pieces(length, V.RUN):
            for offset, count in V.vectors(run):
                d = first + offset
                for m in T.unroll(streams):
                    rows[m] = V.load(held[m, d], count)
                V.store(staged[offset], _collapse(pre, t, rows), V.lanes())
                if has_output:
                    V.prefetch(x[t, start + d + length])
                    layer_output = V.load(x[t, start + d], count)
                    for j in T.unroll(streams):
                        V.store(held[j, d], _next_stream(post, comb, t, j, layer_output, rows), count)
            V.copy_run(layer_input[t, start + first], staged[0], run, stream)
            if has_output:
                for j in T.serial(streams):
                    V.copy_run(residual[t, j, start + first], held[j, first], run, stream)

    @T.prim_func
    def recompute(
        t: T.int64,
        initial: T.Tensor((tokens, streams, hidden), element),
        addresses: T.Tensor((T.dynamic("layers", "int64"), 6), "int64"),
        inputs: T.int64,
        outputs: T.int64,
        stream: T.int64,
    ) -> None:
        with T.Kernel(1):
            held = T.alloc_local((streams, columns), element)
            for start, length in V.pieces(hidden, columns):
                for d, count in V.vectors(length):
                    for m in T.unroll(streams):
                        V.prefetch(initial[t + 1, m, start + d])
                        V.copy(held[m, d], initial[t, m, start + d], count)
                for index in T.serial(outputs):
                    layer(addresses, index, t, start, length, held, stream, True)
                if inputs > outputs:
                    layer(addresses, outputs, t, start, length, held, stream, False)

    return recompute
