"""The kernels of the backward of sparse attention, which `tiled/sparse_attention.py` describes.

The work by query is two kernels here. The first needs no keys, and would keep the Cube waiting. In `weights` and
`factors`, each vector core's heads have one layer after the other.
"""

import math
from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.attention.ascend import chunks
from cann_ops_tilelang.attention.ascend import heads as rows_of
from cann_ops_tilelang.attention.ascend.chunks import CHUNK, Core, Shape
from cann_ops_tilelang.attention.ascend.heads import of_head
from cann_ops_tilelang.attention.operands import Gradients, Operands
from cann_ops_tilelang.attention.tiled import sparse_attention as tiled
from cann_ops_tilelang.attention.tiled.padding import COLUMNS
from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.runtime import Call

_RSTD, _MEAN, _LSE, _IS_NORMED = range(4)  # a head's numbers
_PANEL = 2 * CHUNK  # the slots that `by_slot` takes at a time
_TERMS = 16  # that `by_row` adds at a time


def backward(call: Call, *, operands: Operands, grad_out: Tensor, out: Tensor, lse: Tensor, grads: Gradients) -> None:
    shape = chunks.shape_of(out, layers=2)
    tiling, blank = shape.tiling(call), call.zeros((1, shape.width), out.dtype)

    def launch_by_query(inputs: tiled.Inputs, slab: tiled.Slab) -> None:
        q, kv, fetches, counts, sinks, angles, real_heads, size, scale, norm_eps, run = inputs
        numbers = call.empty((len(q), 4, q.shape[1]), torch.float32)
        given = q, slab.grad_out, slab.out, slab.lse, counts, sinks, angles, real_heads, size, norm_eps
        by_head(shape.dtype, shape.width, shape.half)(call.cores, *given, slab.factors, numbers, slab.pulls)
        taken = q, kv, fetches, counts, angles, slab.factors, numbers, size, scale, run
        by_query(shape)(blank, *taken, slab.weights, slab.grad_q)

    kernels = (
        launch_by_query,
        partial(by_slot(out.dtype, shape.width), tiling.cores),
        partial(by_row(out.dtype, shape.width), call.cores),
    )
    tiled.backward(call, tiling, kernels, operands, (grad_out, out, lse), grads)


