"""The kernels of the projection onto the logits. Arithmetic bounds its products, so they are tiled for registers."""

import tilelang.cpu.language as T
import torch

from cann_ops_tilelang.backends.cpu import dialect as V

_COLUMNS = 1024
"""Of the forward's tiles. A group's rows of `fn` then stay in the first-level cache."""
_LOGITS = 24
"""The most that one pass of the forward over its tokens serves."""
_BACKWARD_TOKENS = 24


def _accumulators() -> int:
    """Return how many vectors of sums leave room for the operands: AVX-512 has 32 registers, and the others 16."""
    return 12 if V.lanes() == 32 else 6


def merge_forward() -> V.PrimFunc:
    """A task is one row."""
    logits, width = V.sizes("logits", "width")

    @T.prim_func
    def merge_forward(
        j: T.int64,
        fn: T.Tensor((logits, width), "float32"),
        normw: T.Tensor((width,), "float32"),
        out_fn: T.Tensor((logits, width), "float32"),
    ) -> None:
        with T.Kernel(1):
            for k, count in V.vectors(width):
                V.store(out_fn[j, k], V.load(fn[j, k], count) * V.load(normw[k], count), count)

    return merge_forward


def merge_backward(columns: int) -> V.PrimFunc:
    """A task is `columns` columns."""
    logits, width = V.sizes("logits", "width")

    @T.prim_func
    def merge_backward(
        task: T.int64,
        fn: T.Tensor((logits, width), "float32"),
        normw: T.Tensor((width,), "float32"),
        out_fn_grad: T.Tensor((logits, width), "float32"),
        fn_grad: T.Tensor((logits, width), "float32"),
        normw_grad: T.Tensor((width,), "float32"),
    ) -> None:
        with T.Kernel(1):
            start = V.keep(task * columns)
            length = V.keep(T.min(width - start, columns))
            # Apart from `normw_grad`, which may be large enough to swallow each term by itself.
            sums = T.alloc_local((columns,), "float32")
            T.clear(sums)
            for j in T.serial(logits):
                for offset, count in V.vectors(length):
                    k = start + offset
                    grad = V.load(out_fn_grad[j, k], count)
                    V.store(fn_grad[j, k], V.fma(grad, V.load(normw[k], count), V.load(fn_grad[j, k], count)), count)
                    V.store(sums[offset], V.fma(grad, V.load(fn[j, k], count), V.load(sums[offset], count)), count)
            for offset in T.serial(length):
                normw_grad[start + offset] += sums[offset]

    return merge_backward


def project_forward(dtype: torch.dtype, logits: int, most_tokens: int) -> V.PrimFunc:
    """A task is `size` tokens. A tile is two of them by a group of logits, and its vectors run along the width.

    Past the last token and the last logit, a tile repeats that one, so every token's sums have the same order.
    """
    tokens, width = V.sizes("tokens", "width")
    lanes = V.lanes()
    passes = -(-logits // _LOGITS)
    groups = -(-min(logits, _LOGITS) // (_accumulators() // 2))
    group_size = -(-min(logits, _LOGITS) // groups)
    per_pass = groups * group_size

    @T.macro
    def tile(
        x: V.Buffer,
        pair: tuple[V.Expr, V.Expr],
        start: V.Expr,
        length: V.Expr,
        weights: V.Buffer,
        sums: V.Buffer,
        row: V.Expr,
        column: V.Expr,
        ahead: V.Expr,
    ) -> None:
        products, values = T.alloc_local((2, group_size), V.FLOATS), T.alloc_local((2,), V.FLOATS)
        for i in T.unroll(2):
            for j in T.unroll(group_size):
                products[i, j] = sums[row + i, column + j]
        for offset, count in V.vectors(length):
            V.prefetch(x[ahead, start + offset])
            V.prefetch(x[ahead + 1, start + offset])
            values[0] = V.load(x[pair[0], start + offset], count)
            values[1] = V.load(x[pair[1], start + offset], count)
            for j in T.unroll(group_size):
                weight = V.keep(weights[V.div(offset, lanes), j])
                for i in T.unroll(2):
                    products[i, j] = V.fma(values[i], weight, products[i, j])
        for i in T.unroll(2):
            for j in T.unroll(group_size):
                sums[row + i, column + j] = products[i, j]

    @T.prim_func
    def project_forward(
        task: T.int64,
        x: T.Tensor((tokens, width), V.storage(dtype)),
        fn: T.Tensor((logits, width), "float32"),
        out_mul: T.Tensor((tokens, logits), "float32"),
        sqrsum: T.Tensor((tokens,), "float32"),
        size: T.int64,
    ) -> None:
        with T.Kernel(1):
            first = V.keep(task * size)
            own = V.keep(T.min(tokens - first, size))
            weights = T.alloc_local((_COLUMNS // lanes, group_size), V.FLOATS)
            sums = T.alloc_local((most_tokens, per_pass + 1), V.FLOATS)
            squares = T.alloc_local((2,), V.FLOATS)
            for turn in T.serial(passes):
                for token, j in T.grid(own + (own & 1), per_pass + 1):
                    sums[token, j] = V.splat(0.0)
                for chunk, group in T.grid(V.ceil_div(width, _COLUMNS), groups):
                    start = V.keep(chunk * _COLUMNS)
                    length = V.keep(T.min(width - start, _COLUMNS))
                    for j in T.serial(group_size):
                        logit = V.keep(T.min(turn * per_pass + group * group_size + j, logits - 1))
                        for offset, count in V.vectors(length):
                            weights[V.div(offset, lanes), j] = V.load(fn[logit, start + offset], count)
                    for half in T.serial(V.ceil_div(own, 2)):
                        t = V.keep(first + 2 * half)
                        other = V.keep(T.min(t + 1, tokens - 1))
                        tile(x, (t, other), start, length, weights, sums, 2 * half, group * group_size, t + 2)
                        if group == 0:
                            squares[0] = sums[2 * half, per_pass]
                            squares[1] = sums[2 * half + 1, per_pass]
                            for offset, count in V.vectors(length):
                                a, b = V.load(x[t, start + offset], count), V.load(x[other, start + offset], count)
                                squares[0] = V.fma(a, a, squares[0])
                                squares[1] = V.fma(b, b, squares[1])
                            sums[2 * half, per_pass] = squares[0]
                            sums[2 * half + 1, per_pass] = squares[1]
                for token in T.serial(own):
                    sqrsum[first + token] = V.total(sums[token, per_pass])
                    for j in T.serial(T.min(per_pass, logits - turn * per_pass)):
                        out_mul[first + token, turn * per_pass + j] = V.total(sums[token, j])

    return project_forward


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
            T.clear(grads)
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
