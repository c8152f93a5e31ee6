"""The rotary embedding's kernel. A thread takes the same columns of a few heads, and so reads its factors once."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang.attention.rotation import Pairs, Rotation
from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.extents import aligned_stretch
from cann_ops_tilelang.runtime import Call

_HEADS = 4  # of a thread


def forward(call: Call, *, pairs: Pairs, rotation: Rotation) -> None:
    table = rotation.cos_sin_cache
    # The key's launch reads the table's rows again. They are small beside the heads.
    for x, out in pairs:
        (source, *x_steps), (target, *out_steps) = _spanned(x), _spanned(out)
        columns = rotation.columns(x, out)
        pack = math.gcd(16 // x.itemsize, table.shape[1] // 2, columns, *x_steps, *out_steps)
        kernel = rotate(x.dtype, rotation.index_dtype, table.shape[1], columns, pack, rotation.is_neox, x is out)
        steps = (step // pack for step in (*x_steps, *out_steps))
        options = *x.shape[:3], *steps, rotation.offset, rotation.sign
        kernel(None if x is out else source, target, table, rotation.batched_positions, *options)


def _spanned(x: Tensor) -> tuple[Tensor, int, int, int, int]:
    """Return a view of the aligned stretch of memory in which a tensor lies, its start there, and its strides."""
    batch, token, head = (x.stride(axis) if x.shape[axis] > 1 else 0 for axis in range(3))
    return *aligned_stretch(x), batch, token, head


@cuda.kernel
def rotate(
    dtype: torch.dtype,
    index_dtype: torch.dtype | None,
    width: int,
    columns: int,
    pack: int,
    is_neox: bool,
    in_place: bool,
) -> C.PrimFunc:
    """Starts and strides count packs. Of a head's slots, the first rotate two packs each, and the others copy one."""
    x_size, out_size, rows, *index_shape = C.sizes("x_size", "out_size", "rows", "index_rows", "index_columns")
    element, rotating = C.element(dtype), width // 2 // pack
    slots = rotating + (columns - width) // pack

    @T.prim_func
    def rotate(
        x: T.Tensor((x_size,), element),
        out: T.Tensor((out_size,), element),
        cos_sin_cache: T.Tensor((rows, width), "float32"),
        positions: T.Tensor(index_shape, C.element(index_dtype or torch.int32)),
        batch: T.int64,
        tokens: T.int64,
        heads: T.int64,
        x_start: T.int64,
        x_b: T.int64,
        x_t: T.int64,
        x_h: T.int64,
        out_start: T.int64,
        out_b: T.int64,
        out_t: T.int64,
        out_h: T.int64,
        offset: T.int64,
        sign: T.float32,
    ) -> None:
        with T.Kernel(C.blocks(batch * tokens * _groups(heads) * slots), threads=C.THREADS) as block:
            groups, slot = C.keep(_groups(heads)), C.keep(C.item(block) % slots)
            token = C.keep(T.truncdiv(C.item(block) // slots, groups))
            head, b = C.keep(C.item(block) // slots - token * groups), C.keep(T.truncdiv(token, tokens))
            t = C.keep(token - b * tokens)
            source = (out if in_place else x, C.keep(x_start + b * x_b + t * x_t), x_h)
            target = (out, C.keep(out_start + b * out_b + t * out_t), out_h)
            held, both = T.alloc_local((_HEADS, 2 * pack), element), C.floats(2 * pack)
            cosines, sines, result = C.floats(pack), C.floats(pack), C.floats(2 * pack)
            places = (slot, rotating + slot) if is_neox else (2 * slot, 2 * slot + 1)
            if b < batch and slot < rotating:
                for k in T.unroll(_HEADS):
                    if head + k * groups < heads:
                        for half in (0, 1):
                            C.move(held[k, half * pack], _at(source, head + k * groups, places[half], pack), pack)
                position = t if index_dtype is None else C.wide(positions[b, t])
                row = C.keep(T.max(T.min(position, rows - 1 - offset), -offset) + offset)
                C.move(cosines[0], cos_sin_cache[row, slot * pack], pack)
                C.move(sines[0], cos_sin_cache[row, width // 2 + slot * pack], pack)
                for k in T.unroll(_HEADS):
                    if head + k * groups < heads:
                        C.move(both[0], held[k, 0], 2 * pack)
                        for i in T.unroll(pack):
                            of_a, of_b = (i, pack + i) if is_neox else (2 * i, 2 * i + 1)
                            result[of_a] = C.fma(both[of_a], cosines[i], both[of_b] * (sines[i] * -sign))
                            result[of_b] = C.fma(both[of_a], sines[i] * sign, both[of_b] * cosines[i])
                        for half in (0, 1):
                            C.move(_at(target, head + k * groups, places[half], pack), result[half * pack], pack)
            if columns > width and b < batch and slot >= rotating:
                for k in T.unroll(_HEADS):
                    if head + k * groups < heads:
                        h = head + k * groups
                        C.move(_at(target, h, rotating + slot, pack), _at(source, h, rotating + slot, pack), pack)

    return rotate


def _groups(heads: C.Expr) -> C.Expr:
    return (heads + (_HEADS - 1)) // _HEADS


def _at(token: tuple[C.Buffer, C.Expr, C.Expr], head: C.Expr, place: C.Expr, pack: int) -> C.Expr:
    """Return the first element of a head's pack, given a token's memory, its start and its heads' stride."""
    memory, start, stride = token
    return memory[C.keep(start + head * stride + place) * pack]
