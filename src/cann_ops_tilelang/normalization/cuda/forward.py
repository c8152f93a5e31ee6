"""The norms' forward. A block takes one row. Every block reads the weight and the bias, which stay in the caches."""

from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.cuda import fusing, launching, matrices
from cann_ops_tilelang.codec.fusion import CUDA_PACK, Fusion
from cann_ops_tilelang.normalization.cuda import rows
from cann_ops_tilelang.normalization.operands import Formula, Inputs
from cann_ops_tilelang.runtime import Call

_THREAD_VALUES = 32


def forward(
    call: Call,
    *,
    inputs: Inputs,
    formula: Formula,
    out: Tensor | None,
    residual_out: Tensor | None,
    rstd: Tensor,
    fusion: Fusion | None,
) -> None:
    x, hidden = inputs.x, inputs.x.shape[1]
    shape = rows.shape_of(hidden, _THREAD_VALUES, CUDA_PACK if fusion else 0)
    written = [None if each is None else launching.in_packs(each, shape.pack) for each in (out, residual_out)]
    given = [(each, (x if each is None else each).dtype) for each in (*inputs, *written)]
    flags = formula.x_scale is not None, not formula.is_rms_norm, formula.down_cast_before_norm
    scalars = formula.eps, formula.out_scale, formula.x_scale or 0.0, *map(int, flags), hidden // shape.pack
    kernel_for = partial(norm_forward, x.dtype, given[3][1], given[5][1], shape)
    fusing.launch(kernel_for, (rstd, *scalars, *rows.arguments(call, shape.pack, *given)), fusion)
    for result, own in zip((out, residual_out), written, strict=True):
        if result is not None and own is not None:
            cuda.copy_back(result, own)


@T.macro
def _round(values: C.Buffer, dtype: torch.dtype) -> None:
    if dtype == torch.bfloat16:
        narrow = T.alloc_local(values.shape, "bfloat16")
        C.move(narrow[0], values[0], values.shape[0])
        C.move(values[0], narrow[0], values.shape[0])


@T.macro
def _add(values: C.Buffer, source: matrices.Source, chunk: C.Expr) -> None:
    terms = matrices.values(source, chunk, chunk)
    for i in T.unroll(values.shape[0]):
        values[i] += terms[i]


@cuda.kernel
def norm_forward(
    dtype: torch.dtype, weight_dtype: torch.dtype, out_dtype: torch.dtype, shape: rows.Shape, cast: fusing.Cast | None
) -> C.PrimFunc:
    pack, chunks = shape.pack, shape.chunks

    @T.prim_func
    def norm_forward(
        rstd: T.Tensor(C.sizes("tokens"), "float32"),
        eps: T.float32,
        out_scale: T.float32,
        x_scale: T.float32,
        is_scaled: T.int32,
        centres: T.int32,
        rounds: T.int32,
        width: T.int64,
    ) -> None:
        x, x2, residual = [matrices.parameters(name, dtype) for name in ("x", "x2", "residual")]
        weight, bias = matrices.parameters("weight", weight_dtype), matrices.parameters("bias", dtype)
        out, residual_out = matrices.parameters("out", out_dtype), matrices.parameters("residual_out", dtype)
        target, packs = fusing.parameters(cast), matrices.Packs(pack, True, width)
        with T.Kernel(C.blocks(rstd.shape[0], 1), threads=shape.threads) as block:
            t, size = C.wide(block), T.cast(width * pack, "float32")
            terms = [matrices.open_source(each, packs, chunks) for each in (x, x2, residual)]
            factors, offsets = matrices.open_source(weight, packs, 1), matrices.open_source(bias, packs, 1)
            row, own, sums = T.alloc_local((chunks, pack), "float32"), C.floats(1), C.alloc_sums(2, shape.threads)
            for term in terms:
                rows.fetch(term, shape, t)
            for chunk in T.unroll(chunks):
                values = matrices.values(terms[0], chunk, chunk)
                if rows.is_given(x2):
                    _add(values, terms[1], chunk)
                    _round(values, dtype)
                if is_scaled != 0:
                    for i in T.unroll(pack):
                        values[i] *= x_scale
                    _round(values, dtype)
                if rows.is_given(residual):
                    _add(values, terms[2], chunk)
                    if rows.is_given(residual_out) and shape.place(chunk) < width:
                        matrices.write(residual_out, packs, t, shape.place(chunk), values)
                    if rounds != 0:
                        _round(values, dtype)
                C.move(row[chunk, 0], values[0], pack)

            if centres != 0:
                own[0] = 0
                for chunk in T.unroll(chunks):
                    for i in T.unroll(pack):
                        own[0] += row[chunk, i]
                C.share_sums(own, sums, 1)
                mean = C.keep(C.total(sums, 1) / size)
                for chunk in T.unroll(chunks):
                    for i in T.unroll(pack):
                        row[chunk, i] = T.Select(shape.place(chunk) < width, row[chunk, i] - mean, 0.0)
            own[0] = 0
            for chunk in T.unroll(chunks):
                for i in T.unroll(pack):
                    own[0] = C.fma(row[chunk, i], row[chunk, i], own[0])
            C.share_sums(own, sums, 0)
            factor = C.keep(C.rstd(C.total(sums, 0), size, eps))
            if C.thread() == 0:
                rstd[t] = factor

            y = C.floats(pack)
            for chunk in T.unroll(chunks):
                place = shape.place(chunk)
                if place < width:
                    T.fill(factors.entries, 1)
                    if rows.is_given(weight):
                        matrices.fetch(factors, 0, 0, place)
                    weights = matrices.values(factors, 0, 0)
                    for i in T.unroll(pack):
                        y[i] = row[chunk, i] * factor * (weights[i] * out_scale)
                    if rows.is_given(bias):
                        matrices.fetch(offsets, 0, 0, place)
                        _add(y, offsets, 0)
                    if rows.is_given(out):
                        matrices.write(out, packs, t, place, y)
                if cast is not None:
                    _round(y, dtype)
                    fusing.quantize(target, t, place, y, place < width)

    return norm_forward
