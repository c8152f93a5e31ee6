"""The rotary embedding's kernel. A task is one token, whose row of the table is put into vectors once for all heads."""

from typing import NamedTuple

import torch

from cann_ops_tilelang.attention.rotation import WIDEST_HEAD, Pairs, Rotation
from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call

_PREFETCH_BYTES = 4096


class _Token(NamedTuple):
    x: V.Buffer
    out: V.Buffer
    b: V.Expr
    t: V.Expr
    width: V.Expr
    """The columns that are rotated."""
    columns: V.Expr
    tokens_ahead: V.Expr
    heads_ahead: V.Expr
    bypasses_cache: V.Expr

    def load(self, head: V.Expr, d: V.Expr, count: V.Expr) -> V.Expr:
        return V.keep(V.load(self.x[self.b, self.t, head, d], count))

    def store(self, head: V.Expr, d: V.Expr, values: V.Expr, count: V.Expr) -> V.Expr:
        return V.store(self.out[self.b, self.t, head, d], values, count, self.bypasses_cache)

    def prefetch(self, head: V.Expr, d: V.Expr) -> V.Expr:
        return V.prefetch(self.x[self.b, self.t + self.tokens_ahead, head + self.heads_ahead, d])


def forward(call: Call, *, pairs: Pairs, rotation: Rotation) -> None:
    table, offset = rotation.cos_sin_cache, rotation.offset
    kernel = rotate(pairs[0][0].dtype, rotation.index_dtype)
    for x, out in pairs:
        (batch, tokens, heads, size), columns = x.shape, rotation.columns(x, out)
        runs = table.shape[1] // (2 if rotation.is_neox else 1), size, *out.stride()[:3]
        bypasses_cache = x is not out and all(cpu.should_stream(out, run * x.itemsize) for run in runs)
        # Where a token's heads run on into the next token's, so may the prefetches.
        lead = -(-_PREFETCH_BYTES // (columns * x.itemsize))
        ahead = (0, lead) if x.stride(1) == heads * x.stride(2) else (-(-lead // heads), 0)
        options = offset, rotation.is_neox, rotation.sign, columns, *ahead, bypasses_cache
        kernel(batch * tokens, 2 * x.nbytes, x, out, table, rotation.batched_positions, *options)


@cpu.kernel
def rotate(dtype: torch.dtype, index_dtype: torch.dtype | None) -> V.PrimFunc:
    batch, tokens, *_ = shape = V.sizes("batch", "tokens", "heads", "size")
    rows, width = V.sizes("rows", "width")
    x_strides, out_strides = ((*V.sizes(*(f"{name}_{axis}" for axis in "bth")), 1) for name in ("x", "out"))
    index = "int32" if index_dtype == torch.int32 else "int64"

    @T.prim_func
    def rotate(
        task: T.int64,
        x: T.StridedTensor(shape, x_strides, V.storage(dtype)),
        out: T.StridedTensor(shape, out_strides, V.storage(dtype)),
        cos_sin_cache: T.Tensor((rows, width), "float32"),
        positions: T.StridedTensor((batch, tokens), V.sizes("positions_b", "positions_t"), index),
        offset: T.int64,
        is_neox: T.int64,
        sign: T.float32,
        columns: T.int64,
        tokens_ahead: T.int64,
        heads_ahead: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            b = V.keep(V.div(task, tokens))
            t = V.keep(task - b * tokens)
            row = V.keep(offset + (t if index_dtype is None else T.cast(positions[b, t], "int64")))
            token = _Token(x, out, b, t, width, columns, tokens_ahead, heads_ahead, bypasses_cache)
            factors = T.alloc_local((WIDEST_HEAD // V.lanes(), 2), V.FLOATS)
            if is_neox != 0:
                _rotate_halves(token, cos_sin_cache, row, sign, factors)
            else:
                _rotate_neighbours(token, cos_sin_cache, row, sign, factors)

    return rotate


@T.macro
def _rotate_halves(token: _Token, table: V.Buffer, row: V.Expr, sign: V.Expr, factors: V.Buffer) -> None:
    half = V.keep(V.div(token.width, 2))
    for d, count in V.vectors(half):
        factors[V.div(d, V.lanes()), 0] = V.load(table[row, d], count)
        factors[V.div(d, V.lanes()), 1] = V.load(table[row, half + d], count) * V.splat(sign)
    for head in T.serial(token.x.shape[2]):
        for d, count in V.vectors(half):
            token.prefetch(head, 2 * d)
            token.prefetch(head, 2 * d + V.lanes())
            a, b = token.load(head, d, count), token.load(head, half + d, count)
            cosine, sine = factors[V.div(d, V.lanes()), 0], factors[V.div(d, V.lanes()), 1]
            token.store(head, d, a * cosine - b * sine, count)
            token.store(head, half + d, V.fma(a, sine, b * cosine), count)
        _copy_rest(token, head)


@T.macro
def _rotate_neighbours(token: _Token, table: V.Buffer, row: V.Expr, sign: V.Expr, factors: V.Buffer) -> None:
    """A vector holds each a in an even lane and its b in the next, so it is `a * (c, s) + b * (-s, c)`."""
    half, woven = V.keep(V.div(token.width, 2)), T.alloc_local((WIDEST_HEAD,), "float32")
    for i in T.serial(half):
        woven[2 * i] = table[row, i]
        woven[2 * i + 1] = table[row, half + i] * sign
    for d, count in V.vectors(token.width):
        of_a = V.keep(V.load(woven[d], count))
        factors[V.div(d, V.lanes()), 0] = of_a
        factors[V.div(d, V.lanes()), 1] = V.side_by_side(of_a * V.splat(-1.0), V.side_by_side(of_a, of_a, 0), 1)
    for head in T.serial(token.x.shape[2]):
        for d, count in V.vectors(token.width):
            token.prefetch(head, d)
            both = token.load(head, d, count)
            from_b = V.side_by_side(both, both, 1) * factors[V.div(d, V.lanes()), 1]
            token.store(head, d, V.fma(V.side_by_side(both, both, 0), factors[V.div(d, V.lanes()), 0], from_b), count)
        _copy_rest(token, head)


@T.macro
def _copy_rest(token: _Token, head: V.Expr) -> None:
    place = token.b, token.t, head, token.width
    if token.columns > token.width:
        V.copy_run(token.out[place], token.x[place], token.columns - token.width, token.bypasses_cache)
