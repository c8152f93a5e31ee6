"""One head's row on its way into the products and out of them: loading, the norm and the rotation."""

from dataclasses import dataclass

import torch

from cann_ops_tilelang.attention.cpu import tiles
from cann_ops_tilelang.attention.cpu.tiles import View
from cann_ops_tilelang.attention.operands import WIDEST_HEAD
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.language import T


@dataclass(frozen=True)
class Form:
    """What one query's heads have in common."""

    dtype: torch.dtype
    size: V.Expr
    vectors: V.Expr
    """Of a row that is padded with zeros to whole strips."""
    first_rotated: V.Expr
    """A vector."""
    cosines: V.Buffer
    sines: V.Buffer
    """Negated in the first column of each pair."""
    norm_eps: V.Expr
    """Negative without a norm."""

    @property
    def strips(self) -> V.Expr:
        return V.keep(V.div(self.vectors, len(tiles.offsets())))


# The products keep a vector's columns in whichever order `kv` is read without a shuffle.
def _hold(dtype: torch.dtype, first: V.Expr, values: V.Expr) -> V.Expr:
    return V.store(first, values, V.lanes()) if dtype == torch.float32 else P.store_split(first, values)


def held(dtype: torch.dtype, first: V.Expr) -> V.Expr:
    """Load a vector of a product's result."""
    return V.load(first, V.lanes()) if dtype == torch.float32 else P.load_split(first)


@T.macro
def form_of(dtype: torch.dtype, size: V.Expr, cos_sin: V.Buffer, query: V.Expr, rotated: V.Expr, eps: V.Expr) -> Form:
    """Spread a query's angles over the columns."""
    lanes, half, start = V.lanes(), V.keep(V.div(rotated, 2)), V.keep(size - rotated)
    cosines, sines = T.alloc_local((WIDEST_HEAD,), "float32"), T.alloc_local((WIDEST_HEAD,), "float32")
    vectors = V.keep(V.ceil_div(size, tiles.strip()) * len(tiles.offsets()))
    first = V.keep(T.if_then_else(rotated > 0, V.div(start, lanes), vectors))
    for d in T.serial(first * lanes, vectors * lanes):
        cosines[d] = 1.0
        sines[d] = 0.0
    for pair in T.serial(half):
        for side in (0, 1):
            cosines[start + 2 * pair + side] = cos_sin[query * rotated + pair]
            sines[start + 2 * pair + side] = cos_sin[query * rotated + half + pair] * (2 * side - 1)
    return Form(dtype, size, vectors, first, cosines, sines, eps)


def new_row() -> V.Buffer:
    """Allocate the vectors of one head."""
    return T.alloc_local((WIDEST_HEAD // V.lanes(),), V.FLOATS)


@T.macro
def read(form: Form, row: V.Buffer, tensor: V.Buffer, head: V.Expr) -> None:
    """Fill a row from a tensor like `q`, whose heads are numbered through."""
    lanes = V.lanes()
    for v in T.serial(V.div(form.size, lanes), form.vectors):
        row[v] = V.splat(0.0)
    for d, count in V.vectors(form.size):
        V.prefetch(tensor[(head + 2) * form.size + d])
        row[V.div(d, lanes)] = V.load(tensor[head * form.size + d], count)


@T.macro
def write(form: Form, row: V.Buffer, factor: V.Expr, tensor: V.Buffer, head: V.Expr, streams: V.Expr) -> None:
    """The inverse of `read`, with a factor."""
    for d, count in V.vectors(form.size):
        V.store(tensor[head * form.size + d], row[V.div(d, V.lanes())] * V.splat(factor), count, streams)


@T.macro
def put(form: Form, row: V.Buffer, factor: V.Expr, matrix: View, index: V.Expr) -> None:
    """Make a row an operand of the products."""
    for v in T.serial(form.vectors):
        _hold(form.dtype, matrix.at(index, v * V.lanes()), row[v] * V.splat(factor))


@T.macro
def get(form: Form, row: V.Buffer, matrix: View, index: V.Expr) -> None:
    """Fill a row from a result of the products."""
    for v in T.serial(form.vectors):
        row[v] = held(form.dtype, matrix.at(index, v * V.lanes()))


@T.macro
def clear(form: Form, matrix: View, first: V.Expr, end: V.Expr) -> None:
    """Zero some rows."""
    for index in T.serial(first, end):
        for v in T.serial(form.vectors):
            P.store_split(matrix.at(index, v * V.lanes()), V.splat(0.0))


@T.macro
def rotate(form: Form, row: V.Buffer, sign: float) -> None:
    """Rotate by the query's angles, or with a `sign` of -1 back, which is also the transposed map."""
    lanes = V.lanes()
    for v in T.serial(form.first_rotated, form.vectors):
        values = V.keep(row[v])
        partners = V.side_by_side(V.side_by_side(values, values, 1), values, 0) * V.splat(sign)
        row[v] = V.fma(partners, V.load(form.sines[v * lanes], lanes), values * V.load(form.cosines[v * lanes], lanes))


@T.macro
def dot(form: Form, left: V.Buffer, right: V.Buffer) -> V.Expr:
    """Return the product of two rows."""
    sums = T.alloc_local((1,), V.FLOATS)
    sums[0] = V.splat(0.0)
    for v in T.serial(form.vectors):
        sums[0] = V.fma(left[v], right[v], sums[0])
    return V.keep(V.total(sums[0]))


@T.macro
def norm_factor(form: Form, row: V.Buffer) -> V.Expr:
    """Return what the norm multiplies a row by."""
    factor = T.alloc_local((1,), "float32")
    factor[0] = 1.0
    if form.norm_eps >= 0:
        factor[0] = 1.0 / V.libm("sqrtf", dot(form, row, row) / T.cast(form.size, "float32") + form.norm_eps)
    return V.keep(factor[0])


@T.macro
def prepare_query(form: Form, row: V.Buffer, q: V.Buffer, head: V.Expr, matrix: View, index: V.Expr) -> None:
    """Put one head of `q` into the products, normalized and rotated."""
    read(form, row, q, head)
    factor = norm_factor(form, row)
    rotate(form, row, 1.0)
    put(form, row, factor, matrix, index)
