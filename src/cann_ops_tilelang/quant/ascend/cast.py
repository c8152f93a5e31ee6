"""The kernel of `cast`. A task is one tile of the flattened elements, and a step is one block of its random numbers."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend import encoders, stochastic
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.runtime import Call

_TILE, _STAGES = 8192, 3
_LAUNCH = 2**30  # elements, whose places fit 32 bits


def forward(call: Call, *, x: Tensor, result: Tensor, is_stochastic: bool) -> None:
    kernel, source, target = convert(x.dtype, result.dtype, is_stochastic), ascend.flat(x), ascend.flat(result)
    for first in range(0, len(source), _LAUNCH):
        part = slice(first, first + _LAUNCH)
        kernel(source[part], target[part], first // _TILE, min(call.cores, -(-len(source[part]) // _TILE)))


@ascend.kernel
def convert(source: torch.dtype, target: torch.dtype, is_stochastic: bool) -> A.PrimFunc:
    size = T.dynamic("size")

    @T.prim_func
    def convert(
        x: T.Tensor((size,), A.element(source)),
        result: T.Tensor((size,), A.element(target)),
        earlier_tiles: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            x_ub, result_ub = T.alloc_shared((_TILE,), A.element(source)), T.alloc_shared((_TILE,), A.element(target))
            T.annotate_buffer_versions({x_ub: _STAGES, result_ub: _STAGES})
            for tile in T.Persistent([T.ceildiv(size, _TILE)], cores, core, group_size=1, num_stages=_STAGES):
                T.assume_no_conflict(result)
                first, count = tile * _TILE, T.min(_TILE, size - tile * _TILE)
                T.copy(x[first : first + count], x_ub[:count], l2_cache_ctrl=A.READ_ONCE)
                with T.SimdVF():
                    for d in A.steps(count):
                        values = _load(x_ub, d), _load(x_ub, d + A.LANES)
                        if is_stochastic:
                            position = T.uint32(earlier_tiles + tile) * T.uint32(_TILE) + T.uint32(d)
                            numbers = stochastic.block_numbers(values, position, count - d)
                        for half in A.HALVES:
                            chosen = _round(values[half], target, numbers[half]) if is_stochastic else values[half]
                            _store(result_ub, d + half * A.LANES, chosen, is_stochastic)
                T.copy(result_ub[:count], result[first : first + count])

    return convert


@T.macro
def _load(x_ub: A.Buffer, start: A.Expr) -> A.Expr:
    if x_ub.dtype == "float32":
        values = S.vld(x_ub[start])
    else:
        values = S.vcvt(S.vld(x_ub[start], "UNPK_B16" if x_ub.dtype.bits == 16 else "UNPK4_B8"), "float32")
    return values


@T.macro
def _round(values: A.Expr, target: torch.dtype, numbers: A.Expr) -> A.Expr:
    """Move values to neighbours that `target` holds."""
    if target == torch.bfloat16:
        # The complement of a random low half carries exactly if that is below the value's own.
        complement = S.vxor(S.vshrs(T.reinterpret(numbers, "uint32x64"), 7), S.vdup(0xFFFF, "uint32"))
        raised = S.vand(S.vadd(T.reinterpret(values, "uint32x64"), complement), S.vdup(T.uint32(0xFFFF0000), "uint32"))
        chosen = S.vsel(T.reinterpret(raised, "float32x64"), values, S.vcmp(values, values, op="eq"))
    else:
        moved = encoders.round_stochastically(values, E4M3, S.vcvt(numbers, "float32"))
        chosen = S.vsel(moved, values, S.vcmp(values, values, op="eq"))
    return chosen


@T.macro
def _store(result_ub: A.Buffer, start: A.Expr, values: A.Expr, is_in_range: bool) -> None:
    if result_ub.dtype == "float32":
        S.vsts(result_ub[start], values)
    elif result_ub.dtype.bits == 16:
        S.vsts(result_ub[start], S.vcvt(values, str(result_ub.dtype), sat=False), dist="PK_B32")
    else:
        clamped = values if is_in_range else S.vmaxs(S.vmins(values, E4M3.largest), -E4M3.largest)
        S.vsts(result_ub[start], S.vcvt(clamped, str(result_ub.dtype)), dist="PK4_B32")
