"""The forward of sparse attention. Its softmax runs along the chunks, so the sums are in UB."""

from functools import partial

from torch import Tensor

from cann_ops_tilelang.attention.ascend import chunks
from cann_ops_tilelang.attention.ascend import heads as rows_of
from cann_ops_tilelang.attention.ascend.chunks import CHUNK, Core, Shape
from cann_ops_tilelang.attention.ascend.heads import of_head, set_of_head
from cann_ops_tilelang.attention.operands import Operands
from cann_ops_tilelang.attention.tiled import sparse_attention as tiled
from cann_ops_tilelang.attention.tiled.padding import COLUMNS
from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, operands: Operands, out: Tensor, lse: Tensor) -> None:
    shape = chunks.shape_of(out, layers=1)
    kernel = partial(attend(shape), call.zeros((1, shape.width), out.dtype))
    tiled.forward(call, shape.tiling(call), kernel, operands, out, lse)


@ascend.kernel
@ascend.without_pto  # its code generator loses the array of `chunks.task`
def attend(shape: Shape) -> A.PrimFunc:
    queries, heads, rows, slots = map(T.dynamic, ("queries", "heads", "rows", "slots"))
    element, width, half = A.element(shape.dtype), shape.width, shape.half

    @T.prim_func
    def attend(
        blank: T.Tensor((1, width), element),
        q: T.Tensor((queries, heads, width), element),
        kv: T.Tensor((rows, width), element),
        fetches: T.Tensor((queries, slots), "int32"),
        counts: T.Tensor((queries,), "int32"),
        sinks: T.Tensor((heads,), "float32"),
        angles: T.Tensor((queries, width), "float32"),
        real_heads: T.int32,
        size: T.int32,
        scale: T.float32,
        norm_eps: T.float32,
        run: T.int32,
        out: T.Tensor((queries, heads, width), element),
        lse: T.Tensor((queries, heads), "float32"),
    ) -> None:
        with T.MixedKernel(chunks.tasks(shape, q, run)) as (number, side):
            core = chunks.allocate(shape, kv, blank, fetches)
            strip_l0, sums_ub = T.alloc_l0c((shape.heads, COLUMNS), "float32"), T.alloc_shared((half, width), "float32")
            totals_ub = T.alloc_shared((half, CHUNK), "float32")
            sinks_ub, factors_ub, peaks_ub, decays_ub, lse_ub = rows_of.alloc_numbers(5)
            T.annotate_buffer_versions(dict.fromkeys((strip_l0, decays_ub), 2))
            T.annotate_buffer_versions(dict.fromkeys((sums_ub, totals_ub, factors_ub, peaks_ub, lse_ub), 1))
            group, first, length, most = chunks.task(shape, q, counts, run, number)
            top = group + side * half
            T.copy(sinks[top : top + half], sinks_ub[:half])
            for i in T.serial(length):
                query = first + i
                chunks.start(core, query, most, angles)
                T.copy(q[query, top : top + half, :], core.rows_ub)
                with T.SimdVF():
                    rows_of.rotate(core.rows_ub, core.rows_ub, core.angles_ub, factors_ub)
                    factors = rows_of.norm_factors(factors_ub, real_heads - top, size, norm_eps)
                    S.vsts(factors_ub[0], S.vmuls(factors, scale))
                    S.vsts(peaks_ub[0], S.vld(sinks_ub[0]))
                    for head in T.serial(half):
                        S.vsts(totals_ub[head, 0], S.vdup(1 / CHUNK, "float32"))  # the sink's weight
                        for column in T.serial(0, width, A.LANES):
                            S.vsts(sums_ub[head, column], S.vdup(0.0, "float32"))
                T.dual_copy(core.rows_ub, core.held_l1)

                for chunk in chunks.walk(core, most):
                    chunks.score(core, query, chunk)
                    _weigh(core, factors_ub, peaks_ub, totals_ub, decays_ub)
                    with chunks.second_product(core):
                        _add(core, chunk, decays_ub, strip_l0, sums_ub)

                with T.SimdVF():
                    for head in T.serial(half):
                        total = S.vdupv(S.vcadd(S.vld(totals_ub[head, 0])))
                        set_of_head(lse_ub[head], S.vadd(of_head(peaks_ub[head]), S.vln(total)))
                        reciprocal = A.both(A.divide(S.vdup(1.0, "float32"), total))
                        for column in A.steps(width):
                            turned = rows_of.rotated(A.load(sums_ub[head, column]), core.angles_ub[column], -1.0)
                            A.store(core.rows_ub[head, column], A.product(turned, reciprocal))
                T.copy(core.rows_ub, out[query, top : top + half, :])
                T.copy(lse_ub[:half], lse[query, top : top + half])

    return attend


@T.macro
def _weigh(core: Core, factors_ub: A.Buffer, peaks_ub: A.Buffer, totals_ub: A.Buffer, decays_ub: A.Buffer) -> None:
    """Weigh a chunk against each head's new peak, and find by what factor the earlier ones shrink."""
    with T.SimdVF():
        used, lowest = chunks.used(core), S.vdup(float("-inf"), "float32")
        for head in T.serial(core.shape.half):
            scores = S.vsel(S.vmul(S.vld(core.scores_ub[head, 0]), of_head(factors_ub[head])), lowest, used)
            earlier = of_head(peaks_ub[head])
            peak = S.vmax(earlier, S.vdupv(S.vcmax(scores)))
            weights, decay = S.vexpdif(scores, peak), S.vexpdif(earlier, peak)
            chunks.set_weights(core.weights_ub[head, 0], weights)
            S.vsts(totals_ub[head, 0], S.vadd(S.vmul(S.vld(totals_ub[head, 0]), decay), weights))
            set_of_head(peaks_ub[head], peak)
            set_of_head(decays_ub[head], decay)
    T.dual_copy(core.weights_ub, core.weights_l1)


@T.macro
def _add(core: Core, chunk: A.Expr, decays_ub: A.Buffer, strip_l0: A.Buffer, sums_ub: A.Buffer) -> None:
    """Shrink the sums to match the new peaks, and add the chunk's keys under their weights."""
    T.copy(core.weights_l1, core.weights_l0)
    for strip in T.Pipelined(core.shape.strips, num_stages=2):
        chunks.add_weighted(core, chunk, strip, strip_l0, True)
        T.dual_copy(strip_l0, core.strip_ub)
        with T.SimdVF():
            for head in T.serial(core.shape.half):
                decay, sums = of_head(decays_ub[head]), S.alloc_var("float32")
                for part in (0, A.LANES):
                    sums = S.vld(core.strip_ub[head, part])
                    S.vmula(sums, S.vld(sums_ub[head, strip * COLUMNS + part]), decay)
                    S.vsts(sums_ub[head, strip * COLUMNS + part], sums)