@ascend.kernel
def by_head(dtype: torch.dtype, width: int, half: int) -> A.PrimFunc:
    """A task is the heads of one query that a vector core will have."""
    queries, heads, both = map(T.dynamic, ("queries", "heads", "both"))
    element, parts = A.element(dtype), heads // half

    @T.prim_func
    def by_head(
        cores: T.int32,
        q: T.Tensor((queries, heads, width), element),
        grad_out: T.Tensor((queries, heads, width), element),
        out: T.Tensor((queries, heads, width), element),
        lse: T.Tensor((queries, heads), "float32"),
        counts: T.Tensor((queries,), "int32"),
        sinks: T.Tensor((heads,), "float32"),
        angles: T.Tensor((queries, width), "float32"),
        real_heads: T.int32,
        size: T.int32,
        norm_eps: T.float32,
        factors: T.Tensor((queries, both, width), element),
        numbers: T.Tensor((queries, 4, heads), "float32"),
        pulls: T.Tensor((queries, heads), "float32"),
    ) -> None:
        with T.Kernel(T.min(cores, queries * parts)) as core:
            q_ub, grad_ub, out_ub = (T.alloc_shared((half, width), element) for _ in range(3))
            angles_ub, numbers_ub = T.alloc_shared((width,), "float32"), T.alloc_shared((4, A.LANES), "float32")
            sinks_ub, lse_ub, squares_ub, means_ub, pulls_ub = rows_of.alloc_numbers(5)
            T.annotate_buffer_versions(dict.fromkeys((q_ub, grad_ub, out_ub), 2))
            for task in T.Persistent([queries * parts], cores, core, group_size=1, num_stages=2):
                T.assume_no_conflict(factors)
                T.assume_no_conflict(numbers)
                T.assume_no_conflict(pulls)
                query, top = T.truncdiv(task, parts), T.truncmod(task, parts) * half
                count = counts[query]
                with T.Task():
                    T.copy(angles[query, :], angles_ub)
                    T.copy(q[query, top : top + half, :], q_ub)
                    T.copy(grad_out[query, top : top + half, :], grad_ub)
                    T.copy(out[query, top : top + half, :], out_ub)
                    T.copy(lse[query, top : top + half], lse_ub[:half])
                    T.copy(sinks[top : top + half], sinks_ub[:half])
                with T.SimdVF():
                    rows_of.rotate(q_ub, q_ub, angles_ub, squares_ub)
                    rows_of.rotate(grad_ub, out_ub, angles_ub, means_ub)  # of the weights' gradients, under the weights
                    means, logs, has_slots = (
                        S.vld(means_ub[0]),
                        S.vld(lse_ub[0]),
                        S.vcmps(S.vdup(count, "int32"), 0, op="gt"),
                    )
                    share = S.vexp(S.vmins(S.vsub(S.vld(sinks_ub[0]), logs), 0.0))
                    S.vsts(pulls_ub[0], S.vmul(S.vneg(share), means, has_slots))
                    is_normed = S.vcmps(S.vdup(norm_eps, "float32"), 0.0, has_slots, op="ge")
                    S.vsts(numbers_ub[_RSTD, 0], rows_of.norm_factors(squares_ub, real_heads - top, size, norm_eps))
                    S.vsts(numbers_ub[_MEAN, 0], means)
                    S.vsts(numbers_ub[_LSE, 0], logs)
                    S.vsts(numbers_ub[_IS_NORMED, 0], S.vdup(1.0, "float32", is_normed))
                with T.Task():
                    T.copy(q_ub, factors[query, 2 * top : 2 * top + half, :])
                    T.copy(grad_ub, factors[query, 2 * top + half : 2 * top + 2 * half, :])
                    T.copy(numbers_ub[:, :half], numbers[query, :, top : top + half])
                    T.copy(pulls_ub[:half], pulls[query, top : top + half])

    return by_head


@ascend.kernel
@ascend.without_pto  # as in the forward
def by_query(shape: Shape) -> A.PrimFunc:
    """The gradient of `q` stays in L0C until the last chunk."""
    queries, heads, both, rows, slots = map(T.dynamic, ("queries", "heads", "both", "rows", "slots"))
    element, width, half = A.element(shape.dtype), shape.width, shape.half

    @T.prim_func
    def by_query(
        blank: T.Tensor((1, width), element),
        q: T.Tensor((queries, heads, width), element),
        kv: T.Tensor((rows, width), element),
        fetches: T.Tensor((queries, slots), "int32"),
        counts: T.Tensor((queries,), "int32"),
        angles: T.Tensor((queries, width), "float32"),
        factors: T.Tensor((queries, both, width), element),
        numbers: T.Tensor((queries, 4, heads), "float32"),
        size: T.int32,
        scale: T.float32,
        run: T.int32,
        weights: T.Tensor((queries, both, slots), element),
        grad_q: T.Tensor((queries, heads, width), element),
    ) -> None:
        with T.MixedKernel(chunks.tasks(shape, q, run)) as (number, side):
            core = chunks.allocate(shape, kv, blank, fetches)
            sums_l0 = T.alloc_l0c((shape.strips, shape.heads, COLUMNS), "float32")
            numbers_ub, along_ub = T.alloc_shared((4, A.LANES), "float32"), T.alloc_shared((half, CHUNK), "float32")
            both_ub = T.alloc_shared((2 * half, CHUNK), element)
            T.annotate_buffer_versions({**dict.fromkeys((sums_l0, numbers_ub, along_ub), 1), both_ub: 2})
            group, first, length, most = chunks.task(shape, q, counts, run, number)
            top = group + side * half
            for i in T.serial(length):
                T.assume_no_conflict(weights)
                query = first + i
                chunks.start(core, query, most, angles)
                T.copy(factors[query, 2 * group : 2 * (group + shape.heads), :], core.held_l1)
                with T.Task():
                    T.copy(numbers[query, :, top : top + half], numbers_ub[:, :half])
                    T.copy(q[query, top : top + half, :], core.rows_ub)
                with T.SimdVF():
                    for head in T.serial(half):
                        S.vsts(along_ub[head, 0], S.vdup(0.0, "float32"))

                for chunk in chunks.walk(core, most):
                    chunks.score(core, query, chunk)
                    _weigh(core, scale, numbers_ub, along_ub, both_ub)
                    T.copy(both_ub, weights[query, 2 * top : 2 * (top + half), chunk * CHUNK : (chunk + 1) * CHUNK])
                    with chunks.second_product(core):
                        T.copy(core.weights_l1, core.weights_l0)
                        for strip in T.Pipelined(shape.strips, num_stages=2):
                            chunks.add_weighted(core, chunk, strip, sums_l0[strip, :, :], chunk == 0)

                for strip in T.Pipelined(shape.strips, num_stages=2):
                    T.dual_copy(sums_l0[strip, :, :], core.strip_ub)
                    _through_rotation_and_norm(core, strip * COLUMNS, size, numbers_ub, along_ub)
                T.copy(core.rows_ub, grad_q[query, top : top + half, :])

    return by_query


