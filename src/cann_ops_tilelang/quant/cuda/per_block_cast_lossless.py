"""The kernel that re-encodes e2m1 as e4m3 under larger blocks."""

import math

import torch

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.cuda import elements, launching, matrices, producers, scales, teams, variants
from cann_ops_tilelang.codec.cuda.elements import EXPONENT
from cann_ops_tilelang.codec.cuda.variants import Codes, Scales, Tiling
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.codec.quantized import Quantized, Target
from cann_ops_tilelang.runtime import Call

# An output scale lies this many binades below the largest input scale, and an input scale at most that many below it.
_HEADROOM, _DEPTH = 6 << 23, 5 << 23
_MAGNITUDES = 0x77  # in a byte of two codes


def forward(call: Call, *, source: Quantized, target: Target) -> None:
    columns, data, sf = target.shape[1], target.data, target.sf
    assert data is not None
    assert sf is not None
    pack = math.gcd(source.block[1], variants.widest_pack(source.format))
    if pack == 1:
        call.refuse(f"takes an x whose blocks have an even width, got {source.block}")
    block = target.block[0], min(target.block[1], -(-columns // pack) * pack)
    tiling = variants.tiling(*block, pack)
    inputs, is_aligned = launching.readable([source], pack)
    kernel = widen_losslessly(launching.codes_of(call, source), launching.scales_of(target), tiling, is_aligned)
    own = data.view(torch.uint8).view(-1), launching.units(columns, pack, is_aligned)
    kernel(*own, *inputs, *launching.flat_scales(sf, target.sf_rows), *launching.grid(target, block, tiling, True))


def _rule(peak: C.Expr) -> tuple[C.Expr, C.Expr]:
    scale = T.max(peak, T.uint32(_HEADROOM)) - _HEADROOM
    return scale, scale


@cuda.kernel
def widen_losslessly(kind: Codes, target: Scales, tiling: Tiling, aligned: bool) -> C.PrimFunc:
    """A pack lies within one block of the input."""
    pack_bytes = tiling.pack // 2

    @T.prim_func
    def widen_losslessly(data: T.Tensor(C.sizes("data_size"), "uint8"), width: T.int64) -> None:
        x, sf, grid = matrices.parameters("x", kind), scales.parameters("sf", target), teams.grid_parameters()
        with T.Kernel(grid.batches * grid.tiles_down * grid.tiles_across, threads=tiling.threads) as block:
            packs = matrices.Packs(tiling.pack, aligned, width)
            team = teams.join(block, tiling, grid, packs)
            source = matrices.open_source(x, packs, team.slots)
            teams.hold(team, producers.reading(source))
            peak, lost = T.alloc_local((1,), "uint32"), T.alloc_local((1,), "uint8")
            peak[0] = T.uint32(0)
            for step in team.steps():
                teams.reach(team, producers.reading(source), step)
                peak[0] = T.max(peak[0], source.scaling.scale(team.slot(step)) & EXPONENT)
            lost[0] = T.Select(peak[0] < EXPONENT, T.uint8(0), T.uint8(_MAGNITUDES))
            agreed = teams.agree(team, peak, _rule, sf)[0]
            out_scale = C.bits(agreed[0])

            for step in team.steps():
                teams.reach(team, producers.reading(source), step)
                row, pack, is_inside = team.position(step)
                if is_inside:
                    scale = source.scaling.scale(team.slot(step))
                    is_in_reach = (
                        scale == scale & EXPONENT and T.min(scale, out_scale) > 0 and scale + _DEPTH >= out_scale
                    )
                    if not is_in_reach:
                        for byte in T.unroll(pack_bytes):
                            lost[0] = lost[0] | source.entries[team.slot(step) * pack_bytes + byte]
                    multiplier = C.keep(T.Select(is_in_reach, C.from_bits(scale + (127 << 23) - out_scale), 1.0))
                    first = team.slot(step) * pack_bytes
                    codes = elements.widen(source.entries, first, tiling.pack, multiplier, kind.element, E4M3)
                    matrices.store(data, width, packs, row, pack, codes)
            C.require(lost[0] & _MAGNITUDES == 0, "x cannot be cast losslessly: a value would change")

    return widen_losslessly
