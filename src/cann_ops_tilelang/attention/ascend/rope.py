"""The rotary embedding's kernel. A task is `group` heads of `run` tokens, each head in a row of UB.

A column's partner and its factors are gathered, so one kernel serves both pairings and any R.
"""

import torch

from cann_ops_tilelang.attention.rotation import Pairs, Rotation
from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.runtime import Call

_TILE_BYTES = 32 << 10  # of each of the three buffers
_STAGES = 2


def forward(call: Call, *, pairs: Pairs, rotation: Rotation) -> None:
    table, positions = rotation.cos_sin_cache.contiguous(), rotation.batched_positions
    positions = positions if positions is None else positions.contiguous()
    # The key's launch reads the table's rows again, as does each group of heads. They are small beside the heads.
    for x, out in pairs:
        (batch, tokens, heads, _), columns = x.shape, rotation.columns(x, out)
        pitch = -(-columns // A.STEP) * A.STEP
        rows = _TILE_BYTES // (pitch * x.itemsize)
        group = min(heads, rows)
        run = min(rows // group, _TILE_BYTES // (4 * pitch), -(-batch * tokens // call.cores))
        cores = min(call.cores, batch * -(-tokens // run) * -(-heads // group))
        options = rotation.offset, int(rotation.is_neox), rotation.sign, columns, run, group, cores
        rotate(x.dtype, rotation.index_dtype, pitch)(x, out, table, positions, *options)


@ascend.kernel
def rotate(dtype: torch.dtype, index_dtype: torch.dtype | None, pitch: int) -> A.PrimFunc:
    batch, tokens, heads, _ = shape = [T.dynamic(name) for name in ("batch", "tokens", "heads", "size")]
    rows, width, element = T.dynamic("rows"), T.dynamic("width"), A.element(dtype)
    x_strides, out_strides = ([*(T.dynamic(f"{name}_{axis}") for axis in "bth"), 1] for name in ("x", "out"))

    @T.prim_func
    def rotate(
        x: T.StridedTensor(shape, x_strides, element),
        out: T.StridedTensor(shape, out_strides, element),
        cos_sin_cache: T.Tensor((rows, width), "float32"),
        positions: T.Tensor((batch, tokens), A.element(index_dtype or torch.int32)),
        offset: T.int32,
        is_neox: T.int32,
        sign: T.float32,
        columns: T.int32,
        run: T.int32,
        group: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(columns <= pitch)
            T.assume(width <= pitch)
            x_ub = T.alloc_shared((_TILE_BYTES // (pitch * dtype.itemsize), pitch), element)
            out_ub = T.alloc_shared(x_ub.shape, element)
            table_ub = T.alloc_shared((_TILE_BYTES // (4 * pitch), pitch), "float32")
            T.annotate_buffer_versions(dict.fromkeys((x_ub, out_ub, table_ub), _STAGES))
            runs, groups = A.computed_once(T.ceildiv(tokens, run)), A.computed_once(T.ceildiv(heads, group))

            for task in T.Persistent([batch * runs * groups], cores, core, group_size=1, num_stages=_STAGES):
                b = T.truncdiv(task, runs * groups)
                first, h = T.truncmod(T.truncdiv(task, groups), runs) * run, T.truncmod(task, groups) * group
                count, height = T.min(run, tokens - first), T.min(group, heads - h)
                for i in T.serial(count):
                    position = T.cast(first + i if index_dtype is None else positions[b, first + i], "int64")
                    row = T.cast(T.max(T.min(position, T.cast(rows, "int64") - 1 - offset), -offset) + offset, "int32")
                    T.copy(cos_sin_cache[row, :], table_ub[i, :width])
                    T.copy(
                        x[b, first + i, h : h + height, :columns],
                        x_ub[i * group : i * group + height, :columns],
                        l2_cache_ctrl=A.READ_ONCE,
                    )
                with T.SimdVF():
                    for d in T.serial(0, columns, A.LANES):
                        is_rotated, pair, partner, signs = _places(d, width, is_neox, sign)
                        for i in T.serial(count):
                            cosine = _gather(table_ub, i, pair, is_rotated)
                            sine = S.vmul(_gather(table_ub, i, S.vadds(pair, width // 2), is_rotated), signs)
                            for k in T.serial(i * group, i * group + height):
                                _rotate_row(x_ub, out_ub, k, d, cosine, sine, partner, is_rotated)
                for i in T.serial(count):
                    T.assume_no_conflict(out)
                    T.copy(
                        out_ub[i * group : i * group + height, :columns], out[b, first + i, h : h + height, :columns]
                    )

    return rotate


@T.macro
def _places(d: A.Expr, width: A.Expr, is_neox: A.Expr, sign: A.Expr) -> tuple[A.Expr, A.Expr, A.Expr, A.Expr]:
    """For the columns from `d`: which are rotated, their pairs' numbers, their partners, and their sines' signs."""
    column, gap = S.vci(d, "int32"), 1 + is_neox * (width // 2 - 1)
    is_beyond = S.vcmps(column, width - is_neox * gap, op="ge")
    is_b = S.vsel(S.vdup(1, "int32"), S.vand(column, S.vdup(1 - is_neox, "int32")), is_beyond)
    side = S.vadds(S.vadd(is_b, is_b), -1)
    pair = S.vshrs(S.vsub(column, S.vmuls(is_b, gap)), 1 - is_neox)
    partner, signs = S.vsub(column, S.vmuls(side, gap)), S.vmuls(S.vcvt(side, "float32"), sign)
    is_rotated = S.vcmps(column, width, op="lt")
    return is_rotated, pair, partner, signs


@T.macro
def _gather(rows: A.Buffer, row: A.Expr, columns: A.Expr, mask: A.Expr) -> A.Expr:
    values = S.vgather2(
        T.access_ptr(rows[row, 0], "r", extent=rows.shape[1]), T.reinterpret(columns, "uint32x64"), mask
    )
    return values


@T.macro
def _rotate_row(
    x_ub: A.Buffer,
    out_ub: A.Buffer,
    k: A.Expr,
    d: A.Expr,
    cosine: A.Expr,
    sine: A.Expr,
    partner: A.Expr,
    is_rotated: A.Expr,
) -> None:
    other, result = _gather(x_ub, k, partner, is_rotated), S.alloc_var("float32")
    if x_ub.dtype == "float32":
        own = S.vld(x_ub[k, d])
        result = S.vmul(other, sine)
        S.vmula(result, own, cosine)
        S.vsts(out_ub[k, d], S.vsel(result, own, is_rotated))
    else:
        own = S.vld(x_ub[k, d], "UNPK_B16")
        result = S.vmul(S.vcvt(other, "float32"), sine)
        S.vmula(result, S.vcvt(own, "float32"), cosine)
        rounded = T.reinterpret(S.vcvt(result, "bfloat16", sat=False), "uint32x64")
        chosen = S.vsel(rounded, T.reinterpret(own, "uint32x64"), is_rotated)
        S.vsts(out_ub[k, d], T.reinterpret(chosen, "bfloat16x128"), dist="PK_B32")