@T.macro
def _weigh(core: Core, scale: A.Expr, numbers_ub: A.Buffer, along_ub: A.Buffer, both_ub: A.Buffer) -> None:
    """Find a chunk's scores' gradients and its weights. `along_ub` adds up to a head's product with its gradient."""
    half = core.shape.half
    with T.SimdVF():
        used = chunks.used(core)
        for head in T.serial(half):
            products, factor = S.vld(core.scores_ub[head, 0]), S.vmuls(of_head(numbers_ub[_RSTD, head]), scale)
            shares = S.vexpdif(S.vmul(products, factor), of_head(numbers_ub[_LSE, head]), used)
            above_mean = S.vsub(S.vld(core.scores_ub[half + head, 0]), of_head(numbers_ub[_MEAN, head]))
            grads = S.vmul(S.vmul(shares, above_mean), factor, used)
            S.vsts(along_ub[head, 0], S.vadd(S.vld(along_ub[head, 0]), S.vmul(grads, products)))
            chunks.set_weights(core.weights_ub[head, 0], grads)
            chunks.set_weights(both_ub[head, 0], grads)
            chunks.set_weights(both_ub[half + head, 0], shares)
    T.dual_copy(core.weights_ub, core.weights_l1)


@T.macro
def _through_rotation_and_norm(
    core: Core, left: A.Expr, size: A.Expr, numbers_ub: A.Buffer, along_ub: A.Buffer
) -> None:
    """Replace a strip of `q` with its gradient."""
    with T.SimdVF():
        less_size = S.vcvt(S.vdup(-size, "int32"), "float32")
        for head in T.serial(core.shape.half):
            rstd, along = of_head(numbers_ub[_RSTD, head]), S.vdupv(S.vcadd(S.vld(along_ub[head, 0])))
            pull = A.product(
                A.load(core.rows_ub[head, left]), A.both(A.divide(S.vmul(S.vmul(along, rstd), rstd), less_size))
            )
            grads = rows_of.rotated(A.load(core.strip_ub[head, 0]), core.angles_ub[left], -1.0)
            A.add(grads, A.padded(pull, A.both(S.vcmps(of_head(numbers_ub[_IS_NORMED, head]), 0.0, op="gt"))))
            A.store(core.rows_ub[head, left], grads)


