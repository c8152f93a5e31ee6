"""The rules `e4m3` and `searched`, a register of blocks at a time. `factor` is the tensor's scale in every lane."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend.decoders import EXPONENT, Tile
from cann_ops_tilelang.codec.ascend.sources import Source
from cann_ops_tilelang.codec.ascend.windows import Buffer, Expr, Register, from_e4m3, to_e4m3
from cann_ops_tilelang.codec.formats import (
    E2M1,
    E4M3,
    LARGEST_E4M3_CODE,
    NEIGHBOURS,
    NVFP4_GROUP,
    SMALLEST_E4M3,
    Format,
    neighbour,
)


@dataclass(frozen=True)
class Blocks:
    """A block in each lane. For a search each is one slot wide, and its tile is all in the source's `values_ub`."""

    source: Source
    importance_ub: Buffer
    tile: Tile
    slots: Register
    columns: Register
    """The number of each in its row."""
    inside: Register


@T.macro
def nearest(amax: Register, element: Format, factor: Register) -> Register:
    """Return the scales of the rule `e4m3`. A quotient that the division flushes is below the smallest anyway."""
    exact = S.vdiv(amax, S.vdup(element.largest, "float32"), precision="exact")
    relative = exact if factor is None else S.vdiv(exact, factor, precision="exact")
    return S.vmaxs(_rounded(relative, E4M3), SMALLEST_E4M3)


@T.macro
def search(start: Register, factor: Register, blocks: Blocks, reciprocal: Callable[[Register], Register]) -> Register:
    """Return the best of the scales around `start`. The macro `reciprocal` gives bits."""
    best, least, error = S.alloc_var("float32"), S.alloc_var("float32"), S.alloc_var("float32")
    best = start
    least = T.reinterpret(S.vdup(EXPONENT, "int32"), "float32x64")
    own_code = to_e4m3(start)
    for trial in T.serial(len(NEIGHBOURS)):
        scale = from_e4m3(S.vmins(S.vmaxs(S.vadds(own_code, neighbour(trial)), 1), LARGEST_E4M3_CODE))
        multiplier = T.reinterpret(reciprocal(S.vmul(scale, factor)), "float32x64")
        error = S.vdup(0.0, "float32")
        for k in T.serial(NVFP4_GROUP):
            values, importance = _gather(blocks, k)
            size = S.vmul(S.vabs(values), multiplier)
            distance = S.vsub(size, _rounded(size, E2M1))
            error = S.vadd(error, S.vmul(S.vmul(distance, distance), importance))
        total = S.vmul(error, S.vmul(scale, scale))
        is_better = S.vcmp(total, least, op="lt")
        best = S.vsel(scale, best, is_better)
        least = S.vsel(total, least, is_better)
    return best


@T.macro
def _gather(blocks: Blocks, k: Expr) -> tuple[Register, Register]:
    """Return each block's `k`th value and its importance, or zeros past the matrix."""
    cast = blocks.source.cast
    columns = S.vadds(S.vmuls(blocks.columns, NVFP4_GROUP), T.uint32(k))
    inside = S.vcmps(columns, T.uint32(blocks.tile.width), blocks.inside, "lt")
    places = S.vadds(S.vmuls(blocks.slots, NVFP4_GROUP), T.uint32(k))
    if cast.dtype == torch.float32:
        values = S.vgather2(_whole(blocks.source), places, inside)
    else:  # they arrive in a lane's lower half
        values = S.vcvt(
            S.vgather2(_whole(blocks.source), T.reinterpret(places, "uint16x128"), inside), "float32", part=0
        )
    return values, S.vgather2(_whole_vector(blocks.importance_ub), columns, inside)


def _whole_vector(buffer: Buffer) -> Expr:
    return T.access_ptr(buffer[0], "r", extent=buffer.shape[0])


def _whole(source: Source) -> Expr:
    rows, columns = source.cast.chunk
    return T.access_ptr(source.values_ub[0, 0], "r", extent=rows * columns)


@T.macro
def _rounded(magnitudes: Register, element: Format) -> Register:
    """Return the nearest values of a format, saturating. In a sum with `large` the last bit is worth one step."""
    saturated = S.vmins(magnitudes, element.largest)
    binades = S.vand(T.reinterpret(saturated, "int32x64"), S.vdup(EXPONENT, "int32"))
    raised = S.vadds(S.vmaxs(binades, (127 + element.emin) << 23), (23 - element.mantissa) << 23)
    large = T.reinterpret(raised, "float32x64")
    return S.vsub(S.vadd(saturated, large), large)
