"""The kernels of the projection onto the logits. Arithmetic bounds its products, so they are tiled for registers."""

import torch

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.cpu.arrays import clear

_COLUMNS = 1024
"""Of the forward's tiles. A group's rows of `fn` then stay in the first-level cache."""
_BACKWARD_TOKENS = 24


def _accumulators() -> int:
    """Return how many vectors of sums leave room for the operands: AVX-512 has 32 registers, and the others 16."""
    return 12 if V.lanes() == 32 else 6


@cpu.kernel
def project_forward(dtype: torch.dtype, logits: int, most_tokens: int, group_size: int, most_groups: int) -> V.PrimFunc:
    """A task is `size` tokens by `span` groups of logits. A tile is two tokens by a group, whose size is even.

    Its vectors run along the width, and each holds the sums of two logits. Past the last token and the last logit, a
    tile repeats that one, so every token's sums have the same order.
    """
    tokens, width = V.sizes("tokens", "width")
    lanes, couples, groups = V.lanes(), group_size // 2, -(-logits // group_size)

    @T.macro
    def tile(
        x: V.Buffer,
        pair: tuple[V.Expr, V.Expr],
        start: V.Expr,
        length: V.Expr,
        weights: V.Buffer,
        sums: V.Buffer,
        row: V.Expr,
        group: V.Expr,
    ) -> None:
        products, values = T.alloc_local((2, couples), V.FLOATS), T.alloc_local((2,), V.FLOATS)
        for i in T.unroll(2):
            for j in T.unroll(couples):
                products[i, j] = sums[row + i, group, j]
        for offset, count in V.vectors(length):
            V.prefetch(x[pair[0] + 2, start + offset])
            V.prefetch(x[pair[0] + 3, start + offset])
            for parity in (0, 1):
                for i in (0, 1):
                    value = V.keep(V.load(x[pair[i], start + offset], count))
                    values[i] = V.side_by_side(value, value, parity)
                for j in T.unroll(couples):
                    weight = V.keep(weights[V.div(offset, lanes), parity, j])
                    for i in T.unroll(2):
                        products[i, j] = V.fma(values[i], weight, products[i, j])
        for i in T.unroll(2):
            for j in T.unroll(couples):
                sums[row + i, group, j] = products[i, j]

    @T.prim_func
    def project_forward(
        task: T.int64,
        x: T.Tensor((tokens, width), V.storage(dtype)),
        fn: T.Tensor((logits, width), "float32"),
        out_mul: T.Tensor((tokens, logits), "float32"),
        sqrsum: T.Tensor((tokens,), "float32"),
        size: T.int64,
        span: T.int64,
    ) -> None:
        with T.Kernel(1):
            first = V.keep(V.div(task, V.ceil_div(groups, span)) * size)
            own = V.keep(T.min(tokens - first, size))
            lowest = V.keep(V.mod(task, V.ceil_div(groups, span)) * span)
            own_groups = V.keep(T.min(groups - lowest, span))
            weights = T.alloc_local((_COLUMNS // lanes, 2, couples), V.FLOATS)
            sums = T.alloc_local((most_tokens, most_groups, couples), V.FLOATS)
            square_sums, squares = T.alloc_local((most_tokens,), V.FLOATS), T.alloc_local((2,), V.FLOATS)
            for token in T.serial(own + (own & 1)):
                square_sums[token] = V.splat(0.0)
                for group, j in T.grid(own_groups, couples):
                    sums[token, group, j] = V.splat(0.0)
            for start, length in V.pieces(width, _COLUMNS):
                for group in T.serial(own_groups):
                    for j in T.serial(couples):
                        logit = (lowest + group) * group_size + 2 * j
                        one, next_one = V.keep(T.min(logit, logits - 1)), V.keep(T.min(logit + 1, logits - 1))
                        for offset, count in V.vectors(length):
                            a, b = V.load(fn[one, start + offset], count), V.load(fn[next_one, start + offset], count)
                            for parity in (0, 1):
                                weights[V.div(offset, lanes), parity, j] = V.side_by_side(a, b, parity)
                    for half in T.serial(V.ceil_div(own, 2)):
                        t = V.keep(first + 2 * half)
                        other = V.keep(T.min(t + 1, tokens - 1))
                        tile(x, (t, other), start, length, weights, sums, 2 * half, group)
                        if lowest + group == 0:
                            squares[0] = square_sums[2 * half]
                            squares[1] = square_sums[2 * half + 1]
                            for offset, count in V.vectors(length):
                                a, b = V.load(x[t, start + offset], count), V.load(x[other, start + offset], count)
                                squares[0] = V.fma(a, a, squares[0])
                                squares[1] = V.fma(b, b, squares[1])
                            square_sums[2 * half] = squares[0]
                            square_sums[2 * half + 1] = squares[1]
            for token in T.serial(own):
                if lowest == 0:
                    sqrsum[first + token] = V.total(square_sums[token])
                for k in T.serial(V.keep(T.min(own_groups * group_size, logits - lowest * group_size))):
                    both = sums[token, V.keep(V.div(k, group_size)), V.keep(V.mod(k, group_size) >> 1)]
                    alone = V.side_by_side(both, V.splat(0.0), k & 1)
                    out_mul[first + token, lowest * group_size + k] = V.total(alone)

    return project_forward


@cpu.kernel
def project_backward(dtype: torch.dtype, logits: int, columns: int) -> V.PrimFunc:
    """A task is `columns` columns of all tokens, so it has the whole sum of its part of `fn_grad`.

    It goes through the tokens in blocks, and through a block's columns a vector at a time.
    """
    tokens, width = V.sizes("tokens", "width")
    lanes, element, height = V.lanes(), V.storage(dtype), _accumulators()
    groups = -(-logits // height)
    group_size = -(-logits // groups)

    @T.prim_func
    def project_backward(
        task: T.int64,
        out_mul_grad: T.Tensor((tokens, logits), "float32"),
        sqrsum_grad: T.Tensor((tokens,), "float32"),
        x: T.Tensor((tokens, width), element),
        fn: T.Tensor((logits, width), "float32"),
        x_grad: T.Tensor((tokens, width), element),
        fn_grad: T.Tensor((logits, width), "float32"),
    ) -> None:
        with T.Kernel(1):
            start = V.keep(task * columns)
            length = V.keep(T.min(width - start, columns))
            weights = T.alloc_local((columns // lanes, logits), V.FLOATS)
            sums = T.alloc_local((columns // lanes, groups * group_size), V.FLOATS)
            # Zeros pad the block's gradients to whole tiles.
            grads = T.alloc_local((_BACKWARD_TOKENS, groups * group_size), "float32")
            values = T.alloc_local((_BACKWARD_TOKENS,), V.FLOATS)
            by_token = T.alloc_local((height,), V.FLOATS)
            by_logit = T.alloc_local((group_size,), V.FLOATS)
            clear(grads)
            for j in T.serial(groups * group_size):
                for offset, count in V.vectors(length):
                    sums[V.div(offset, lanes), j] = V.splat(0.0)
                    if j < logits:
                        weights[V.div(offset, lanes), j] = V.load(fn[j, start + offset], count)

            for block in T.serial(V.ceil_div(tokens, _BACKWARD_TOKENS)):
                first = V.keep(block * _BACKWARD_TOKENS)
                own = V.keep(T.min(tokens - first, _BACKWARD_TOKENS))
                for token, j in T.grid(own, logits):
                    grads[token, j] = out_mul_grad[first + token, j]
                for offset, count in V.vectors(length):
                    k, vector = V.keep(start + offset), V.keep(V.div(offset, lanes))
                    for tile in T.serial(V.ceil_div(own, height)):
                        for i in T.unroll(height):
                            by_token[i] = V.splat(0.0)
                        for j in T.serial(logits):
                            weight = V.keep(weights[vector, j])
                            for i in T.unroll(height):
                                by_token[i] = V.fma(grads[tile * height + i, j], weight, by_token[i])
                        for i in T.unroll(height):
                            token = tile * height + i
                            if token < own:
                                t = first + token
                                V.prefetch(x[t + _BACKWARD_TOKENS, k])
                                V.prefetch(x_grad[t + _BACKWARD_TOKENS, k])
                                values[token] = V.load(x[t, k], count)
                                others = by_token[i] + V.load(x_grad[t, k], count)
                                V.store(x_grad[t, k], V.fma(2.0 * sqrsum_grad[t], values[token], others), count)
                    for group in T.serial(groups):
                        for j in T.unroll(group_size):
                            by_logit[j] = V.splat(0.0)
                        for token in T.serial(own):
                            value = V.keep(values[token])
                            for j in T.unroll(group_size):
                                by_logit[j] = V.fma(grads[token, group * group_size + j], value, by_logit[j])
                        for j in T.unroll(group_size):
                            sums[vector, group * group_size + j] += by_logit[j]

            for j in T.serial(logits):
                for offset, count in V.vectors(length):
                    V.store(fn_grad[j, start + offset], sums[V.div(offset, lanes), j], count)

    return project_backward