@ascend.kernel
def by_slot(dtype: torch.dtype, width: int) -> A.PrimFunc:
    """The Cube works alone. A task is one query."""
    queries, both, slots = map(T.dynamic, ("queries", "both", "slots"))
    element, depth, span = A.element(dtype), 128 // dtype.itemsize, math.gcd(width, 2 * COLUMNS)

    @T.prim_func
    def by_slot(
        cores: T.int32,
        weights: T.Tensor((queries, both, slots), element),
        factors: T.Tensor((queries, both, width), element),
        counts: T.Tensor((queries,), "int32"),
        terms: T.Tensor((queries, slots, width), element),
    ) -> None:
        with T.Kernel(T.min(cores, queries)) as core:
            T.assume(both % depth == 0)
            weights_l1, factors_l1 = T.alloc_l1((depth, _PANEL), element), T.alloc_l1((depth, span), element)
            weights_l0, factors_l0 = T.alloc_l0a((_PANEL, depth), element), T.alloc_l0b((span, depth), element)
            terms_l0 = T.alloc_l0c((_PANEL, span), "float32")
            T.annotate_buffer_versions(dict.fromkeys((weights_l1, factors_l1, weights_l0, factors_l0, terms_l0), 2))
            for query in T.Persistent([queries], cores, core, group_size=1):
                T.assume_no_conflict(terms)
                tiles = T.ceildiv(counts[query] * CHUNK, _PANEL) * (width // span)
                for tile in T.Pipelined(tiles, num_stages=2, annotations={"multi_buffer_eligible": [terms_l0]}):
                    top, left = tile // (width // span) * _PANEL, tile % (width // span) * span
                    for step in T.Pipelined(both // depth, num_stages=2):
                        T.copy(weights[query, step * depth : (step + 1) * depth, top : top + _PANEL], weights_l1)
                        T.copy(factors[query, step * depth : (step + 1) * depth, left : left + span], factors_l1)
                        T.copy(weights_l1, weights_l0, transpose=True)
                        T.copy(factors_l1, factors_l0, transpose=True)
                        T.gemm(weights_l0, factors_l0, terms_l0, transpose_B=True, clear_accum=step == 0)
                    T.copy(terms_l0, terms[query, top : top + _PANEL, left : left + span])

    return by_slot


@ascend.kernel
def by_row(dtype: torch.dtype, width: int) -> A.PrimFunc:
    """A task is one row."""
    slots, rows, bounds = map(T.dynamic, ("slots", "rows", "bounds"))
    element = A.element(dtype)

    @T.prim_func
    def by_row(
        cores: T.int32,
        terms: T.Tensor((slots, width), element),
        order: T.Tensor((slots,), "int32"),
        starts: T.Tensor((bounds,), "int32"),
        sums: T.Tensor((rows, width), "float32"),
    ) -> None:
        with T.Kernel(T.min(cores, rows)) as core:
            terms_ub, sums_ub = T.alloc_shared((_TERMS, width), element), T.alloc_shared((width,), "float32")
            T.annotate_buffer_versions({terms_ub: 2, sums_ub: 2})
            for row in T.Persistent([rows], cores, core, group_size=1, num_stages=2):
                T.assume_no_conflict(sums, level=0, cross=True)
                start, end = starts[row], starts[row + 1]
                if start < end:
                    T.copy(sums[row, :], sums_ub)
                    for batch in T.Pipelined(T.ceildiv(end - start, _TERMS), num_stages=2):
                        count = T.min(_TERMS, end - start - batch * _TERMS)
                        for i in T.serial(count):
                            T.copy(terms[order[start + batch * _TERMS + i], :], terms_ub[i, :])
                        with T.SimdVF():
                            for column in A.steps(width):
                                total = A.mutable(A.load(sums_ub[column]))
                                for i in T.serial(count):
                                    A.add(total, A.load(terms_ub[i, column]))
                                A.store(sums_ub[column], total)
                    T.copy(sums_ub, sums[row, :])

    return by_row
